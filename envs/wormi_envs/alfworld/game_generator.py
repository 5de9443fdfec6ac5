"""Seeded generation of games on the real floor plans, as PDDL problems in the official format."""

from dataclasses import replace

import numpy as np

from wormi_envs.alfworld.floor_plan import LAMP, FloorPlan, load_floor_plan
from wormi_envs.alfworld.game_file import GameFile
from wormi_envs.alfworld.location_prior import LocationPrior, get_base_probability
from wormi_envs.alfworld.package_data import find_package_directory, load_domain_rules
from wormi_envs.alfworld.splits import PLANS_BY_SPLIT, SPLITS, GameFilter
from wormi_envs.alfworld.tasks import INSTRUCTIONS, TREATMENTS, Task

# Probabilities of 1, 2 and 3 instances of an object class, close to those of the official games.
_INSTANCE_COUNT_PROBABILITIES = (0.42, 0.32, 0.26)
_PDDL_TYPE_BY_KIND = {"object": "otype", "receptacle": "rtype"}


class GameGenerator:
    """An unbounded sequence of games that cycles through the task types of `game_filter`."""

    task_ids: list[str] | None = None

    def __init__(self, game_filter: GameFilter) -> None:
        find_package_directory()  # Fail at construction if the package is missing.
        self._split = game_filter.split or "train"
        plans = [
            load_floor_plan(number)
            for number in sorted(PLANS_BY_SPLIT[self._split])
            if game_filter.matches_plan(number)
        ]
        plans_by_type = {
            task_type: [plan for plan in plans if plan.list_tasks(task_type)]
            for task_type in game_filter.tasks
        }
        self._plans_by_type = [(task_type, plans) for task_type, plans in plans_by_type.items() if plans]
        if not self._plans_by_type:
            raise replace(game_filter, split=self._split).create_no_match_error("the generated games")

    def load_game(self, episode_index: int) -> GameFile:
        """Generate the game of `episode_index`, deterministically."""
        rng = np.random.default_rng([episode_index, SPLITS.index(self._split), 2])
        task_type, plans = self._plans_by_type[episode_index % len(self._plans_by_type)]
        plan = plans[rng.integers(len(plans))]
        tasks = plan.list_tasks(task_type)
        task = tasks[rng.integers(len(tasks))]
        instruction = INSTRUCTIONS[task_type][rng.integers(2)].format(item=task.item, target=task.target)
        source = {
            "pddl_domain": load_domain_rules().domain,
            "grammar": load_domain_rules().grammar.replace("UNKNOWN GOAL", instruction),
            "pddl_problem": _format_problem(plan, task, _sample_placements(plan, task, rng)),
        }
        return GameFile.parse(
            source, f"{task_type}-{task.item}-{task.target}-{plan.number}/{self._split}_{episode_index}"
        )

    def get_location_prior(self) -> LocationPrior:
        """Return the default prior, which is not fitted to any games."""
        return LocationPrior()


def _sample_placements(plan: FloorPlan, task: Task, rng: np.random.Generator) -> list[tuple[str, str, int]]:
    """Sample an (object class, receptacle class, receptacle index) triple for each object."""
    placements = []
    for item, receptacles in plan.initial_receptacles.items():
        instance_count = 1
        if item != LAMP:
            instance_count += rng.choice(len(_INSTANCE_COUNT_PROBABILITIES), p=_INSTANCE_COUNT_PROBABILITIES)
        if item == task.item:
            instance_count = max(instance_count, task.required_item_count)
            receptacles = [receptacle for receptacle in receptacles if receptacle != task.target]
        weights = np.array([get_base_probability(receptacle) for receptacle in receptacles])
        for choice in rng.choice(len(receptacles), size=instance_count, p=weights / weights.sum()):
            placements.append(
                (item, receptacles[choice], int(rng.integers(len(plan.locations[receptacles[choice]]))))
            )
    return placements


def _format_problem(plan: FloorPlan, task: Task, placements: list[tuple[str, str, int]]) -> str:
    types = {"agent1": "agent", "loc_bar_start": "location"}
    facts = ["atLocation agent1 loc_bar_start"]

    def add_entity(name: str, class_name: str, kind: str, location: int) -> None:
        location_name = f"loc_bar_{location}"
        types.update({name: kind, f"{class_name}Type": _PDDL_TYPE_BY_KIND[kind], location_name: "location"})
        facts.extend([f"{kind}Type {name} {class_name}Type", f"{kind}AtLocation {name} {location_name}"])
        classes_by_predicate = load_domain_rules().classes_by_predicate
        facts.extend(
            f"{predicate} {name}"
            for predicate in classes_by_predicate
            if class_name in classes_by_predicate[predicate]
        )

    for receptacle, locations in plan.locations.items():
        for index, location in enumerate(locations):
            add_entity(_format_identifier(receptacle, index), receptacle, "receptacle", location)
        compatible_items = [
            item for item in plan.initial_receptacles if item in load_domain_rules().can_contain[receptacle]
        ]
        facts.extend(f"canContain {receptacle}Type {item}Type" for item in compatible_items)
    for item_index, (item, receptacle, index) in enumerate(placements):
        add_entity(_format_identifier(item, item_index), item, "object", plan.locations[receptacle][index])
        facts.append(
            f"inReceptacle {_format_identifier(item, item_index)} {_format_identifier(receptacle, index)}"
        )

    objects = "\n".join(f"{name} - {kind}" for name, kind in types.items())
    initial_facts = "\n".join(f"({fact})" for fact in facts)
    sections = [
        "(problem generated)",
        "(:domain alfred)",
        f"(:objects {objects})",
        f"(:init {initial_facts})",
    ]
    return "\n".join(["(define", *sections, f"(:goal {_format_goal(task)}))"])


def _format_identifier(class_name: str, index: int) -> str:
    """Format a PDDL identifier. The engine appends `basin` to the name if the identifier contains it."""
    stem, basin, _ = class_name.partition("basin")
    return f"{stem}_bar_{index:03}{basin}"


def _format_goal(task: Task) -> str:
    if task.type == "look":
        return (
            "(exists (?o ?ot - object ?r - receptacle ?a - agent ?l - location) (and "
            f"(objectType ?o {task.item}Type) (holds ?a ?o) (objectType ?ot {task.target}Type) "
            "(isToggled ?ot) (inReceptacle ?ot ?r) (receptacleAtLocation ?r ?l) (atLocation ?a ?l)))"
        )
    items = ["?o1", "?o2"][: task.required_item_count]
    conditions = [f"(receptacleType ?r {task.target}Type)"]
    conditions += [f"(objectType {item} {task.item}Type) (inReceptacle {item} ?r)" for item in items]
    if task.type == "pick_two":
        conditions.append("(not (= ?o1 ?o2))")
    if task.type in TREATMENTS:
        conditions.append(f"({TREATMENTS[task.type].add_effect} ?o1)")
    return f"(exists ({' '.join(items)} - object ?r - receptacle) (and {' '.join(conditions)}))"
