"""Adapters from an environment's spaces to the fixed-size float arrays that RLlib's default networks take."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from wormi_ray.knn.latents import FloatArray
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.search.encoders import Encoder, load_encoder
from wormi_ray.utils.errors import BadInput

FRAME_LAGS = np.arange(3)
"""The age in steps of each frame of a latent observation. The planner uses as many frames."""
_BUCKET_COUNT = 256


class SpaceAdapter:
    """Converts observations and actions between an environment and a policy. By default, the identity."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self.observation_space: gym.Space[Any] = env.observation_space
        self.action_space: gym.Space[Any] = env.action_space

    def convert_observation(self, observation: Any, info: Mapping[str, Any], is_first: bool) -> Any:
        """Convert the environment's `observation` for the policy. `is_first` starts a new episode."""
        return observation

    def convert_action(self, action: Any) -> Any:
        """Convert the policy's `action` for the environment."""
        return action


class PixelAdapter(SpaceAdapter):
    """Scales uint8 frames to floats from -1 to 1."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-1, 1, env.observation_space.shape)

    def convert_observation(self, observation: Any, info: Mapping[str, Any], is_first: bool) -> FloatArray:
        return observation.astype(np.float32) / 127.5 - 1


class LatentAdapter(SpaceAdapter):
    """Encodes frames, and observes the features of the most recent latents."""

    def __init__(self, env: gym.Env[Any, Any], encoder: Encoder) -> None:
        super().__init__(env)
        self._encoder = encoder
        self._history: list[FloatArray] = []
        feature_dim = len(self.convert_observation(np.zeros((1, 1, 3), np.uint8), {}, is_first=True))
        self.observation_space = build_feature_space(feature_dim)

    def convert_observation(self, observation: Any, info: Mapping[str, Any], is_first: bool) -> FloatArray:
        latest = self._encoder.encode(observation[None]).mean[0]
        self._history = [latest] * len(FRAME_LAGS) if is_first else [latest, *self._history[:-1]]
        return compute_features(np.stack(self._history))


class HashedTextAdapter(SpaceAdapter):
    """Observes hashed bags of words of the first observation, the latest one, and the last command.

    An action is a vector in the same space, and selects the admissible command of highest inner product.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (3 * _BUCKET_COUNT,))
        self.action_space = gym.spaces.Box(-1, 1, (_BUCKET_COUNT,))

    def convert_observation(self, observation: Any, info: Mapping[str, Any], is_first: bool) -> FloatArray:
        if "admissible_commands" not in info:
            raise BadInput(
                'info has no "admissible_commands", which RLlib needs to act in a text environment'
            )
        if is_first:
            self._first_observation = observation
            self._last_command = ""
        self._admissible_commands = info["admissible_commands"]
        texts = (self._first_observation, observation, self._last_command)
        return np.concatenate([_hash_words(text) for text in texts])

    def convert_action(self, action: Any) -> str:
        self._last_command = max(self._admissible_commands, key=lambda command: _hash_words(command) @ action)
        return self._last_command


def create_adapter(env: gym.Env[Any, Any], run: Path | str | None) -> SpaceAdapter:
    """Create the adapter for the observations of `env`. Frames use the encoder of `run`, if one is given."""
    if isinstance(env.observation_space, gym.spaces.Text):
        return HashedTextAdapter()
    if run and RunDirectory(run).load_recipe().observes != "frames":
        raise BadInput(f"{run} has language world models, and no encoder of frames")
    return LatentAdapter(env, load_encoder(RunDirectory(run).encoder)) if run else PixelAdapter(env)


def compute_features(history: FloatArray) -> FloatArray:
    """Return arcsinh of the latest latent and of the successive differences, [..., frames * latent_dim].

    `history` is [..., frames, latent_dim], latest first.
    """
    features = np.concatenate([history[..., :1, :], np.diff(history, axis=-2)], axis=-2)
    return np.arcsinh(features, dtype=np.float32).reshape(*history.shape[:-2], -1)


def build_feature_space(feature_dim: int) -> gym.spaces.Box:
    """Return the space of unbounded vectors [feature_dim]."""
    return gym.spaces.Box(-np.inf, np.inf, (feature_dim,))


def _hash_words(text: str) -> FloatArray:
    buckets = list({zlib.crc32(word.encode()) % _BUCKET_COUNT for word in re.findall(r"\w+", text.lower())})
    vector = np.zeros(_BUCKET_COUNT, np.float32)
    vector[buckets] = max(len(buckets), 1) ** -0.5
    return vector
