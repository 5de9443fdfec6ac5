"""The planner as an RLModule, and an RLlib checkpoint as an environment's expert."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

import wormi_ray
from wormi_ray.cluster.rllib import CheckpointPolicy, build_agent_spec
from wormi_ray.data.action_spaces import normalize_action
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rl.wrappers import SpaceAdapter, create_adapter
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.utils.errors import BadInput


def planner_spec(
    run: Path | str, settings: dict[str, Any] | None = None, *, normalize_actions: bool = True
) -> Any:
    """Return an `RLModuleSpec` that acts on raw frames as `wormi_ray.load(run, settings)` does.

    `normalize_actions` is the algorithm's setting of that name. It must match where `clip_actions` is on.
    """
    if RunDirectory(run).load_recipe(settings).observes != "frames":
        raise BadInput(f"{run} has language world models, and no planner")
    return build_agent_spec(partial(wormi_ray.load, RunDirectory(run).directory, settings), normalize_actions)


@dataclass(frozen=True)
class CheckpointEnvironmentFactory(EnvironmentFactory):
    """Makes an environment whose `expert_action` comes from the RLlib checkpoint at `checkpoint`."""

    checkpoint: Path = Path()
    encoder: Path | None = None
    """The run whose latents the checkpoint was trained on."""

    def make(self) -> gym.Env[Any, Any]:
        env = super().make()
        policy = CheckpointPolicy(self.checkpoint)
        adapter = (
            SpaceAdapter(env)
            if policy.observation_space == env.observation_space
            else create_adapter(env, self.encoder)
        )
        if (policy.observation_space.shape, policy.action_space) != (
            adapter.observation_space.shape,
            adapter.action_space,
        ):
            raise BadInput(
                f"the checkpoint takes {policy.observation_space.shape} and gives {policy.action_space}, "
                f"but {self.id} gives {adapter.observation_space.shape} and takes {adapter.action_space}. "
                "If it was trained on a run's latents, name that run with --encoder"
            )
        return _CheckpointExpertWrapper(env, adapter, policy)


class _CheckpointExpertWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Feeds each observation to `policy`, and offers its action as the expert's."""

    def __init__(self, env: gym.Env[Any, Any], adapter: SpaceAdapter, policy: CheckpointPolicy) -> None:
        super().__init__(env)
        self._adapter = adapter
        self._policy = policy

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        policy_input = self._adapter.convert_observation(observation, info, is_first=True)
        self._action = self._policy.start_episode(policy_input)
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, *_, info = outcome = self.env.step(action)
        policy_input = self._adapter.convert_observation(observation, info, is_first=False)
        self._action = self._policy.continue_episode(policy_input, float(reward))
        return outcome

    def expert_action(self) -> Any:
        return normalize_action(self.action_space, self._adapter.convert_action(self._action))
