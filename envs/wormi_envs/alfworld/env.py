"""The Gymnasium environment for ALFWorld."""

import random
from pathlib import Path
from typing import Any

import numpy as np

from wormi_envs.alfworld import reference_engine
from wormi_envs.alfworld.expert import ALFWorldExpert
from wormi_envs.alfworld.fast_engine import FastGame
from wormi_envs.alfworld.game_dataset import GameDataset, find_official_directory, read_human_instructions
from wormi_envs.alfworld.game_generator import GameGenerator
from wormi_envs.alfworld.observation_parser import TASK_PREFIX
from wormi_envs.alfworld.splits import GameFilter
from wormi_envs.alfworld.state import State
from wormi_envs.alfworld.transcript import ALFWorldTranscript
from wormi_envs.text_env import Expert, Game, TextGameEnv
from wormi_envs.validation import ChoiceSelection, check_choice, select_choices


class ALFWorldEnv(TextGameEnv):
    """Household tasks in one room.

    `games` is None for generated games, "official", or the path of a data root, a directory or one game.
    `split`, `rooms` and `tasks` filter the games. `engine` is `fast`, or `stock` for TextWorld's interpreter.

    `instructions` is `template`, `human` for the crowdsourced ones, or both, sampled for each episode. If
    `refusals` is false, the expert issues only admissible commands.
    """

    transcript = ALFWorldTranscript

    def __init__(
        self,
        games: str | Path | None = None,
        split: str | None = None,
        rooms: ChoiceSelection = None,
        tasks: ChoiceSelection = None,
        engine: str = "fast",
        instructions: ChoiceSelection = "template",
        refusals: bool = True,
    ) -> None:
        self._refusals = refusals
        self._instruction_sources = select_choices("instruction", instructions, ("template", "human"))
        if games is None and "human" in self._instruction_sources:
            raise ValueError("instructions=human is unavailable for generated games: set games=official")
        check_choice("engine", engine, ("fast", "stock"))
        game_filter = GameFilter.parse(split, rooms, tasks)
        self._games: GameGenerator | GameDataset
        if games is None:
            self._games = GameGenerator(game_filter)
        else:
            self._games = GameDataset(
                find_official_directory() if games == "official" else Path(str(games)), game_filter
            )
        self._uses_reference_engine = engine == "stock"
        self._reference_engine: Any = (
            reference_engine.acquire_engine() if self._uses_reference_engine else None
        )
        super().__init__(self._games.task_ids)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        opening, info = super().reset(seed=seed, options=options)
        rng = random.Random(f"instruction {self._episode_index}")
        if rng.choice(self._instruction_sources) == "human" and self._game_file.path:
            room_description = opening.partition(TASK_PREFIX)[0]
            opening = (
                room_description + TASK_PREFIX + rng.choice(read_human_instructions(self._game_file.path))
            )
        return opening, info

    def _create_game(self, episode_index: int) -> Game:
        self._game_file = self._games.load_game(episode_index)
        if not self._uses_reference_engine:
            return FastGame(self._game_file)
        self._reference_engine = self._reference_engine or reference_engine.acquire_engine()
        return reference_engine.ReferenceGame(self._game_file, self._reference_engine)

    def _create_expert(self, opening: str, rng: np.random.Generator) -> Expert:
        # `can_contain` is a rule of the domain, identical in every game, so it leaks nothing about this room.
        return ALFWorldExpert(
            opening,
            self._games.get_location_prior(),
            State(self._game_file.facts).can_contain,
            rng,
            self._refusals,
        )

    def close(self) -> None:
        if self._reference_engine is not None:
            reference_engine.release_engine(self._reference_engine)
            self._reference_engine = None
