"""The six task types and their instruction templates."""

import re
from dataclasses import dataclass

INSTRUCTIONS = {
    "pick": ("put a {item} in {target}", "put some {item} on {target}"),
    "pick_two": ("put two {item} in {target}", "find two {item} and put them in {target}"),
    "clean": ("put a clean {item} in {target}", "clean some {item} and put it in {target}"),
    "heat": ("put a hot {item} in {target}", "heat some {item} and put it in {target}"),
    "cool": ("put a cool {item} in {target}", "cool some {item} and put it in {target}"),
    "look": ("look at {item} under the {target}", "examine the {item} with the {target}"),
}
TASK_TYPES = tuple(INSTRUCTIONS)


@dataclass(frozen=True)
class Treatment:
    """A clean, heat or cool action: its appliance, and its precondition and effects as PDDL predicates."""

    appliance: str
    precondition: str
    add_effect: str
    delete_effect: str | None = None


TREATMENTS = {
    "clean": Treatment("sinkbasin", "cleanable", "isclean"),
    "heat": Treatment("microwave", "heatable", "ishot", delete_effect="iscool"),
    "cool": Treatment("fridge", "coolable", "iscool", delete_effect="ishot"),
}


@dataclass(frozen=True)
class Task:
    """A goal. `item` is an object class. `target` is a receptacle class, or a lamp class in a `look` task."""

    type: str
    item: str
    target: str

    @property
    def required_item_count(self) -> int:
        return 2 if self.type == "pick_two" else 1

    @classmethod
    def from_instruction(cls, instruction: str) -> Task | None:
        """Parse `instruction`, or return None if it matches no template."""
        for task_type, templates in INSTRUCTIONS.items():
            for template in templates:
                if match := re.fullmatch(
                    template.format(item=r"(\w+)", target=r"(\w+)") + r"\.?", instruction
                ):
                    return cls(task_type, match[1], match[2])
        return None
