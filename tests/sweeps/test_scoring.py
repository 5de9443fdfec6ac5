"""Trial scores and ranks, with and without a success signal."""

import pytest

from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.sweeps.config import SweepConfig
from wormi_ray.sweeps.scoring import score_round, select_metric
from wormi_ray.sweeps.trial_store import Trial, TrialStore


def build_trial(metric, won, episode_return, steps):
    outcome = EpisodeResult(
        seed=0,
        task_id="0",
        task_type="all",
        won=won,
        subgoal_rate=won,
        episode_return=episode_return,
        pending_steps=steps,
        step_limit=500,
        start=0,
        retrievals={},
        attention={},
    )
    return Trial(values={"k": 1}, rounds=[score_round(metric, 1, [outcome])])


@pytest.mark.parametrize("metric", ["success_rate", "subgoal_rate", "mean_steps"])
def test_score_orders_by_return_below_any_win_when_there_is_no_signal(metric):
    trials = [
        build_trial(metric, None, episode_return, steps)
        for episode_return, steps in [(-1e6, 1), (-0.5, 2), (0, 3), (0.001, 4), (20_000, 5), (20_001, 6)]
    ]
    assert select_metric(metric, trials) == "mean_return"
    trials.append(build_trial(metric, True, episode_return=-1e9, steps=500))
    assert select_metric(metric, trials) == metric
    scores = [trial.rounds[-1].score for trial in trials]
    assert scores == sorted(set(scores))


def test_rank_ignores_steps_when_there_is_no_signal():
    assert build_trial("mean_return", None, 5, steps=1).rank == build_trial("mean_return", None, 5, 9).rank
    assert build_trial("mean_return", True, 5, steps=1).rank > build_trial("mean_return", True, 5, 9).rank


@pytest.mark.parametrize(("require_explicit_success", "expected_count"), [(False, 1), (True, 0)])
def test_store_drops_trials_only_when_their_success_may_be_inferred(
    tmp_path, require_explicit_success, expected_count
):
    build_trial("success_rate", True, 1, 1).save(tmp_path / "trial.json")
    sweep = SweepConfig(recipe="", space={"k": [1]}, validation={"splits": {"validation": {}}})
    store = TrialStore(sweep, tmp_path, 0, lambda values: True, require_explicit_success)
    assert len(store.trials) == expected_count
