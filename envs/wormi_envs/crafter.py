"""Crafter (Hafner, 2021): a procedurally generated open world that needs no system libraries."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

Frame = NDArray[np.uint8]


class CrafterEnv(gym.Env[Frame, int]):
    """A new world for each episode, with RGB observations of shape [64, 64, 3]."""

    def __init__(self) -> None:
        try:
            import crafter
        except ImportError as error:
            raise ImportError("Crafter isn't installed: pip install 'wormi-ray[crafter]'") from error
        self._create_game = crafter.Env
        self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space: Any = gym.spaces.Discrete(len(crafter.constants.actions))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        self._game = self._create_game(seed=int(self.np_random.integers(2**31)), length=None)
        return self._game.reset(), {}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        frame, reward, terminated, _ = self._game.step(action)
        # There is no "won" key, because an episode has only a score.
        return frame, float(reward), bool(terminated), False, {}
