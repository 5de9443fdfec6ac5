"""Continuous actions to and from real RLlib, compared with what the environment received."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import tree
import yaml
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.utils.spaces import space_utils

from scripted import CAR_ID, CONTROLS
from wormi_ray.cluster.rllib import build_agent_spec
from wormi_ray.data.action_scale import squash_action, unsquash_action
from wormi_ray.rl import RealEnv, planner_spec, write_transitions
from wormi_ray.rl.modules import CheckpointEnvironmentFactory
from wormi_ray.rollout.agent import Decision

CRUISE_ACTION = np.float32([0, 0.3, 0])
DICT_SPACE = spaces.Dict(controls=CONTROLS, gear=spaces.Discrete(3))
SMALL_MODEL = {"conv_filters": [[2, 4, 4]], "head_fcnet_hiddens": []}
MODES = {
    "unsquashed": {},
    "clipped": {"normalize_actions": False, "clip_actions": True},
    "raw": {"normalize_actions": False},
}


class ConstantModule(TorchRLModule):
    def _forward(self, batch, **_):
        return {"actions": torch.tensor([self.model_config["action"]])}


class BytePPOModule(DefaultPPOTorchRLModule):
    def _forward(self, batch, **_):
        return super()._forward({"obs": batch["obs"] / 255})


def make_config(space, **env_options):
    config = PPOConfig().environment(CAR_ID, env_config={"action_space": space}, **env_options)
    return config.env_runners(num_env_runners=0).rl_module(model_config=SMALL_MODEL)


def get_received_actions(runner):
    return runner.env.unwrapped.envs[0].unwrapped.actions


def assert_actions_equal(actual, expected):
    flattened = [np.hstack(tree.flatten(list(actions))).astype(float) for actions in (actual, expected)]
    np.testing.assert_allclose(*flattened, atol=1e-6)


def test_action_scaling_matches_rllib():
    space = spaces.Dict(
        bounded=spaces.Box(np.float32([-2, 5]), np.float32([0, 5])),
        unbounded=spaces.Box(0, np.inf, (1,)),
        nested=spaces.Tuple([spaces.Box(2, 5, (1,), int), spaces.Discrete(3, start=1)]),
    )
    action = {"bounded": np.float32([-0.5, 5]), "unbounded": np.float32([7]), "nested": (np.array([4]), 2)}
    squashed = squash_action(space, action)
    restored = space_utils.unsquash_action(squashed, space_utils.get_base_struct_from_space(space))
    assert_actions_equal([restored, unsquash_action(space, squashed)], [action, action])


@pytest.mark.parametrize(
    ("space", "mode", "policy_kind"),
    [
        (CONTROLS, "unsquashed", "constant"),
        (CONTROLS, "unsquashed", "random"),
        (DICT_SPACE, "unsquashed", "ppo"),
        (DICT_SPACE, "clipped", "ppo"),
        (CONTROLS, "raw", "ppo"),
    ],
)
def test_import_stores_actions_received_by_environment(run_cli, cluster, tmp_path, space, mode, policy_kind):
    config = make_config(space, **MODES[mode]).offline_data(output=str(tmp_path / "recorded"))
    if policy_kind == "constant":
        spec = RLModuleSpec(ConstantModule, model_config={"action": [0.91, -0.28, -0.18]})
    else:
        spec = RLModuleSpec(BytePPOModule)
    runner = OfflineSingleAgentEnvRunner(config=config.rl_module(rl_module_spec=spec))
    runner.sample(num_timesteps=12, random_actions=policy_kind == "random")
    options = ("--column", f"action={mode}") if MODES[mode] else ()
    run_cli("import", tmp_path / "recorded", "--out", tmp_path / "out", "--json", *options).json()
    imported = pd.read_parquet(tmp_path / "out").action
    assert_actions_equal(imported, get_received_actions(runner))
    if policy_kind == "constant":
        assert_actions_equal(imported, [[0.91, 0.36, 0.41]] * 12)
        run_cli(
            "import", tmp_path / "recorded", "--out", tmp_path / "x", "--column", "action=a"
        ).assert_rejected("unsquashed, clipped, raw")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("space", "action"), [(CONTROLS, CRUISE_ACTION), (DICT_SPACE, {"controls": CRUISE_ACTION, "gear": 2})]
)
def test_agent_module_returns_agent_action(space, action, mode):
    agent = SimpleNamespace(window=3, decide=lambda _: [Decision(action)])
    spec = build_agent_spec(lambda: agent, normalize_actions=mode != "clipped")
    runner = SingleAgentEnvRunner(config=make_config(space, **MODES[mode]).rl_module(rl_module_spec=spec))
    runner.sample(num_timesteps=2, explore=False)
    assert_actions_equal(get_received_actions(runner), [action] * 2)


def test_checkpoint_expert_matches_rllib_when_actions_are_dicts(cluster, tmp_path):
    config = PPOConfig().environment(RealEnv, env_config={"id": CAR_ID, "args": {"action_space": DICT_SPACE}})
    algorithm = config.env_runners(num_env_runners=0).rl_module(model_config=SMALL_MODEL).build_algo()
    algorithm.save_to_path(tmp_path)
    algorithm.env_runner.sample(num_timesteps=2, explore=False)
    expected = algorithm.env_runner.env.unwrapped.envs[0].unwrapped._env.unwrapped.actions
    algorithm.stop()
    with CheckpointEnvironmentFactory(CAR_ID, {"action_space": DICT_SPACE}, tmp_path).make() as env:
        env.reset(seed=0)
        for _ in range(2):
            env.step(env.expert_action())
        assert_actions_equal(env.unwrapped.actions, expected)


@pytest.fixture(scope="module")
def car_run(run_cli, cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("car")
    recipe = {
        "method": "search",
        "device": "cpu",
        "env": {"id": CAR_ID},
        "demonstrations": {"episodes": 2, "noise": 0},
        "domains": {"road": {}},
        "encoder": {"width": 2},
        "planet": {"steps": 0},
        "prediction": {"episodes": 0},
    }
    (directory / "car.yaml").write_text(yaml.safe_dump(recipe))
    run_cli("run", directory / "car.yaml", "--out", directory / "run", "--json").json()
    return directory / "run"


def test_planner_spec_returns_demonstrated_action(car_run):
    runner = SingleAgentEnvRunner(
        config=make_config(CONTROLS).rl_module(rl_module_spec=planner_spec(car_run))
    )
    runner.sample(num_timesteps=2, explore=False)
    assert_actions_equal(get_received_actions(runner), [CRUISE_ACTION] * 2)


@pytest.mark.parametrize("normalize_actions", [True, False])
def test_cloned_policy_returns_demonstrated_action(run_cli, car_run, tmp_path, normalize_actions):
    write_transitions(car_run, "road", tmp_path / "rows", normalize_actions=normalize_actions)
    (target,) = {tuple(action.tolist()) for action in pd.read_parquet(tmp_path / "rows").actions}
    env = RealEnv({"run": car_run})
    config = BCConfig().environment(
        observation_space=env.observation_space, action_space=CONTROLS, normalize_actions=normalize_actions
    )
    config.offline_data(input_=[str(tmp_path / "rows")], dataset_num_iters_per_learner=1)
    algorithm = config.build_algo()
    weights = algorithm.learner_group.get_weights()
    *_, weight, bias = weights["default_policy"].values()
    weight[:] = 0
    bias[:3] = target
    algorithm.learner_group.set_weights(weights)
    algorithm.save_to_path(tmp_path / "checkpoint")
    algorithm.stop()
    with CheckpointEnvironmentFactory(CAR_ID, {}, tmp_path / "checkpoint", car_run).make() as env:
        env.reset(seed=0)
        assert_actions_equal([env.expert_action()], [CRUISE_ACTION])
