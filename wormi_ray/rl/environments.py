"""Gymnasium environments that are constructed from one dict, RLlib's `env_config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np

from wormi_ray.config.base import BaseConfig
from wormi_ray.config.loader import validate_config
from wormi_ray.data.actions import conform_actions
from wormi_ray.knn.index import IndexArray
from wormi_ray.knn.latents import FloatArray
from wormi_ray.pipeline.environments import get_checked_environment
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rl.wrappers import FRAME_LAGS, build_feature_space, compute_features, create_adapter
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.search.config import SearchRecipe
from wormi_ray.search.memory import Memory
from wormi_ray.search.predictors.transition_sampler import sample_transition
from wormi_ray.utils.errors import BadInput


class _RealEnvConfig(BaseConfig):
    """The `env_config` of `RealEnv`."""

    id: str | None = None
    """By default, the environment id of `run`."""
    args: dict[str, Any] = {}
    run: Any = None


class _ImaginedEnvConfig(BaseConfig):
    """The `env_config` of `ImaginedEnv`."""

    run: Any
    world_model: str
    steps: int = 200


class RealEnv(gym.Env[Any, Any]):
    """The environment `id` with `args`, observed as float vectors or images. A `run` supplies the encoder."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        env_config = validate_config(_RealEnvConfig, dict(config))
        if env_config.id:
            factory = EnvironmentFactory(env_config.id, env_config.args)
        elif env_config.run:
            default = RunDirectory(env_config.run).load_recipe().env
            factory = EnvironmentFactory(default.id, default.args | env_config.args)
        else:
            raise BadInput("env_config needs an id, or a run whose environment to use")
        self._env = factory.make()
        self._adapter = create_adapter(self._env, env_config.run)
        self.observation_space = self._adapter.observation_space
        self.action_space = self._adapter.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, info = self._env.reset(seed=seed)
        return self._adapter.convert_observation(observation, info, is_first=True), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self._env.step(self._adapter.convert_action(action))
        return self._adapter.convert_observation(observation, info, is_first=False), *outcome, info

    def close(self) -> None:
        self._env.close()


class ImaginedEnv(gym.Env[Any, Any]):
    """The memory `world_model` of `run` as a simulator, for up to `steps` steps from a random stored step.

    Its observations are those of `RealEnv` with the same run.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        env_config = validate_config(_ImaginedEnvConfig, dict(config))
        self._memory = open_memory(env_config.run, env_config.world_model)
        self._max_steps = env_config.steps
        self.observation_space = build_feature_space(len(FRAME_LAGS) * self._memory.latent_dim)
        self.action_space = get_action_space(env_config.run, env_config.world_model)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = int(self.np_random.choice(np.flatnonzero(self._memory.steps_left)))
        self._step_count = 0
        return compute_observations(self._memory, np.array([self._row]))[0], {"row": self._row}

    def step(self, action: Any) -> Any:
        memory = self._memory
        reward = 0.0
        source_row = sample_transition(
            memory, self._row, conform_actions(action, memory.action, 1), self.np_random
        )
        if source_row is not None:
            self._row = source_row + 1
            reward = float(memory.arrays["reward"][source_row])
        self._step_count += 1
        observation = compute_observations(memory, np.array([self._row]))[0]
        terminated = source_row is None or not memory.steps_left[self._row]
        truncated = self._step_count >= self._max_steps
        return observation, reward, terminated, truncated, {"row": self._row, "lost": source_row is None}


def get_action_space(run: Path | str, world_model: str) -> gym.Space[Any]:
    """Return the action space of the environment that `run` uses for `world_model`."""
    recipe = RunDirectory(run).load_recipe()
    domain = world_model if world_model in recipe.domains else next(iter(recipe.domains), None)
    args = recipe.get_domain_args(domain) if domain else recipe.env.args
    with get_checked_environment(recipe, args).make() as env:
        return env.action_space


def open_memory(run: Path | str, name: str) -> Memory:
    """Open the memory `name` of `run`, with the recipe's `search.exact`."""
    world_model = RunDirectory(run).get_world_model(name)
    if world_model.manifest.kind != "memory":
        raise BadInput(f"{name} is a language world model, not a memory")
    memory = Memory.open(world_model.memory_directory)
    memory.exact = cast(SearchRecipe, RunDirectory(run).load_recipe()).search.exact
    return memory


def compute_observations(memory: Memory, rows: IndexArray) -> FloatArray:
    """Return the observation at each of `rows` of `memory`, [rows, frames * latent_dim]."""
    return compute_features(memory.latents.mean[memory.get_previous_rows(rows, FRAME_LAGS)])
