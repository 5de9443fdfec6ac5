"""The parser of a PDDL problem: its initial facts, and the task that its goal encodes."""

import re
from collections import defaultdict
from itertools import filterfalse, repeat

from wormi_envs.alfworld.observation_parser import MAX_CLASS_LENGTH
from wormi_envs.alfworld.state import Fact
from wormi_envs.alfworld.tasks import TREATMENTS, Task

FactTables = dict[str, list[tuple[str, ...]]]  # By predicate, one column per argument.

# A step and the expert's prior take time proportional to receptacles times objects.
MAX_IDENTIFIERS = 2000

_OBJECT_PREDICATES = (
    "pickupable isreceptacleobject toggleable istoggled sliceable issliced "
    "cleanable isclean heatable ishot coolable iscool"
)
# The predicates that the fast engine reads, with their argument types.
_ARGUMENT_TYPES = dict.fromkeys(_OBJECT_PREDICATES.split(), ("object",)) | {
    "openable": ("receptacle",),
    "opened": ("receptacle",),
    "atlocation": ("agent", "location"),
    "holds": ("agent", "object"),
    "cancontain": ("rtype", "otype"),
    "objecttype": ("object", "otype"),
    "receptacletype": ("receptacle", "rtype"),
    "objectatlocation": ("object", "location"),
    "receptacleatlocation": ("receptacle", "location"),
    "inreceptacle": ("object", "receptacle"),
    "inreceptacleobject": ("object", "object"),
}
_ANY_TYPE = "name"  # The argument type of all other predicates of the domain.
_PLACEMENT_PREDICATES = {"objecttype", "receptacletype", "inreceptacle"}
_GOAL_PREDICATES = {
    name: _PLACEMENT_PREDICATES | {treatment.add_effect} for name, treatment in TREATMENTS.items()
} | {
    "pick": _PLACEMENT_PREDICATES,
    "pick_two": _PLACEMENT_PREDICATES | {"not", "="},
    "look": {"objecttype", "holds", "istoggled", "inreceptacle", "receptacleatlocation", "atlocation"},
}
_IGNORED_GOAL_TOKENS = {
    "and",
    "exists",
    "toggleable",
    *(treatment.precondition for treatment in TREATMENTS.values()),
}
_COST_PATTERN = re.compile(r"\(=\s*\((?:distance|total-cost)[^()]*\)[^()]*\)")
_ENTITY_PATTERN = re.compile(rf"(?!loc_)[a-z]{{1,{MAX_CLASS_LENGTH}}}_bar_")


def parse_problem(problem: str, domain: str) -> tuple[Task, list[Fact], dict[str, int]]:
    """Parse `problem` into its task, its initial facts with display names, and each name's listing index."""
    problem = re.sub(";.*", "", problem.lower())
    header, _, body = problem.partition("(:init")
    init_section, _, goal = body.partition("(:goal")
    if not goal or problem.count("(") != problem.count(")"):
        raise ValueError("its problem lacks :init or :goal, or its parentheses don't match")
    tables = _parse_fact_tables(init_section)
    identifiers = _validate_identifiers(tables, _parse_declarations(header), domain)
    task = _parse_goal(goal.partition("(:metric")[0])
    _check_required_facts(tables, task)

    names = _assign_display_names(identifiers)
    facts: list[Fact] = []
    for predicate, columns in tables.items():
        renamed = [map(names.get, column, column, strict=True) for column in columns]
        facts += zip(repeat(predicate), *renamed, strict=False) if renamed else [(predicate,)]
    return task, facts, {name: rank for rank, name in enumerate(names.values())}


def extract_group(pattern: str, text: str, description: str) -> str:
    """Return group 1 of the first match of `pattern` in `text`. An error names `description`."""
    if match := re.search(pattern, text):
        return match[1]
    raise ValueError(f"it lacks {description}")


def _parse_fact_tables(init_section: str) -> FactTables:
    """Group the facts into columns by predicate, which are much faster to validate than single facts."""
    atoms = _COST_PATTERN.sub("", init_section).replace("(", " ").split(")")
    rows: defaultdict[str, list[list[str]]] = defaultdict(list)
    for fact in filter(None, map(str.split, dict.fromkeys(map(str.strip, atoms)))):
        rows[fact[0]].append(fact)
    for predicate, facts in rows.items():
        length = 1 + len(_ARGUMENT_TYPES[predicate]) if predicate in _ARGUMENT_TYPES else len(facts[0])
        if set(map(len, facts)) != {length}:
            raise ValueError(
                f"a fact has the wrong number of arguments for {predicate!r}: expected {length - 1}"
            )
    return {predicate: list(zip(*facts, strict=True))[1:] for predicate, facts in rows.items()}


def _parse_declarations(header: str) -> dict[str, set[str]]:
    """Parse `(:objects a b - type ...)` into the identifiers of each type."""
    tokens = iter(header.partition("(:objects")[2].partition(")")[0].split())
    declared: defaultdict[str, set[str]] = defaultdict(set)
    untyped_names: list[str] = []
    for token in tokens:
        if token == "-":
            declared[next(tokens, "")].update(untyped_names)
            untyped_names.clear()
        else:
            untyped_names.append(token)
    declared["object"].update(untyped_names)
    declared[_ANY_TYPE] = set().union(*declared.values())
    if len(declared[_ANY_TYPE]) > MAX_IDENTIFIERS:
        raise ValueError(
            f"its problem declares {len(declared[_ANY_TYPE])} names, expected at most {MAX_IDENTIFIERS} names"
        )
    return declared


def _validate_identifiers(tables: FactTables, declared: dict[str, set[str]], domain: str) -> set[str]:
    """Validate the argument types of every fact, and return the identifiers that the facts use."""
    other_predicates = tables.keys() - _ARGUMENT_TYPES.keys()
    if other_predicates and (unknown := other_predicates - set(re.findall(r"\(([\w-]+)", domain.lower()))):
        raise ValueError(f"its domain has no predicate {min(unknown)!r}")
    identifiers: set[str] = set()
    for predicate, columns in tables.items():
        for argument_type, used in zip(
            _ARGUMENT_TYPES.get(predicate, repeat(_ANY_TYPE)), map(set, columns), strict=False
        ):
            if unknown := used - declared[argument_type]:
                raise ValueError(f"{predicate!r} takes a declared {argument_type}, not {min(unknown)!r}")
            identifiers |= used
    entities = identifiers & (declared["object"] | declared["receptacle"])
    if misnamed := min(filterfalse(_ENTITY_PATTERN.match, entities), default=None):
        raise ValueError(f"a name of the form <class>_bar_<position> is needed, not {misnamed!r}")
    return identifiers


def _check_required_facts(tables: FactTables, task: Task) -> None:
    def get_column(predicate: str, index: int) -> tuple[str, ...]:
        return tables[predicate][index] if predicate in tables else ()

    if len(get_column("atlocation", 0)) != 1 or len(get_column("holds", 0)) > 1:
        raise ValueError("its player must start at one location, with at most one object")
    for predicate in ("objecttype", "receptacletype", "receptacleatlocation"):
        if len(set(get_column(predicate, 0))) < len(get_column(predicate, 0)):
            raise ValueError(f"its problem has two facts {predicate!r} for one entity")
    if untyped := set(get_column("receptacleatlocation", 0)).difference(get_column("receptacletype", 0)):
        raise ValueError(f"its problem gives no type for {min(untyped)!r}")
    types = get_column("objecttype", 1) + get_column("receptacletype", 1)
    for name in (task.item, task.target):
        if f"{name}type" not in types:
            raise ValueError(f"its room lacks the goal's {name!r}")


def _assign_display_names(identifiers: set[str]) -> dict[str, str]:
    """Map `mug_bar_<position>` to `mug <number>`. In sorted order, each class's numbers descend to 1."""
    classes = {
        identifier: identifier.partition("_bar_")[0] + ("basin" if "basin" in identifier else "")
        for identifier in sorted(identifiers)
        if "_bar_" in identifier
    }
    counts: defaultdict[str, int] = defaultdict(int)
    names = {}
    for identifier, name in reversed(classes.items()):
        counts[name] += 1
        names[identifier] = f"{name} {counts[name]}"
    return dict(reversed(names.items()))


def _parse_goal(goal: str) -> Task:
    item = extract_group(r"\(objecttype \?o1? (\w+)type\)", goal, "the goal's object")
    tokens = set(re.findall(r"\(\s*([^\s()?]+)", goal)) - _IGNORED_GOAL_TOKENS
    task_type = next(
        (name for name, expected_tokens in _GOAL_PREDICATES.items() if tokens == expected_tokens), None
    )
    if task_type == "look":
        target = extract_group(r"\(objecttype \?ot (\w+)type\)", goal, "the goal's lamp")
    else:
        target = extract_group(r"\(receptacletype \?r (\w+)type\)", goal, "the goal's receptacle")
    classes = set(re.findall(r"\s(\w+)type\)", goal))
    if task_type is None or classes != {item, target} or "?o3" in goal:
        raise ValueError("its goal is none of the six task types")
    return Task(task_type, item, target)
