"""The floor plans of the `alfworld` package, and the tasks that each supports."""

import json
from dataclasses import dataclass
from functools import cache

from wormi_envs.alfworld.location_prior import LAMP_STANDS
from wormi_envs.alfworld.package_data import find_package_directory, load_domain_rules
from wormi_envs.alfworld.tasks import TREATMENTS, Task

LAMP = "desklamp"  # Floor lamps are in no receptacle, so no command can reach them.
_STOVE_BURNER_COUNT = 4


@dataclass(frozen=True)
class FloorPlan:
    """The receptacles and the object classes of one room."""

    number: int
    # The location index of each instance, by receptacle class.
    locations: dict[str, list[int]]
    initial_receptacles: dict[str, list[str]]  # The possible initial receptacle classes, by object class.

    def list_tasks(self, task_type: str) -> list[Task]:
        """List the tasks of `task_type` that are solvable in this floor plan."""
        items = [item for item in self.initial_receptacles if item != LAMP]
        if task_type == "look":
            return [Task("look", item, LAMP) for item in items if LAMP in self.initial_receptacles]
        if treatment := TREATMENTS.get(task_type):
            treatable = load_domain_rules().classes_by_predicate[treatment.precondition]
            items = [item for item in items if item in treatable and treatment.appliance in self.locations]
        # An item with only one possible receptacle class would start in its target.
        items = [item for item in items if len(self.initial_receptacles[item]) > 1]
        return [Task(task_type, item, target) for item in items for target in self.initial_receptacles[item]]


@cache
def load_floor_plan(number: int) -> FloorPlan:
    """Load floor plan `number` from the package's layout files."""
    layout_directory = find_package_directory() / "gen" / "layouts"
    classes = sorted(
        name.lower()
        for name in json.loads((layout_directory / f"FloorPlan{number}-objects.json").read_text())
    )
    poses = json.loads((layout_directory / f"FloorPlan{number}-openable.json").read_text())
    can_contain = load_domain_rules().can_contain

    location_indices: dict[object, int] = {}
    locations: dict[str, list[int]] = {}
    for identifier, pose in sorted(poses.items()):
        name, _, _, _, *basin = identifier.lower().split("|")
        locations.setdefault(basin[0] if basin else name, []).append(
            location_indices.setdefault(tuple(pose), len(location_indices))
        )
    for name in classes:
        # The layouts have no pose for small receptacles.
        if name in can_contain and name not in locations:
            count = _STOVE_BURNER_COUNT if name == "stoveburner" else 1
            locations[name] = [
                location_indices.setdefault((name, index), len(location_indices)) for index in range(count)
            ]

    initial_receptacles = {
        item: [receptacle for receptacle in locations if item in can_contain[receptacle]] for item in classes
    }
    if LAMP in initial_receptacles:
        initial_receptacles[LAMP] = [receptacle for receptacle in locations if receptacle in LAMP_STANDS]
    return FloorPlan(
        number,
        locations,
        {item: receptacles for item, receptacles in initial_receptacles.items() if receptacles},
    )
