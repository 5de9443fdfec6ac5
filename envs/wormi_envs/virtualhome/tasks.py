"""The four task types: their instructions, goals and feasibility in a scene."""

import random
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice, product

from wormi_envs.virtualhome.scene import Scene, SceneObject

INSTRUCTION_PATTERNS = {
    "turn_on": r"(?:turn|switch) on (?:the )?(\w+)",
    "open": r"open (?:the )?(\w+)",
    "put_on": r"(?:put|place) (?:the )?(\w+) (?:on|to) (?:the )?(\w+)",
    "place_in": r"(?:put|place) (?:the )?(\w+) in (?:the )?(\w+)",
}
TEMPLATES = {
    "turn_on": "Turn on {}",
    "open": "Open {}",
    "put_on": "Put {} on {}",
    "place_in": "Place {} in {}",
}
FINAL_VERBS = {"turn_on": "switchon", "open": "open", "put_on": "put", "place_in": "putin"}
TASK_TYPES = tuple(INSTRUCTION_PATTERNS)

# Approximates the mix of the paper's 78 tasks. Without a cap, 98% of a scene's tasks would move an object.
MAX_TASKS_PER_SCENE = {"turn_on": 10, "open": 10, "put_on": 40, "place_in": 40}


@dataclass(frozen=True)
class Task:
    """A goal over object classes, which any instance satisfies. Equality ignores the instruction."""

    instruction: str = field(compare=False)
    type: str
    item: str
    target: str = ""

    @staticmethod
    def parse(instruction: str) -> Task:
        """Parse `instruction`, or raise ValueError if it matches no pattern."""
        for task_type, pattern in INSTRUCTION_PATTERNS.items():
            if match := re.fullmatch(rf"{pattern}\.?", instruction.lower(), re.ASCII):
                return Task(instruction, task_type, *match.groups())
        forms = ", ".join(repr(template.format("X", "Y")) for template in TEMPLATES.values())
        raise ValueError(f"the instruction {instruction!r} has none of the forms {forms}")

    @property
    def names(self) -> set[str]:
        return {self.item, self.target} - {""}

    @property
    def final_command(self) -> str:
        return f"{FINAL_VERBS[self.type]} {self.item} {self.target}".strip()

    @property
    def goal(self) -> list[str]:
        relation, value = {
            "turn_on": ("is", "on"),
            "open": ("is", "open"),
            "put_on": ("on", self.target),
            "place_in": ("inside", self.target),
        }[self.type]
        return [self.item, relation, value]

    def check_subgoals(self, scene: Scene) -> list[bool]:
        """Return whether each subgoal holds in `scene`: the pickup, if the task has one, then the goal."""
        objects = scene.find_objects(self.item)
        if not self.target:
            state = self.goal[2]
            return [any(state in scene_object.states for scene_object in objects)]
        placed = any(
            scene.objects[parent_id].name == self.target
            for scene_object in objects
            for parent_id in (scene_object.on if self.type == "put_on" else scene_object.inside)
        )
        return [placed or any(scene_object.room is None for scene_object in objects), placed]

    def is_playable(self, scene: Scene) -> bool:
        """Return whether the task is incomplete in `scene` and solvable for every binding of its names."""
        objects = scene.find_objects(self.item)
        targets = scene.find_objects(self.target)
        if (
            not any(_is_findable(scene, scene_object) for scene_object in objects)
            or self.check_subgoals(scene)[-1]
        ):
            return False
        if self.type == "turn_on":
            return all(scene_object.switchable for scene_object in objects)
        if self.type == "open":
            return all(scene_object.openable for scene_object in objects)
        return (
            self.item != self.target
            and all(scene_object.grabbable for scene_object in objects)
            and any(_is_findable(scene, target) for target in targets)
            and (self.type == "put_on" or all(_can_receive_objects(target) for target in targets))
        )


def generate_tasks(
    scene: Scene, excluded: Collection[Task] = (), *, include_hidden: bool = True
) -> list[Task]:
    """Generate a deterministic sample of the playable tasks of `scene` that are not in `excluded`.

    Objects in closed containers are used only if `include_hidden` is true.
    """
    objects = [
        scene_object
        for scene_object in scene.objects.values()
        if include_hidden or not scene.get_closed_containers(scene_object)
    ]
    names = sorted({scene_object.name for scene_object in objects})
    portable = sorted({scene_object.name for scene_object in objects if scene_object.grabbable})
    surfaces = sorted(
        {
            scene_object.name
            for scene_object in objects
            if "surfaces" in scene_object.properties and not scene_object.grabbable
        }
    )
    containers = sorted({scene_object.name for scene_object in objects if scene_object.is_fixed_container})
    arguments = {
        "turn_on": [names],
        "open": [names],
        "put_on": [portable, surfaces],
        "place_in": [portable, containers],
    }
    tasks: list[Task] = []
    for task_type, template in TEMPLATES.items():
        choices = list(product(*arguments[task_type]))
        random.Random(f"{scene.name} {task_type}").shuffle(choices)
        candidates = (Task(template.format(*choice), task_type, *choice) for choice in choices)
        playable_tasks = (task for task in candidates if task not in excluded and task.is_playable(scene))
        tasks += islice(playable_tasks, MAX_TASKS_PER_SCENE[task_type])
    return tasks


def _is_findable(scene: Scene, scene_object: SceneObject) -> bool:
    """Return whether `scene_object` is visible, or in one container that a player can name and open."""
    containers = scene.get_closed_containers(scene_object)
    if len(containers) != 1:
        return not containers
    (container,) = containers
    is_addressable = scene.get_view(container.room or "").id_by_name.get(container.name) == container.id
    return is_addressable and container.is_fixed_container and container.openable


def _can_receive_objects(target: SceneObject) -> bool:
    return target.accepts_objects or ("containers" in target.properties and target.openable)
