"""Creates Gymnasium environments by id, and reads their optional extensions of Gymnasium's interface."""

import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, _find_spec, load_env_creator

from wormi_envs import Transcript
from wormi_ray.config.success import SuccessRule
from wormi_ray.data.action_spaces import conform_to_space, normalize_action
from wormi_ray.data.actions import Actions
from wormi_ray.data.normalization import normalize_task_ids
from wormi_ray.rollout.boundary import Boundary
from wormi_ray.rollout.timeout import SimulatorError, TimeoutWrapper, call_with_timeout
from wormi_ray.utils.errors import BadInput, prefix_errors
from wormi_ray.utils.uris import redact_text

# The step limits of environments that register no `max_episode_steps`.
_DEFAULT_TEXT_STEP_LIMIT = 100
_DEFAULT_FRAME_STEP_LIMIT = 2500
# The number of episodes for an environment that has no `task_ids`.
_DEFAULT_EPISODE_COUNT = 100


@dataclass(frozen=True)
class EnvironmentFactory:
    """Creates instances of the Gymnasium environment `id` with the keyword arguments `args`."""

    id: str
    args: dict[str, Any] = field(default_factory=dict)
    success: SuccessRule | None = field(default=None, kw_only=True)
    """Decides `info["won"]` at an episode's last step, and overrides the environment's success signal."""
    timeout_seconds: int = field(default=0, kw_only=True)
    """The time limit of each call, or 0 for none. Set it only in a worker: a timeout ends the process."""

    def make(self) -> gym.Env[Any, Any]:
        """Return a new instance, wrapped in a `Boundary`."""
        with _wrap_env_errors(self.id):
            if not self.timeout_seconds:
                return self._make_boundary()
            env = call_with_timeout(self.timeout_seconds, self._make_boundary)
        return TimeoutWrapper(env, self.timeout_seconds)

    def _make_boundary(self) -> Boundary:
        env = gym.make(_find_registered_spec(self.id), disable_env_checker=True, **self.args)
        observation_space = getattr(env, "observation_space", None)
        has_frames = _is_frame_space(observation_space)
        if not (has_frames or isinstance(observation_space, gym.spaces.Text)):
            description = " ".join(str(observation_space).split())
            raise BadInput(f"{self.id} observes {description}: neither text nor RGB frames of uint8")
        if has_frames and not isinstance(getattr(env, "action_space", None), gym.Space):
            raise BadInput(f"{self.id} has no action_space: expected a Gymnasium space")
        if not (env.spec and env.spec.max_episode_steps):
            step_limit = _DEFAULT_FRAME_STEP_LIMIT if has_frames else _DEFAULT_TEXT_STEP_LIMIT
            env = gym.wrappers.TimeLimit(env, step_limit)
        return Boundary(env, self.id, self.success)

    def get_modality(self) -> Literal["text", "frames"]:
        """Return the type of the environment's observations."""
        with self.make() as env:
            return "frames" if _is_frame_space(env.observation_space) else "text"

    def limit_concurrency(self, requested_count: int) -> int:
        """Return how many of `requested_count` episodes one process may run concurrently."""
        return 1 if getattr(self._creator, "one_a_process", False) else requested_count

    def list_task_ids(self) -> list[str]:
        """Return the environment's `task_ids`, or []. This resets an instance, to report bad data early."""
        with self.make() as env:
            reset_env(env, 0)
            with prefix_errors(self.id):
                return normalize_task_ids(getattr(env.unwrapped, "task_ids", None))

    def get_seeds(
        self, first_seed: int, episode_count: int | None, default_episode_count: int | None = None
    ) -> range:
        """Return `episode_count` consecutive seeds from `first_seed`.

        With None, there is one seed per task, or `default_episode_count` if the environment lists no tasks.
        """
        task_count = len(self.list_task_ids())
        seed_count = episode_count or task_count or default_episode_count or _DEFAULT_EPISODE_COUNT
        return range(first_seed, first_seed + seed_count)

    def require_expert(self) -> None:
        """Raise BadInput if a text environment has no expert: random actions are useful only with frames."""
        with self.make() as env:
            if not (env.has_wrapper_attr("expert_action") or _is_frame_space(env.observation_space)):
                raise BadInput(
                    f"{self.id} has no expert_action() to collect demonstrations with: "
                    "`wormi import` your own, and name them under the recipe's `imported`"
                )

    def conform_actions(self, actions: Actions) -> Actions:
        """Cast stored `actions` to the action space's dtype and shape. Raise BadInput for an invalid one."""
        with self.make() as env, prefix_errors(self.id):
            return conform_to_space(actions, env.action_space)

    @property
    def transcript(self) -> type[Transcript]:
        """The environment's `Transcript` class, or the base class if it declares none."""
        return getattr(self._creator, "transcript", Transcript) if self.id else Transcript

    @property
    def _creator(self) -> Any:
        with _wrap_env_errors(self.id):
            entry_point = _find_registered_spec(self.id).entry_point
            return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point

    @property
    def name(self) -> str:
        """The id, without the module that registers it."""
        return self.id.rpartition(":")[2]


def _find_registered_spec(env_id: str) -> EnvSpec:
    """Return the spec of `env_id`. If it is unknown and has no module prefix, the error suggests one."""
    try:
        return _find_spec(env_id)
    except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
        if ":" in env_id:
            raise
        prefix = re.split("[/-]", env_id)[0].casefold()
        candidates = [
            f"{module.name}:{env_id}"
            for module in pkgutil.iter_modules()
            if f"{module.name}_".casefold().startswith(f"{prefix}_") and module.name not in sys.modules
        ]
        suggestion = f", perhaps {' or '.join(candidates)}" if candidates else ""
        raise BadInput(
            f"{env_id}: {error} If a module registers it, write the id as module:Name-v0{suggestion}"
        ) from error


def is_action_in_space(action: Any, space: gym.Space[Any]) -> bool:
    """Return whether `action`, once normalized, is in `space`."""
    try:
        return normalize_action(space, action) in space
    except BadInput:
        return False


def _is_frame_space(space: object) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype == "uint8" and space.shape[2:] == (3,)


def reset_env(env: Any, seed: int) -> tuple[Any, dict[str, Any]]:
    """Reset `env` with `seed`. Errors become BadInput, since a reset loads the user's game or scene."""
    with _wrap_env_errors(env.unwrapped.spec.id):
        observation, info = env.reset(seed=seed)
    return observation, info


@contextmanager
def _wrap_env_errors(env_id: str) -> Iterator[None]:
    """Re-raise an environment's exception as a BadInput that names `env_id`."""
    try:
        yield
    except BadInput, SimulatorError:
        raise
    except Exception as error:
        cause = redact_text(str(error)).partition(" was raised from the environment creator")[0]
        type_prefix = (
            ""
            if isinstance(error, gym.error.Error | ImportError | OSError | ValueError)
            else f"{type(error).__name__}: "
        )
        raise BadInput(f"{env_id}: {type_prefix}{cause}") from error
