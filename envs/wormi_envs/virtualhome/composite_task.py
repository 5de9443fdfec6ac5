"""The goal of an episode: one task, or several in a fixed or arbitrary order."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from wormi_envs.virtualhome.tasks import Task

FORMS = ("single", "sequence", "multiple")
MAX_TASK_COUNT = 3
_SEPARATORS = {"single": "", "sequence": ", then ", "multiple": " and "}


@dataclass(frozen=True)
class CompositeTask:
    """The tasks of an episode. `form` is `single`, `sequence` (ordered) or `multiple` (unordered)."""

    tasks: tuple[Task, ...]
    form: str = "single"

    @staticmethod
    def parse(instruction: str) -> CompositeTask:
        """Parse an `instruction` of one or more tasks."""
        for form in FORMS[1:]:
            if _SEPARATORS[form] in instruction:
                return CompositeTask(tuple(map(Task.parse, instruction.split(_SEPARATORS[form]))), form)
        return CompositeTask((Task.parse(instruction),))

    @staticmethod
    def sample(first_task: Task, candidates: Sequence[Task], form: str, rng: random.Random) -> CompositeTask:
        """Combine `first_task` with random `candidates`, up to `MAX_TASK_COUNT` tasks.

        No two tasks name the same object, so none completes or undoes another.
        """
        tasks = [first_task]
        for task in rng.sample(candidates, len(candidates)):
            if len(tasks) < MAX_TASK_COUNT and not any(task.names & selected.names for selected in tasks):
                tasks.append(task)
        return CompositeTask(tuple(tasks), form if len(tasks) > 1 else "single")

    @property
    def instruction(self) -> str:
        first, *remaining = (part.instruction for part in self.tasks)
        return _SEPARATORS[self.form].join(
            [first.rstrip(".") if remaining else first, *(part.lower().rstrip(".") for part in remaining)]
        )

    @property
    def type(self) -> str:
        return self.tasks[0].type if self.form == "single" else self.form

    def format_task_id(self, scene_name: str) -> str:
        """Return the task id of this goal in the scene `scene_name`."""
        return f"{scene_name}/" + "+".join(
            "/".join(filter(None, (task.type, task.item, task.target))) for task in self.tasks
        )
