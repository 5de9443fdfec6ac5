"""Discovery of the scenes and tasks on disk, and the (scene, task) pairs of each split."""

import json
import os
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from wormi_envs.assets.directories import get_default_directory
from wormi_envs.validation import ChoiceSelection, FailFastList, check_choice, open_json, select_choices
from wormi_envs.virtualhome.scene import Scene
from wormi_envs.virtualhome.scene_parser import read_scene
from wormi_envs.virtualhome.tasks import TASK_TYPES, Task, generate_tasks

SPLITS = ("train", "validation", "seen", "unseen_scenes", "unseen_tasks")


_SceneName = int | Annotated[str, Field(pattern=r"^[^\r\n]{1,250}$")]


class _ListedTask(BaseModel):
    """One task in `tasks.json`."""

    instruction: str
    goal: FailFastList[FailFastList[str]]
    seen: bool

    @field_validator("instruction")
    @classmethod
    def _validate_instruction(cls, instruction: str) -> str:
        return Task.parse(instruction).instruction

    @field_validator("goal")
    @classmethod
    def _validate_goal(cls, goal: list[list[str]], info: ValidationInfo) -> list[list[str]]:
        if "instruction" in info.data and goal != [(task := Task.parse(info.data["instruction"])).goal]:
            raise ValueError(f"the goal of {task.instruction!r} must be {json.dumps([task.goal])}")
        return goal


class _TaskFile(BaseModel):
    """The JSON schema of `tasks.json`."""

    tasks: FailFastList[_ListedTask]
    seen_scenes: FailFastList[_SceneName]
    unseen_scenes: FailFastList[_SceneName]


@dataclass(frozen=True)
class TaskList:
    """The contents of `tasks.json`."""

    seen_tasks: list[Task]
    unseen_tasks: list[Task]
    seen_scenes: list[str]
    unseen_scenes: list[str]

    def get_scenes(self, split: str) -> list[str]:
        """Return the scene names of `split`."""
        return self.unseen_scenes if split.startswith("unseen") else self.seen_scenes

    def get_tasks(self, split: str, scene: Scene) -> list[Task]:
        """Return the tasks of `split` that are playable in `scene`."""
        if split == "validation":
            # The published tasks involve only objects outside closed containers, so validation tasks do too.
            return generate_tasks(scene, {*self.seen_tasks, *self.unseen_tasks}, include_hidden=False)
        listed_tasks = self.unseen_tasks if split == "unseen_tasks" else self.seen_tasks
        return [task for task in listed_tasks if task.is_playable(scene)]


def load_split(
    scenes: str | Path | None,
    split: str,
    houses: ChoiceSelection,
    tasks: ChoiceSelection,
    goals: Sequence[str] | None = None,
) -> list[tuple[Scene, Task]]:
    """Load the playable (scene, task) pairs of `split`, in a fixed shuffled order.

    The arguments are those of `VirtualHomeEnv`.
    """
    check_choice("split", split, SPLITS)
    task_types = select_choices("task type", tasks, TASK_TYPES)
    root = _resolve_root(scenes)
    graph_paths = _find_graphs(root)
    # A broken symlink must be an error: without the task list, nothing would be held out.
    task_list = _read_task_list(root / "tasks.json") if os.path.lexists(root / "tasks.json") else None

    names = select_choices(
        f"{split} house", houses, task_list.get_scenes(split) if task_list else list(graph_paths)
    )
    if missing := [name for name in names if name not in graph_paths]:
        raise ValueError(f"{root / 'tasks.json'} lists scenes that have no graph: {', '.join(missing[:10])}")

    def list_tasks(scene: Scene) -> list[Task]:
        if goals is None:
            return task_list.get_tasks(split, scene) if task_list else generate_tasks(scene)
        goal_tasks = map(Task.parse, [goals] if isinstance(goals, str) else goals)
        return [task for task in goal_tasks if task.is_playable(scene)]

    pairs = [
        (scene, task)
        for scene in (read_scene(graph_paths[name]) for name in names)
        for task in list_tasks(scene)
    ]
    selected_pairs = [(scene, task) for scene, task in pairs if task.type in task_types]
    if not selected_pairs:
        available = ", ".join(sorted({task.type for _, task in pairs})) or "none"
        raise ValueError(
            f"the {split} split of {root} has no solvable task of type {', '.join(task_types)} in houses "
            f"[{', '.join(names)}]; available types: {available}"
        )
    random.Random(0).shuffle(selected_pairs)
    return selected_pairs


def _resolve_root(scenes: str | Path | None) -> Path:
    root = get_default_directory("virtualhome") if scenes is None else Path(str(scenes)).expanduser()
    if not root.exists():
        raise FileNotFoundError(
            f"no VirtualHome scenes at {root}: run `wormi fetch virtualhome`, "
            "or set VIRTUALHOME_DATA or scenes="
        )
    return root


def _find_graphs(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        return {root.stem: root}
    directory = root / "scenes" if (root / "scenes").is_dir() else root
    paths = [path for path in directory.glob("*.json") if path.name != "tasks.json"]
    if not paths:
        raise ValueError(
            f"{directory} holds no scene graphs (*.json); `wormi fetch virtualhome` downloads them"
        )
    return {path.stem: path for path in sorted(paths, key=lambda path: (len(path.stem), path.stem))}


def _read_task_list(path: Path) -> TaskList:
    with open_json(path, _TaskFile, "a VirtualHome task list") as content:
        seen = [Task.parse(entry.instruction) for entry in content.tasks if entry.seen]
        unseen = [Task.parse(entry.instruction) for entry in content.tasks if not entry.seen]
        seen_scenes = list(map(str, content.seen_scenes))
        unseen_scenes = list(map(str, content.unseen_scenes))
        held_out = {*unseen_scenes, *unseen}
        overlap = [f"scene {scene}" for scene in seen_scenes if scene in held_out]
        overlap += [repr(task.instruction) for task in seen if task in held_out]
        if overlap:
            raise ValueError(f"{overlap[0]} is both seen and unseen")
        if duplicates := [
            scene for scene, count in Counter(seen_scenes + unseen_scenes).items() if count > 1
        ]:
            raise ValueError(f"scene {duplicates[0]} is listed twice")
        return TaskList(seen, unseen, seen_scenes, unseen_scenes)
