"""The PDDL facts of a room, indexed for lookup, and ALFRED's goal conditions on them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from wormi_envs.alfworld.tasks import TREATMENTS, Task

Fact = Sequence[str]  # A predicate, followed by its arguments.


class State:
    """The mutable state of a game."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self.location = ""
        self.held: str | None = None
        self.type_by_name: defaultdict[str, str] = defaultdict(str)  # A cracked egg has no type.
        self.instances: defaultdict[str, list[str]] = defaultdict(list)
        self.receptacle_locations: dict[str, str] = {}
        self.receptacles_at: defaultdict[str, list[str]] = defaultdict(list)
        self.objects_at: defaultdict[str, set[str]] = defaultdict(set)
        # An object can be in several receptacles, because the official games derive containment from bounding
        # boxes.
        self.contents: defaultdict[str, set[str]] = defaultdict(set)
        self.can_contain: set[tuple[str, str]] = set()
        # The names that satisfy each unary predicate.
        self.by_predicate: defaultdict[str, set[str]] = defaultdict(set)
        for fact in facts:
            self._add_fact(fact)

    def _add_fact(self, fact: Fact) -> None:
        match fact:
            case "cancontain", receptacle_type, object_type:
                self.can_contain.add((_parse_class_name(receptacle_type), _parse_class_name(object_type)))
            case "objecttype" | "receptacletype", name, type_name:
                self.type_by_name[name] = _parse_class_name(type_name)
                self.instances[_parse_class_name(type_name)].append(name)
            case "inreceptacle" | "inreceptacleobject", name, container:
                self.contents[container].add(name)
            case "objectatlocation", name, location:
                self.objects_at[location].add(name)
            case "receptacleatlocation", name, location:
                self.receptacle_locations[name] = location
                self.receptacles_at[location].append(name)
            case "atlocation", _, location:
                self.location = location
            case "holds", _, name:
                self.held = name
            case predicate, name:
                self.by_predicate[predicate].add(name)

    def is_closed(self, receptacle: str) -> bool:
        return receptacle in self.by_predicate["openable"] and receptacle not in self.by_predicate["opened"]

    def check_subgoals(self, task: Task) -> list[bool]:
        """Return whether each subgoal of `task` holds. The task is complete when all do."""
        items = self.instances[task.item]
        if task.type == "look":
            lit_lamps = self.by_predicate["istoggled"].intersection(self.instances[task.target])
            return [
                self.held in items,
                any(
                    lit_lamps & self.contents[receptacle] for receptacle in self.receptacles_at[self.location]
                ),
            ]
        placed = [self.contents[receptacle].intersection(items) for receptacle in self.instances[task.target]]
        if task.type in TREATMENTS:
            treated = self.by_predicate[TREATMENTS[task.type].add_effect].intersection(items)
            return [bool(treated), any(placed), any(treated & group for group in placed)]
        max_count = max(map(len, placed), default=0)
        return [max_count > count for count in range(task.required_item_count)]


def _parse_class_name(type_name: str) -> str:
    return type_name.strip().removesuffix("type")
