"""Normalization of an environment's values by `EnvironmentFactory.make()`, `Policy` and the CLI."""

import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from scripted import FRAME, FRAMES_ID, TEXT_ID
from wormi_ray import BadInput
from wormi_ray.config.success import SuccessRule
from wormi_ray.data.action_spaces import conform_to_space
from wormi_ray.data.actions import conform_actions, stack_actions
from wormi_ray.rollout.agent import Decision, Policy
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.rollout.text_collection import collect_demonstration

COMMANDS = ["ring", "wait"]
PEDALS = spaces.Box(0, 1, (2,))


def run_step(env_id=TEXT_ID, action="ring", success=None, **args):
    with EnvironmentFactory(env_id, args, success=success).make() as env:
        env.reset(seed=0)
        return env.step(action)


@pytest.mark.parametrize(
    "convert",
    [lambda value: [value], lambda value: (value,), np.array, lambda value: np.array([value])],
    ids=["list", "tuple", "array", "batched array"],
)
def test_step_returns_plain_values(convert):
    info = {
        "admissible_commands": COMMANDS,
        "won": False,
        "task_id": 0,
        "task_type": "a",
        "subgoals_total": 2,
    }
    values = {"observation": "Ding.", "reward": 1, "terminated": 0, "truncated": False}
    result = run_step(
        info={key: convert(value) for key, value in info.items()},
        **{key: convert(value) for key, value in values.items()},
    )
    assert repr(result) == repr(("Ding.", 1.0, False, False, info | {"task_id": "0", "subgoals_total": 2.0}))


@pytest.mark.parametrize("observation", [[FRAME], FRAME[None]], ids=["list", "array"])
def test_step_unwraps_a_batch_of_one_frame(observation):
    np.testing.assert_array_equal(run_step(FRAMES_ID, 0, observation=observation)[0], FRAME, strict=True)


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"won": [False]}, False),
        ({"is_success": np.float32(1)}, True),
        ([{"success": np.True_}], True),
        ({"won": 0, "success": 1}, False),
        ({"won": None}, "absent"),
        (None, "absent"),
    ],
)
def test_step_takes_won_only_from_an_explicit_signal(info, expected):
    assert repr(run_step(info=info, reward=1, terminated=True)[4].get("won", "absent")) == repr(expected)


@pytest.mark.parametrize(("threshold", "expected"), [(2.5, True), (3, False)])
def test_success_rule_decides_won_at_each_episodes_last_step(threshold, expected):
    args = {"reward": 1, "info": {"won": not expected, "success": 0.5}}
    with EnvironmentFactory(TEXT_ID, args, success=SuccessRule(return_above=threshold)).make() as env:
        for seed in range(2):
            assert [row["won"] for row in collect_demonstration(env, seed, noise=0)] == [None, None, expected]


def test_collect_demonstration_stores_won_on_last_row_only():
    for info, expected in [({"is_success": 1}, True), ({"won": [False]}, False), ({}, None)]:
        with EnvironmentFactory(TEXT_ID, {"info": info}).make() as env:
            assert [row["won"] for row in collect_demonstration(env, 0, noise=0)] == [None, None, expected]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"step_length": 4}, "step returns 4 values where Gymnasium's API has 5"),
        ({"reset_returns_info": False}, r"reset must be \(observation, info\)"),
        ({"observation": ["a", "b"]}, "observations must be strings"),
        ({"reward": float("nan")}, "reward must be a finite number, not nan"),
        ({"reward": None}, "reward must be a finite number"),
        ({"reward": 1e39}, "reward must be a finite number"),
        ({"terminated": "False"}, "terminated must be a boolean"),
        ({"info": "fine"}, "info must be a dict"),
        ({"info": {"success": 0.5}}, r'"success"\] must be a boolean, 0 or 1, not 0.5'),
        ({"info": {"won": np.zeros((2, 2))}}, "must be a boolean"),
        ({"info": {"admissible_commands": "ring"}}, "must be a list of strings"),
        ({"info": {"admissible_commands": [COMMANDS, COMMANDS]}}, "must be a list of strings"),
    ],
)
def test_boundary_rejects_invalid_values_in_one_line(args, message):
    with pytest.raises(BadInput, match=f"^{TEXT_ID}: .*{message}.*$"):
        run_step(**args)


def test_step_rejects_frame_when_its_shape_changes():
    with pytest.raises(BadInput, match=r"must be \(8, 8, 3\), as at reset, not \(4, 8, 3\)"):
        run_step(FRAMES_ID, 0, observation=FRAME[:4])


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (spaces.Discrete(3), np.array([1]), 1),
        (spaces.Discrete(3), 2.0, 2),
        (spaces.MultiDiscrete([3]), 1, np.array([1])),
        (spaces.Box(-1, 1, (1,)), 0.5, np.float32([0.5])),
        (PEDALS, [[0.5, 2]], np.float32([0.5, 2])),
        (
            spaces.Dict(a=spaces.Discrete(2), b=PEDALS),
            [{"a": [1], "b": (0, 1)}],
            {"a": 1, "b": np.float32([0, 1])},
        ),
        (spaces.Tuple([spaces.Discrete(2)] * 2), np.array([1, 0]), (1, 0)),
    ],
)
def test_boundary_casts_actions_to_the_space(space, action, expected):
    with EnvironmentFactory(FRAMES_ID, {"action_space": space, "expert": action}).make() as env:
        env.reset(seed=0)
        env.step(action)
        assert repr(env.unwrapped.actions) == repr([expected])
        assert repr(env.get_wrapper_attr("expert_action")()) == repr(expected)


@pytest.mark.parametrize(
    ("space", "action"),
    [
        *((spaces.Discrete(3), action) for action in (3, 0.5, [0, 1], "left", None)),
        *((PEDALS, action) for action in (0.5, [0, np.nan], [0, [0, 1]])),
        (spaces.Dict(a=PEDALS), {"b": [0, 0]}),
    ],
)
def test_step_rejects_action_outside_the_space(space, action):
    with pytest.raises(BadInput, match="the action must be"):
        run_step(FRAMES_ID, action, action_space=space)


def test_conform_to_space_validates_every_stored_action():
    assert EnvironmentFactory(FRAMES_ID).conform_actions(np.array([[0], [2]])).tolist() == [0, 2]
    conformed = conform_to_space(stack_actions({"a": [0, 1]}), spaces.Dict(a=spaces.Box(0, 1, (1,))))
    np.testing.assert_array_equal(conformed["a"], np.float32([[0], [1]]), strict=True)
    for actions in ([0, 3, 1], [0, 0.5, 1], [1, -1, 2], [[0, 1]], ["left"]):
        with pytest.raises(BadInput, match=r"a stored action must be in the action space Discrete\(3\)"):
            EnvironmentFactory(FRAMES_ID).conform_actions(np.array(actions))


def test_conform_actions_converts_between_scalars_and_columns():
    assert conform_actions([1, 2], np.zeros((5, 1), int), 2).tolist() == [[1], [2]]
    assert conform_actions([[1], [2]], np.zeros(5, int), 2).tolist() == [1, 2]


def test_list_task_ids_returns_strings():
    assert EnvironmentFactory(TEXT_ID, {"task_ids": np.arange(2)}).list_task_ids() == ["0", "1"]
    with pytest.raises(BadInput, match="task_ids must be a list of strings, not 2"):
        EnvironmentFactory(TEXT_ID, {"task_ids": 2}).list_task_ids()


def test_policy_normalizes_an_unwrapped_environments_values():
    agent = SimpleNamespace(window=None, decide=lambda requests: [Decision(requests[0])])
    request = Policy(agent)(["A bell."], {"admissible_commands": np.array([COMMANDS])})
    assert repr((request.observations, request.admissible_commands)) == repr((["A bell."], COMMANDS))
    agent = SimpleNamespace(window=3, decide=lambda _: [Decision(np.array([1]))])
    policy = Policy(agent, action_space=spaces.Discrete(3))
    assert repr(policy(FRAME[None])) == "1" and policy.observations[0].shape == FRAME.shape


def test_collect_stores_task_zero_and_won(run_cli, cluster, tmp_path):
    args = ("--env-arg", "info={task_id: 0, won: [false]}", "--env-arg", "expert=[ring]")
    run_cli("collect", TEXT_ID, "--out", tmp_path / "out", "--episodes", 1, "--json", *args).json()
    rows = pd.read_parquet(tmp_path / "out")
    assert (set(rows.task), set(rows.action), list(rows.won)) == ({"0"}, {"ring"}, [None, None, False])


def test_collect_exits_2_without_retries_when_a_worker_finds_the_error(run_cli, cluster, tmp_path):
    result = run_cli("collect", TEXT_ID, "--out", tmp_path / "out", "--env-arg", "step_length=4")
    result.assert_rejected("step returns 4 values")
    assert "again" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_collect_rejects_reset_without_seed_parameter(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(gym.make(TEXT_ID).unwrapped.__class__, "reset", lambda self: "A bell.")
    run_cli("collect", TEXT_ID, "--out", tmp_path / "out").assert_rejected(
        "unexpected keyword argument", "seed"
    )


def test_make_suggests_the_module_when_the_id_has_none():
    code = (
        "from wormi_ray.rollout.environment import EnvironmentFactory\n"
        "EnvironmentFactory('ALE/Pong-v5').make()"
    )
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert stderr.endswith("write the id as module:Name-v0, perhaps ale_py:ALE/Pong-v5\n")
