"""The Gymnasium environment for VirtualHome."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from wormi_envs.text_env import Expert, Game, TextGameEnv
from wormi_envs.validation import ChoiceSelection, check_choice, select_choices
from wormi_envs.virtualhome.composite_task import FORMS, CompositeTask
from wormi_envs.virtualhome.engine import Engine
from wormi_envs.virtualhome.expert import VirtualHomeExpert
from wormi_envs.virtualhome.fast_engine import FastEngine
from wormi_envs.virtualhome.game import VirtualHomeGame
from wormi_envs.virtualhome.reference_engine import ReferenceEngine, load_executor_package
from wormi_envs.virtualhome.scene import Scene
from wormi_envs.virtualhome.splits import load_split
from wormi_envs.virtualhome.transcript import VirtualHomeTranscript

ENGINES: dict[str, Callable[[Scene, str], Engine]] = {"fast": FastEngine, "stock": ReferenceEngine}


class VirtualHomeEnv(TextGameEnv):
    """Turn on, open or move an object in a house, with six actions.

    Args:
        scenes: A data root, a directory of scene graphs or one graph. By default `$VIRTUALHOME_DATA`, or else
            the directory of `wormi fetch virtualhome`.
        split: `train`, `validation`, `seen`, `unseen_scenes` or `unseen_tasks`.
        houses: The scenes to keep, by number or file name.
        tasks: The task types to keep, of `turn_on`, `open`, `put_on` and `place_in`.
        engine: `fast`, or `stock` for the `virtualhome` package's executor.
        instructions: `single`, `sequence` for three tasks in order, or `multiple` for three in any order.
            If several are given, one is sampled for each episode.
        goals: Instructions to use instead of the split's.
    """

    transcript = VirtualHomeTranscript

    def __init__(
        self,
        scenes: str | Path | None = None,
        split: str = "train",
        houses: ChoiceSelection = None,
        tasks: ChoiceSelection = None,
        engine: str = "fast",
        instructions: ChoiceSelection = "single",
        goals: Sequence[str] | None = None,
    ) -> None:
        self._forms = select_choices("form of instruction", instructions, FORMS)
        check_choice("engine", engine, tuple(ENGINES))
        if engine == "stock":
            # If the package is missing, fail here instead of at the first reset.
            load_executor_package()
        self._create_engine = ENGINES[engine]
        self._split = split
        self._scene_task_pairs = load_split(scenes, split, houses, tasks, goals)
        super().__init__(
            [CompositeTask((task,)).format_task_id(scene.name) for scene, task in self._scene_task_pairs]
        )

    def _create_game(self, episode_index: int) -> Game:
        scene, task = self._scene_task_pairs[episode_index % len(self._scene_task_pairs)]
        rng = random.Random(f"{self._split} {episode_index}")
        room = rng.choice(scene.rooms)
        form = rng.choice(self._forms)
        candidates = (
            []
            if form == "single"
            else [other_task for other_scene, other_task in self._scene_task_pairs if other_scene is scene]
        )
        return VirtualHomeGame(
            CompositeTask.sample(task, candidates, form, rng), self._create_engine(scene, room)
        )

    def _create_expert(self, opening: str, rng: np.random.Generator) -> Expert:
        return VirtualHomeExpert(opening)
