"""The wrapper that validates and normalizes the inputs and outputs of a user's environment."""

from typing import Any

import gymnasium as gym

from wormi_ray.config.success import SuccessRule
from wormi_ray.data.action_spaces import normalize_action
from wormi_ray.data.normalization import (
    build_value_error,
    normalize_flag,
    normalize_info,
    normalize_number,
    normalize_observation,
    normalize_text,
)
from wormi_ray.utils.errors import BadInput, prefix_errors


class Boundary(gym.Wrapper[Any, Any, Any, Any]):
    """Normalizes every value passed to or returned by `env`, and raises BadInput for an invalid one.

    Observations are strings or new frames, rewards are finite floats, `terminated` and `truncated` are bools,
    and `info` is as `normalize_info` returns it. With a `success_rule`, only the last step has `info["won"]`.
    `env` must have a `TimeLimit`.
    """

    def __init__(self, env: gym.Env[Any, Any], env_id: str, success_rule: SuccessRule | None = None) -> None:
        super().__init__(env)
        self._env_id = env_id
        self._success_rule = success_rule
        self._is_text = isinstance(env.observation_space, gym.spaces.Text)
        self._episode_return = 0.0
        self._frame_shape: tuple[int, ...] | None = None
        if env.has_wrapper_attr("expert_action"):
            self.expert_action = self._get_expert_action
        layer: Any = env
        while isinstance(layer, gym.Wrapper):
            if isinstance(layer, gym.wrappers.TimeLimit):  # it would fail to unpack the old API's four values
                layer.env = _StepLengthCheck(layer.env)
            layer = layer.env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with prefix_errors(self._env_id):
            result = self.env.reset(seed=seed, options=options)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise build_value_error("the result of reset", result, "(observation, info), as in Gymnasium")
            self._episode_return = 0.0
            self._frame_shape = None
            return self._normalize_observation(result[0]), normalize_info(result[1], not self._success_rule)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with prefix_errors(self._env_id):
            action = self._normalize_action("the action", action)
            observation, raw_reward, terminated, truncated, info = self.env.step(action)
            observation = self._normalize_observation(observation)
            reward = normalize_number("the reward", raw_reward)
            terminated = normalize_flag("terminated", terminated)
            truncated = normalize_flag("truncated", truncated)
            info = normalize_info(info, not self._success_rule)
        self._episode_return += reward
        if self._success_rule and (terminated or truncated):
            info["won"] = self._success_rule.is_satisfied(self._episode_return, terminated)
        return observation, reward, terminated, truncated, info

    def _get_expert_action(self) -> Any:
        with prefix_errors(self._env_id):
            if not callable(expert_action := self.env.get_wrapper_attr("expert_action")):
                raise build_value_error("expert_action", expert_action, "a method")
            return self._normalize_action("the result of expert_action()", expert_action())

    def _normalize_action(self, name: str, action: Any) -> Any:
        if self._is_text:
            return normalize_text(name, action)
        return normalize_action(self.action_space, action, name)

    def _normalize_observation(self, observation: Any) -> Any:
        observation = normalize_observation(observation, self._is_text)
        if not self._is_text:
            if self._frame_shape not in (None, observation.shape):
                raise build_value_error(
                    "a frame's shape", observation.shape, f"{self._frame_shape}, as at reset"
                )
            self._frame_shape = observation.shape
        return observation


class _StepLengthCheck(gym.Wrapper[Any, Any, Any, Any]):
    """Raises BadInput unless `step` returns five values."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        value_count = len(result) if isinstance(result, tuple | list) else 1
        if value_count != 5:
            noun = "value" if value_count == 1 else "values"
            raise BadInput(
                f"step returns {value_count} {noun} where Gymnasium's API has 5: "
                "(observation, reward, terminated, truncated, info)"
            )
        return result
