"""Runs an environment in a Ray actor, so that a simulator cannot block or crash the server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from wormi_ray.rollout.environment import EnvironmentFactory, reset_env


class _EnvironmentActor:
    """Hosts one environment, which `reset` creates."""

    def reset(self, env_factory: EnvironmentFactory, seed: int) -> Any:
        self._env = env_factory.make()
        return reset_env(self._env, seed)

    def step(self, action: Any) -> Any:
        return self._env.step(action)


@contextmanager
def start_environment_actor() -> Iterator[Any]:
    """Yield the handle of an actor with remote `reset(env_factory, seed)` and `step(action)` methods."""
    actor: Any = ray.remote(num_cpus=0)(_EnvironmentActor).remote()
    try:
        yield actor
    finally:
        actor.__ray_terminate__.remote()  # Unlike ray.kill, this lets the game delete its temporary files.
