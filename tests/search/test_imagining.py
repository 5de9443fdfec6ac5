"""Predictors and planners, on known dynamics: a point on a line that actions move."""

import numpy as np
import pytest
import torch

from wormi_ray.data.actions import get_action, stack_actions, vote_action
from wormi_ray.knn.latents import Latents
from wormi_ray.search import Memory
from wormi_ray.search.baselines.planet import PlaNet
from wormi_ray.search.config import CemConfig, PlaNetConfig, PlannerConfig, SearchConfig, StuckRecoveryConfig
from wormi_ray.search.planners.neighborhood import find_weighted_neighbors
from wormi_ray.search.planners.stuck_recovery import plan_recovery
from wormi_ray.search.planners.voting import plan_actions
from wormi_ray.search.predictors.nearest_neighbor import predict_latents
from wormi_ray.utils.progress import run_generator

NO_ACTIONS = np.zeros(0, int)
KINDS = ["filter", "rollout", "l2", "kl"]


def make_latents(*positions):
    mean = np.array(positions, np.float32)[..., None]
    return Latents(mean, np.full_like(mean, 0.1))


def make_random_walk_memory(episode_count=40, step_count=40):
    """Action 1 moves right with reward 1. Action 0 moves left."""
    action = np.random.default_rng(0).integers(2, size=(episode_count, step_count))
    moves = 2 * action - 1
    latents = make_latents(*(moves.cumsum(1) - moves).ravel())
    return Memory.from_arrays(
        latents.mean, latents.std, action.ravel(), np.arange(action.size) // step_count, action.ravel()
    )


@pytest.mark.parametrize("kind", ["rollout", "l2"])
def test_prediction_follows_given_actions(kind):
    actions = np.array([[1, 1, 0, 1], [0, 0, 0, 1]])
    rollout = predict_latents(
        make_random_walk_memory(), make_latents([0], [1]), actions, 4, SearchConfig(kind=kind, k=3)
    )
    assert rollout.latents.mean[..., 0] == pytest.approx(np.array([[1, 2, 1, 2], [0, -1, -2, -1]]), abs=1e-5)
    assert rollout.action_found.all()


def test_filter_moves_toward_given_actions():
    rollout = predict_latents(
        make_random_walk_memory(), make_latents([0], [0]), np.array([[1] * 4, [0] * 4]), 4, SearchConfig()
    )
    # At each step, the other action keeps a fifth of the probability.
    assert rollout.latents.mean[:, -1, 0] == pytest.approx([2.4, -2.4], abs=0.5)


def test_replay_kl_follows_one_stored_episode():
    memory = make_random_walk_memory()
    rollout = predict_latents(memory, make_latents([2]), np.array([[0] * 5]), 5, SearchConfig(kind="kl"))
    first_row = memory.nearest([2], [0.1], 1, "kl", 0)[0, 0]
    assert np.array_equal(rollout.latents.mean[0], memory.latents.mean[first_row + 1 : first_row + 6])


@pytest.mark.parametrize("kind", KINDS)
def test_prediction_never_crosses_episode_boundary(kind):
    latents = make_latents(0, 1, 2, 500, 501, 502)
    memory = Memory.from_arrays(latents.mean, latents.std, episode=[0, 0, 0, 1, 1, 1])
    rollout = predict_latents(memory, make_latents([0]), None, 6, SearchConfig(kind=kind, k=1))
    assert rollout.latents.mean.max() == pytest.approx(2, abs=0.1)
    assert not np.isin(rollout.rows, [2, 5]).any()


@pytest.mark.parametrize("kind", KINDS)
def test_prediction_reports_reliability_in_any_batch(kind):
    memory = make_random_walk_memory()
    config = SearchConfig(kind=kind)
    context = make_latents([0], [100])
    actions = np.array([[1], [9]])
    rollout = predict_latents(memory, context, actions, 1, config)
    max_position = memory.latents.mean[memory.steps_left > 0].max()
    assert rollout.novelty[:, 0] == pytest.approx([0, 100 - max_position])
    assert rollout.action_found[:, 0].tolist() == [True, False]
    assert np.array_equal(
        predict_latents(memory, context[1:], actions[1:], 1, config).latents.mean, rollout.latents.mean[1:]
    )


def test_look_ahead_prefers_rewarded_action_over_majority_vote():
    episode_actions = np.array([0, 0, 0, 1, 1])
    action = episode_actions.repeat(2)
    reward = np.stack([0 * episode_actions, episode_actions], 1).ravel()
    memory = Memory.from_arrays(np.tile([[0], [1]], (5, 1)), None, action, np.arange(10) // 2, reward)
    plans = {
        kind: plan_actions(memory, make_latents(0), NO_ACTIONS, PlannerConfig(kind=kind))
        for kind in ("vote", "look_ahead")
    }
    assert plans == {"vote": [0], "look_ahead": [1]}


def test_neighbor_weights_reconstruct_interior_point():
    memory = Memory.from_arrays([[0], [0], [0], [0], [10], [10]])
    rows, weights = find_weighted_neighbors(memory, make_latents(5), NO_ACTIONS, 5, "l2")
    assert weights @ memory.latents.mean[rows, 0] == pytest.approx(5, abs=0.5)  # by distance alone, 2


@pytest.mark.parametrize(
    ("executed", "expected_plan"), [(None, [1, 4, 1, 5]), (2, [1, 4]), (9, [1, 4, 1, 5])]
)
def test_open_loop_planner_returns_expert_actions(executed, expected_plan):
    intended = [3, 1, 4, 1, 5, 9]
    memory = Memory.from_arrays(np.arange(6)[:, None], action=[0] * 6, intended=intended)
    config = PlannerConfig(kind="open_loop", k=1, horizon=4, executed=executed)
    assert plan_actions(memory, make_latents(1), NO_ACTIONS, config) == expected_plan


def test_vote_averages_continuous_components_of_winners():
    actions = stack_actions(
        [{"jump": 1, "turn": [1.0]}, {"jump": 0, "turn": [9.0]}, {"jump": 1, "turn": [4.0]}]
    )
    assert get_action(vote_action(actions, np.array([2, 2.5, 1])), 0) == {"jump": 1, "turn": [2.0]}


def make_latent_pair(reference, latest):
    return make_latents(reference)[0], make_latents(latest)[0]


def test_stuck_recovery_triggers_only_when_frames_are_static():
    config = StuckRecoveryConfig(actions=[7], steps=3, patience=2)
    forward_actions = np.array([0, 0])
    recovery_actions = np.array([7, 0])
    assert plan_recovery(*make_latent_pair(5, 5.1), forward_actions, 1.0, config) == [7, 7, 7]
    assert (
        plan_recovery(*make_latent_pair(3, 5), forward_actions, 1.0, config)
        == plan_recovery(*make_latent_pair(5, 5), recovery_actions, 1.0, config)
        == []
    )


def test_stuck_recovery_accepts_dict_actions():
    config = StuckRecoveryConfig(actions=[{"back": 1, "camera": [0, 0]}], steps=1, patience=1)
    (action,) = plan_recovery(
        *make_latent_pair(5, 5), stack_actions([{"back": 0, "camera": [0.0, 0.0]}]), 1.0, config
    )
    assert (action["back"], action["camera"].tolist()) == (1, [0, 0])
    assert plan_recovery(*make_latent_pair(5, 5), stack_actions([action]), 1.0, config) == []


def test_filter_passes_pause_then_reports_novelty_at_memory_end():
    memory = Memory.from_arrays(make_latents(*range(5), *[5] * 20, *range(6, 10)).mean * 10)
    rollout = predict_latents(memory, make_latents([0]), None, 32, SearchConfig())
    assert rollout.latents.mean[0, 26, 0] == pytest.approx(80, abs=5)
    assert rollout.novelty[0, 20] < 0.1 and rollout.novelty[0, -1] > 5


@pytest.mark.parametrize("kind", KINDS)
def test_prediction_flags_later_action_when_out_of_range(kind):
    latents = make_latents(*range(9))
    memory = Memory.from_arrays(latents.mean, latents.std, np.tile([[-1.0], [1.0], [0.0]], (3, 1)))
    rollout = predict_latents(
        memory, make_latents([0]), np.array([[[0.5], [1000]]]), 2, SearchConfig(kind=kind)
    )
    assert rollout.action_found.tolist() == [[True, False]]


def test_look_ahead_favors_reward_within_range_when_actions_are_continuous():
    rng = np.random.default_rng(0)
    positions = rng.normal(size=(200, 3))
    action = np.sign(rng.normal(size=(200, 1)))
    memory = Memory.from_arrays(positions, None, action, np.arange(200) // 2, action[:, 0] + 1)
    vote_plans, look_ahead_plans = (
        np.array(
            [
                plan_actions(memory, Latents(3 * position[None]), action[:0], PlannerConfig(kind=kind))
                for position in positions[:40]
            ]
        )
        for kind in ("vote", "look_ahead")
    )
    assert (
        np.abs([vote_plans, look_ahead_plans]).max() <= 1
        and look_ahead_plans.mean() > vote_plans.mean() + 0.2
    )


def test_planet_plans_for_reward_with_learned_dynamics():
    torch.manual_seed(0)
    config = PlaNetConfig(steps=400, length=8, hidden=32, state=4, learning_rate=1e-2, beta=0.01)
    # Every episode is shorter than a training sequence.
    planet = PlaNet(make_random_walk_memory(episode_count=200, step_count=7), config)
    run_generator(planet.fit(np.random.default_rng(0)))
    rollout = planet.predict_latents(
        make_latents([0, 1], [0, 1]), np.array([[1], [1]]), np.array([[1] * 3, [0] * 3])
    )
    assert rollout.mean[:, -1, 0] == pytest.approx([4, -2], abs=1)
    assert (
        planet.plan_actions(
            make_latents(0, 1), np.array([1]), 5, CemConfig(candidates=100, elites=10, iterations=4)
        )
        == [1] * 5
    )
