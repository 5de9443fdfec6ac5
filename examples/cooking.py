"""TextWorld's cooking games as a Gymnasium environment.

`python cooking.py COUNT` generates COUNT training games, COUNT / 2 test games and a CSV of demonstrations.
"""

import csv
import string
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import textworld
from textworld.challenges.tw_cooking import cooking

GAME_SETTINGS = {"recipe": 1, "take": 1, "go": 1, "cut": True, "cook": False, "open": False, "drop": False}


class Cooking(gym.Env):
    """The `.z8` games in the directory `games`. The seed selects the game."""

    observation_space = gym.spaces.Text(5000, charset=string.printable)
    action_space = observation_space

    def __init__(self, games: str = "games/test") -> None:
        self.task_ids = sorted(map(str, Path(games).glob("*.z8")))
        self._game = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.close()
        requested_infos = textworld.EnvInfos(
            admissible_commands=True, policy_commands=True, description=True, won=True
        )
        self._game = textworld.start(self.task_ids[(seed or 0) % len(self.task_ids)], requested_infos)
        self.state = self._game.reset()
        return f"Cook the meal in the cookbook, and eat it. {self.state.description}", self._get_info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        previous_score = self.state.score or 0
        self.state, score, terminated = self._game.step(action)
        return (
            self.state.feedback.rpartition(">")[0].strip(),
            score - previous_score,
            terminated,
            False,
            self._get_info(),
        )

    def close(self) -> None:
        if self._game:
            self._game.close()

    def _get_info(self) -> dict[str, Any]:
        return {"admissible_commands": self.state.admissible_commands, "won": bool(self.state.won)}


gym.register("Cooking-v0", "cooking:Cooking", max_episode_steps=12)


def generate_games(split: str, count: int) -> None:
    """Generate `count` games in `games/<split>`. TextWorld holds out some foods for its test split."""
    for seed in range(count):
        options = textworld.GameOptions()
        options.seeds = seed
        options.path = f"games/{split}/{seed}.z8"
        textworld.generator.compile_game(
            cooking.make(GAME_SETTINGS | {"split": split, "recipe_seed": 0}, options), options
        )


def write_demonstrations(env: Cooking, csv_writer: Any) -> None:
    """Write a scripted episode of each game: read the cookbook, then follow TextWorld's solution."""
    csv_writer.writerow(["episode", "observation", "action", "reward", "next_observation"])
    for episode in range(len(env.task_ids)):
        observation, _ = env.reset(seed=episode)
        for action in ["examine cookbook", *env.state.policy_commands]:
            next_observation, reward, *_ = env.step(action)
            csv_writer.writerow([episode, observation, action, reward, next_observation])
            observation = next_observation


if __name__ == "__main__":
    generate_games("train", int(sys.argv[1]))
    generate_games("test", int(sys.argv[1]) // 2)
    with Path("cooking.csv").open("w", newline="") as file:
        write_demonstrations(Cooking("games/train"), csv.writer(file))
