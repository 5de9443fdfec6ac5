"""Atari games with square, downscaled frames and all 18 actions, so that games can share a library."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, AtariEnv, LoggerMode, roms
from numpy.typing import NDArray
from PIL import Image

Frame = NDArray[np.uint8]


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


class ResizedAtariEnv(gym.Env[Frame, int]):
    """The Atari `game`, with RGB observations of shape [size, size, 3]."""

    def __init__(self, game: str = "seaquest", size: int = 64) -> None:
        rom_ids = {_normalize_name(name): name for name in roms.get_all_rom_ids()}
        if _normalize_name(str(game)) not in rom_ids:
            raise ValueError(f"unknown game {game!r}: choose from {', '.join(rom_ids.values())}")
        self._rom_id = rom_ids[_normalize_name(game)]
        self._size = size
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._atari_env = AtariEnv(
            self._rom_id, frameskip=4, repeat_action_probability=0.25, full_action_space=True
        )
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space: Any = gym.spaces.Discrete(18)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        screen, _ = self._atari_env.reset(seed=seed)
        return self._resize_frame(screen), self._get_info()

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        screen, reward, terminated, truncated, _ = self._atari_env.step(action)
        return self._resize_frame(screen), float(reward), terminated, truncated, self._get_info()

    def _resize_frame(self, screen: NDArray[Any]) -> Frame:
        return np.array(Image.fromarray(screen).resize((self._size, self._size), Image.Resampling.BOX))

    def _get_info(self) -> dict[str, Any]:
        # There is no "won" key, because a game has only a score.
        return {"task_type": self._rom_id, "task_id": self._rom_id}
