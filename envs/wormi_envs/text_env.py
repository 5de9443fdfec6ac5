"""The base class of the text environments: seeding, rewards, `info` and the scripted expert."""

import string
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

import gymnasium as gym
import numpy as np

from wormi_envs.transcript import Transcript


class Game(Protocol):
    """The state of one episode. `opening` is its first observation."""

    task_id: str
    task_type: str
    opening: str

    def step(self, command: str) -> str: ...

    def get_admissible_commands(self) -> list[str]: ...

    def check_subgoals(self) -> list[bool]: ...

    def is_won(self) -> bool: ...


class Expert(Protocol):
    """A scripted policy. It has only a player's observations, and can continue from any action history."""

    def observe(self, command: str, observation: str) -> None: ...

    def select_action(self, admissible_commands: list[str]) -> str: ...


class TextGameEnv(gym.Env[str, str], ABC):
    """Text observations and actions, with a reward of 1 for completing the task.

    The seed determines the episode. Any `task_count` consecutive seeds cover each task exactly once.
    """

    transcript: ClassVar[type[Transcript]]

    def __init__(self, task_ids: list[str] | None) -> None:
        self.task_ids = task_ids
        self.task_count = None if task_ids is None else len(task_ids)
        self.observation_space = gym.spaces.Text(100_000, charset=string.printable)
        self.action_space = gym.spaces.Text(200, charset=string.printable)
        self._episode_index = -1

    @abstractmethod
    def _create_game(self, episode_index: int) -> Game:
        """Create the game of `episode_index`. The result must depend on nothing else."""

    @abstractmethod
    def _create_expert(self, opening: str, rng: np.random.Generator) -> Expert: ...

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._episode_index = self._episode_index + 1 if seed is None else seed
        self.game = self._create_game(self._episode_index)
        self._expert: Expert | None = None
        self._pending_expert_steps: list[tuple[str, str]] = []
        return self.game.opening, self._get_info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        observation = self.game.step(action)
        self._pending_expert_steps.append((action, observation))
        info = self._get_info()
        return observation, float(info["won"]), info["won"], False, info

    def expert_action(self) -> str:
        """Return the scripted expert's action in the current state. Use it only for demonstrations."""
        if self._expert is None:
            self._expert = self._create_expert(
                self.game.opening, np.random.default_rng([self._episode_index, 1])
            )
        for command, observation in self._pending_expert_steps:
            self._expert.observe(command, observation)
        self._pending_expert_steps.clear()
        return self._expert.select_action(self.game.get_admissible_commands())

    def _get_info(self) -> dict[str, Any]:
        subgoals = self.game.check_subgoals()
        return {
            "admissible_commands": self.game.get_admissible_commands(),
            "won": self.game.is_won(),
            "subgoals_done": sum(subgoals),
            "subgoals_total": len(subgoals),
            "task_type": self.game.task_type,
            "task_id": self.game.task_id,
        }
