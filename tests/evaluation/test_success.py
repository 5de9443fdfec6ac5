"""Success comes from an explicit signal or rule alone, and the return always has its interval."""

import asyncio
import itertools
import json
import re
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import gymnasium as gym
import pandas as pd
import pytest
import yaml
from scipy.stats import binomtest, ttest_1samp

import cartpole_pixels
import errands
from wormi_ray.cli import output
from wormi_ray.cluster import tune
from wormi_ray.evaluation.evaluator import evaluate_episodes
from wormi_ray.evaluation.metrics import EpisodeResult, EvaluationResult, count_distinct_games
from wormi_ray.rollout.agent import Decision
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.serving import episode_stream
from wormi_ray.serving.schemas import Watch

SUCCESS_METRICS = ("success_rate", "success_interval", "subgoal_rate", "mean_steps_won")
STORED_SAMPLE = Path(__file__).parents[1] / "stored" / "version-1.tar.xz"


class ScriptedEnv(gym.Env):
    """Each seed replays one list of `scripts`, with an (observation, reward, info) for each step."""

    observation_space = gym.spaces.Text(20)
    action_space = gym.spaces.Text(20)

    def __init__(self, scripts):
        self.scripts = scripts

    def reset(self, *, seed=None, options=None):
        self.steps = list(self.scripts[seed % len(self.scripts)])
        return "start", {}

    def step(self, action):
        observation, reward, info = self.steps.pop(0)
        return observation, reward, not self.steps, False, info


gym.register("SuccessScripts-v0", ScriptedEnv, max_episode_steps=10)


def make_scripted_factory(*scripts):
    return EnvironmentFactory("SuccessScripts-v0", {"scripts": scripts})


def run_episodes(env_factory, episode_count, actions=("wait",)):
    """Evaluate an agent that cycles through `actions`: strings for text, and integers for frames."""

    cycles = defaultdict(lambda: itertools.cycle(actions))

    def decide(requests):
        return [Decision(next(cycles[request.episode])) for request in requests]

    agent = SimpleNamespace(window=None if isinstance(actions[0], str) else 4, decide=decide)
    generator = evaluate_episodes(agent, env_factory, range(episode_count), batch_size=2)
    try:
        while True:
            next(generator)
    except StopIteration as stop:
        return stop.value


def compute_metrics(outcomes, **protocol):
    return EvaluationResult(protocol=protocol, outcomes=outcomes).compute_metrics()


def count_cartpole_steps(seed, action):
    env = gym.make("CartPole-v1")
    env.reset(seed=seed)
    step_count = 1
    while not env.step(action)[2]:
        step_count += 1
    return step_count


def test_metrics_have_no_success_when_the_pole_falls():
    metrics = compute_metrics(run_episodes(EnvironmentFactory(cartpole_pixels.ID), 5, actions=[0]))
    step_counts = [count_cartpole_steps(seed, action=0) for seed in range(5)]
    assert [metrics[name] for name in SUCCESS_METRICS] == [None] * 4
    assert metrics["mean_steps"] == metrics["mean_return"] == fmean(step_counts)
    assert metrics["return_interval"] == pytest.approx(ttest_1samp(step_counts, 0).confidence_interval())


@pytest.mark.parametrize("env_id", ["wormi_envs:wormi/Atari-v0", "wormi_envs:wormi/Crafter-v0"])
def test_shipped_game_has_no_signal_when_it_has_only_a_score(env_id):
    with gym.make(env_id) as env:
        assert "won" not in env.reset(seed=0)[1] | env.step(0)[4]


def test_metrics_count_episodes_without_a_signal_as_failures_when_another_has_one():
    env_factory = make_scripted_factory(
        [("a", 0, {"won": True}), ("b", 0, {"task_type": "easy"})], [("a", 1, {"task_type": "hard"})]
    )
    metrics = compute_metrics(run_episodes(env_factory, 4))
    assert [metrics[name] for name in ("success_rate", "subgoal_rate", "mean_steps_won")] == [0.5, 0.5, 2]
    assert metrics["mean_steps"] == (2 + 10) / 2
    assert metrics["task_types"]["hard"]["success_rate"] == 0


def test_episode_is_lost_when_its_last_signal_is_false():
    (outcome,) = run_episodes(make_scripted_factory([("a", 1, {"won": True}), ("b", 1, {"won": False})]), 1)
    assert (outcome.won, outcome.pending_steps) == (False, 10)


def test_metrics_keep_counted_subgoals_when_there_is_no_signal():
    env_factory = make_scripted_factory([("a", 1, {"subgoals_done": 1, "subgoals_total": 4})])
    metrics = compute_metrics(run_episodes(env_factory, 1))
    assert (metrics["success_rate"], metrics["subgoal_rate"], metrics["return_interval"]) == (
        None,
        0.25,
        None,
    )


@pytest.mark.parametrize(
    ("info", "expected_rate", "expected_steps", "penalty"),
    [({}, None, 1, "the lowest return"), ({"won": True}, 0.5, 5.5, "a failure")],
)
def test_simulator_fault_is_a_failure_only_when_there_is_a_signal(
    info, expected_rate, expected_steps, penalty, capsys
):
    outcomes = [
        *run_episodes(make_scripted_factory([("a", 4, info)]), 1),
        EpisodeResult.from_fault(1, "crash", 10, 0),
    ]
    metrics = compute_metrics(outcomes)
    assert (metrics["success_rate"], metrics["mean_steps"]) == (expected_rate, expected_steps)
    assert (metrics["mean_return"], metrics["lost"]) == (2, {"1": "crash"})
    output.print_metrics({"test": metrics})
    assert f"seed 1, which counts as {penalty}: crash" in capsys.readouterr().out


def test_games_are_distinct_samples_when_only_their_first_observation_is_shared():
    scripts = [[("end", float(won), {"won": won, "task_id": "doors"})] for won in (True, False)]
    metrics = compute_metrics(run_episodes(make_scripted_factory(*scripts), 20))
    assert metrics["success_interval"] == pytest.approx(binomtest(10, 20).proportion_ci(method="wilson"))
    assert metrics["return_interval"] == pytest.approx(ttest_1samp([0, 1] * 10, 0).confidence_interval())


def test_atari_games_are_distinct_samples_when_they_share_a_first_frame():
    env_factory = EnvironmentFactory(
        "wormi_envs:wormi/Atari-v0", {"game": "seaquest", "max_episode_steps": 60}
    )
    outcomes = run_episodes(env_factory, 3, actions=[3, 4, 5])
    assert (len({outcome.start for outcome in outcomes}), count_distinct_games(outcomes)) == (1, 3)


def test_intervals_do_not_narrow_when_games_are_replayed():
    scripts = [[("end", index, {"won": index > 0, "task_id": str(index)})] for index in range(3)]
    metrics = compute_metrics(run_episodes(make_scripted_factory(*scripts), 12))
    assert metrics["success_interval"] == pytest.approx(binomtest(2, 3).proportion_ci(method="wilson"))
    assert metrics["return_interval"] == pytest.approx(ttest_1samp([0, 1, 2], 0).confidence_interval())


def test_listed_tasks_count_once_when_info_has_no_task_id():
    assert count_distinct_games(run_episodes(EnvironmentFactory(errands.ID, {"sites": ["farm"]}), 6)) == 2


@pytest.mark.parametrize(("info", "expected"), [({}, None), ({"won": True}, True), ({"won": False}, False)])
def test_watch_ends_with_the_last_signal(info, expected, monkeypatch):
    env = make_scripted_factory([("a", 1, info), ("b", 1, {})]).make()

    def wrap_as_remote(function):
        return SimpleNamespace(remote=lambda *arguments: asyncio.to_thread(function, *arguments))

    actor = SimpleNamespace(
        reset=wrap_as_remote(lambda _, seed: env.reset(seed=seed)), step=wrap_as_remote(env.step)
    )
    monkeypatch.setattr(episode_stream, "start_environment_actor", lambda: nullcontext(actor))
    service = SimpleNamespace(window=None, decide=wrap_as_remote(lambda request: Decision("wait")).remote)

    async def read_events():
        return [json.loads(line) async for line in episode_stream.stream_episode(service, None, Watch())]

    with ThreadPoolExecutor(1) as pool:  # Playwright may be running an event loop in this thread
        events = pool.submit(asyncio.run, read_events()).result()
    assert events[-1] == {"won": expected, "observation": "b"}


def test_metrics_table_marks_a_split_that_overlaps_training(capsys):
    outcomes = run_episodes(make_scripted_factory([("a", 1, {"won": True})]), 1)
    output.print_metrics(
        {"seen": compute_metrics(outcomes, training_overlap=3), "test": compute_metrics(outcomes)}
    )
    text = capsys.readouterr().out
    assert "seen (overlaps training)" in text and "shares 3 of its tasks" in text
    assert text.count("training") == 2


def test_stored_metrics_are_unchanged_and_shown(run_cli, tmp_path):
    shutil.unpack_archive(STORED_SAMPLE, tmp_path, filter="data")
    stored = json.loads((tmp_path / "frames" / "metrics.json").read_text())["desert"]
    metrics = EvaluationResult.load(tmp_path / "frames" / "evaluations" / "desert.json").compute_metrics()
    assert all(metrics[name] == stored[name] for name in (*SUCCESS_METRICS, "mean_steps", "mean_return"))
    text = run_cli("show", tmp_path / "frames").stdout
    assert re.search(r"desert +\d+ +100\.0%", text) and "An earlier version measured these" in text


@pytest.fixture(scope="module")
def cartpole_run(run_cli, cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cartpole")
    (directory / "recipe.yaml").write_text(yaml.safe_dump(cartpole_pixels.RECIPE))
    run_cli("run", directory / "recipe.yaml", "--out", directory / "run", "--json").json()
    return directory / "run"


def test_run_reports_the_return_alone_when_there_is_no_signal(run_cli, cartpole_run, open_page):
    metrics = json.loads((cartpole_run / "metrics.json").read_text())["test"]
    low, high = metrics["return_interval"]
    assert [metrics[name] for name in SUCCESS_METRICS] == [None] * 4
    text = run_cli("show", cartpole_run).stdout
    assert re.search(r"split +episodes +steps +return +95% interval", text)
    assert f"{low:.2f} to {high:.2f}" in text
    page = open_page((cartpole_run / "report.html").read_text())
    assert page.locator("#success h2").inner_text() == "Return"
    assert page.locator("#success tbody").inner_text().split() == (
        f"All 3 {metrics['mean_steps']:.1f} {metrics['mean_return']:.2f} {low:.2f} to {high:.2f}".split()
    )


def test_run_evaluates_again_when_stored_success_may_be_inferred(run_cli, cartpole_run, tmp_path):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    file = run / "evaluations" / "test.json"
    stored = json.loads(file.read_text())
    del stored["explicit_success"]
    file.write_text(
        json.dumps(stored | {"outcomes": [outcome | {"won": True} for outcome in stored["outcomes"]]})
    )
    assert run_cli("run", run / "recipe.yaml", "--json").json()["test"]["success_rate"] is None


@pytest.fixture
def run_sweep(run_cli, cartpole_run, tmp_path, monkeypatch):
    """Run a sweep of one trial in this process, since Tune's actors take long to start."""

    def run_trials(trial, store, *_):
        while values := store.propose_trial():
            store.finish_trial(values, list(trial(values)))
        return []

    def run(**settings):
        validation = {"splits": {"validation": {}}, "episodes": 2}
        sweep = {"recipe": str(cartpole_run), "space": {"planner.k": [1]}, "validation": validation}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep | settings))
        return run_cli("sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "sweep", "--json").json()

    monkeypatch.setattr(tune, "run_trials", run_trials)
    return run


def test_sweep_ranks_by_return_when_there_is_no_signal(run_sweep, tmp_path, open_page, capsys):
    result = run_sweep()
    (trial,) = result["trials"]
    assert (result["metric"], trial["success_rate"]) == ("mean_return", None)
    assert trial["return_low"] <= trial["mean_return"] == trial["mean_steps"] <= trial["return_high"]
    assert pd.read_csv(tmp_path / "sweep" / "trials.csv").success_rate.isna().all()
    page = open_page((tmp_path / "sweep" / "report.html").read_text())
    assert page.locator("h2").first.inner_text() == "mean_return by setting"
    assert page.locator("circle").count() == 1 and "success" not in page.locator("table").inner_text()
    output.print_trials(result)
    assert re.search(r"planner.k +episodes +steps +return +95% interval", capsys.readouterr().out)


def test_sweep_uses_the_success_rule_of_its_recipe(run_sweep):
    result = run_sweep(set={"evaluation.success": {"terminated": False}})
    (trial,) = result["trials"]
    assert (result["metric"], trial["success_rate"], trial["mean_steps"]) == ("success_rate", 0, 200)
