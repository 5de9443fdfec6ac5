"""A scripted expert without privileged state, whose search is simple enough for a small model to clone."""

from collections.abc import Set

import numpy as np

from wormi_envs.alfworld.location_prior import LAMP_STANDS, LocationPrior
from wormi_envs.alfworld.observation_parser import (
    FAILURE_MESSAGE,
    find_names,
    get_class,
    get_number,
    parse_faced_name,
    parse_instruction,
    parse_listing,
    reports_closed,
)
from wormi_envs.alfworld.tasks import TREATMENTS, Task

# A receptacle class is sampled with weight (probability / cost) ** SEARCH_EXPONENT.
SEARCH_EXPONENT = 2.0
_OPENABLE_CLASSES = frozenset({"cabinet", "drawer", "fridge", "microwave", "safe"})
_MIN_PROBABILITY = 1e-6


class BeliefState:
    """The state of the room as inferred from the observations so far."""

    def __init__(self, opening: str) -> None:
        self.receptacles: dict[str, list[str]] = {}  # By class, in descending number.
        for name in sorted(parse_listing(opening), key=get_number, reverse=True):
            self.receptacles.setdefault(get_class(name), []).append(name)
        self.contents: dict[str, list[str]] = {}
        self.searched: set[str] = set()
        self.facing: str | None = None
        self.held: str | None = None
        self.treated: dict[str, set[str]] = {treatment.add_effect: set() for treatment in TREATMENTS.values()}

    def observe(self, command: str, observation: str) -> None:
        """Update the state with a successful `command` and its `observation`."""
        verb = get_class(command.strip())
        names = find_names(command)
        faced_receptacle = parse_faced_name(command)
        if faced_receptacle and faced_receptacle != self.held:
            self.facing = faced_receptacle
            if verb != "close" and not reports_closed(observation):
                self.contents[faced_receptacle] = parse_listing(observation)
                self.searched.add(faced_receptacle)
        elif verb == "take":
            self.held = names[0]
            if self.held in self.contents.get(names[1], ()):
                self.contents[names[1]].remove(self.held)
        elif verb in ("put", "move"):
            self.held = None
            if names[0] not in self.contents.setdefault(names[1], []):
                self.contents[names[1]].append(names[0])
        elif treatment := TREATMENTS.get(verb):
            self.treated[treatment.add_effect].add(names[0])
            if treatment.delete_effect:
                self.treated[treatment.delete_effect].discard(names[0])

    def list_observed(self, receptacle: str | None, item_class: str) -> list[str]:
        """List the observed instances of `item_class` in `receptacle`."""
        return [name for name in self.contents.get(receptacle or "", ()) if get_class(name) == item_class]


class ALFWorldExpert:
    """Searches receptacle classes in an order sampled from `prior`, then completes the task.

    If `refusals` is true, in half of the episodes it tries an inadmissible `go to` before `examine`.
    """

    def __init__(
        self,
        opening: str,
        prior: LocationPrior,
        can_contain: Set[tuple[str, str]],
        rng: np.random.Generator,
        refusals: bool,
    ) -> None:
        instruction = parse_instruction(opening)
        if (task := Task.from_instruction(instruction)) is None:
            raise ValueError(f"{instruction!r} follows none of ALFWorld's instruction templates")
        self._task = task
        self._belief = BeliefState(opening)
        self._can_contain = can_contain
        self._unusable: set[str] = set()
        search_classes = (
            [self._task.item, self._task.target] if self._task.type == "look" else [self._task.item]
        )
        self._search_order = {
            item_class: self._sample_search_order(item_class, prior, rng) for item_class in search_classes
        }
        self._admissible: list[str] = []
        self._tries_inadmissible = refusals and rng.random() < 0.5
        self._rejected_command: str | None = None

    def observe(self, command: str, observation: str) -> None:
        self._rejected_command = command if observation == FAILURE_MESSAGE else None
        if observation == FAILURE_MESSAGE:
            return
        # A visit to the highest-numbered instance of a class moves that class to the front of the order.
        faced_receptacle = parse_faced_name(command)
        order = self._search_order.get(self._get_search_class(), [])
        if (
            faced_receptacle
            and get_class(faced_receptacle) in order
            and faced_receptacle == self._belief.receptacles[get_class(faced_receptacle)][0]
        ):
            order.sort(key=lambda receptacle_class: receptacle_class != get_class(faced_receptacle))
        self._belief.observe(command, observation)

    def select_action(self, admissible_commands: list[str]) -> str:
        self._admissible = admissible_commands
        return self._plan_next_command() or "look"

    def _plan_next_command(self) -> str | None:
        task = self._task
        held = self._belief.held
        if held is None:
            return self._search_for_item(task.item, "take", excluded_items=self._list_delivered_items())
        if get_class(held) != task.item:
            return self._drop_item(held)
        if task.type == "look":
            return self._search_for_item(task.target, "use", excluded_items=[])
        if not self._is_treated(held):
            return self._deliver_to(TREATMENTS[task.type].appliance, task.type)
        return self._deliver_to(task.target, "put", "move")

    def _search_for_item(self, item_class: str, verb: str, excluded_items: list[str]) -> str | None:
        belief = self._belief
        for receptacle in [belief.facing, *reversed(belief.contents)]:
            for item in belief.list_observed(receptacle, item_class):
                if receptacle and item not in excluded_items:
                    command = f"take {item} from {receptacle}" if verb == "take" else f"use {item}"
                    return self._act_at_receptacle(
                        receptacle, command if command in self._admissible else None
                    )
        if belief.facing not in belief.searched and f"open {belief.facing}" in self._admissible:
            return f"open {belief.facing}"
        for receptacle_class in self._search_order[item_class]:
            for receptacle in belief.receptacles[receptacle_class]:
                if receptacle not in belief.searched:
                    return self._approach_receptacle(receptacle)
        return None

    def _deliver_to(self, receptacle_class: str, *verbs: str) -> str | None:
        while receptacle := self._find_usable_receptacle(receptacle_class):
            if command := self._act_at_receptacle(
                receptacle, self._find_admissible_command(verbs, receptacle)
            ):
                return command
            self._unusable.add(receptacle)
        return None

    def _drop_item(self, item: str) -> str | None:
        belief = self._belief
        compatible_classes = [
            name for name in belief.receptacles if (name, get_class(item)) in self._can_contain
        ]
        if belief.facing and get_class(belief.facing) in compatible_classes:
            return self._act_at_receptacle(
                belief.facing, self._find_admissible_command(("put", "move"), belief.facing)
            )
        compatible_classes.sort(key=lambda name: name in _OPENABLE_CLASSES)
        return self._deliver_to(compatible_classes[0], "put", "move") if compatible_classes else None

    def _act_at_receptacle(self, receptacle: str, command: str | None) -> str | None:
        """Return the next step: face `receptacle`, then issue `command`, or `open` if `command` is None."""
        if receptacle != self._belief.facing:
            return self._approach_receptacle(receptacle)
        return command or (f"open {receptacle}" if f"open {receptacle}" in self._admissible else None)

    def _approach_receptacle(self, receptacle: str) -> str:
        """Return `go to`, or the equivalent `examine` if `receptacle` shares the player's location.

        The game rejects `go to` there. A player without the admissible commands learns that only from the
        rejection.
        """
        go_command = f"go to {receptacle}"
        should_try = go_command in self._admissible or (
            self._tries_inadmissible and go_command != self._rejected_command
        )
        return go_command if should_try else f"examine {receptacle}"

    def _find_admissible_command(self, verbs: tuple[str, ...], receptacle: str) -> str | None:
        for command in self._admissible:
            if command.startswith(verbs) and command.endswith(f" {receptacle}"):
                return command
        return None

    def _find_usable_receptacle(self, receptacle_class: str) -> str | None:
        instances = reversed(self._belief.receptacles.get(receptacle_class, []))
        return next((name for name in instances if name not in self._unusable), None)

    def _list_delivered_items(self) -> list[str]:
        target = self._find_usable_receptacle(self._task.target)
        delivered = [
            item for item in self._belief.list_observed(target, self._task.item) if self._is_treated(item)
        ]
        if target and len(delivered) >= self._task.required_item_count:
            # The goal is still unmet, so this receptacle's type differs from its name.
            self._unusable.add(target)
            return self._list_delivered_items()
        return delivered

    def _is_treated(self, item: str) -> bool:
        treatment = TREATMENTS.get(self._task.type)
        return treatment is None or item in self._belief.treated[treatment.add_effect]

    def _get_search_class(self) -> str:
        """Return the object class being searched for, or "" while delivering an object."""
        held = self._belief.held
        if held is None:
            return self._task.item
        return self._task.target if self._task.type == "look" and get_class(held) == self._task.item else ""

    def _sample_search_order(
        self, item_class: str, prior: LocationPrior, rng: np.random.Generator
    ) -> list[str]:
        """Sample the receptacle classes without replacement, by sorting on log weight plus Gumbel noise."""
        scores = {}
        for name, instances in self._belief.receptacles.items():
            if item_class == self._task.item:
                probability = prior.estimate_probability(
                    name, item_class, (name, item_class) in self._can_contain
                )
            else:
                probability = prior.estimate_probability(name, item_class, name in LAMP_STANDS)
            if name == self._task.target and self._task.type in ("pick", "pick_two"):
                probability = 0.0  # The goal never holds in the initial state.
            cost = len(instances) * (2 if name in _OPENABLE_CLASSES else 1)
            scores[name] = SEARCH_EXPONENT * np.log(max(probability, _MIN_PROBABILITY) / cost) + rng.gumbel()
        return sorted(scores, key=scores.__getitem__, reverse=True)
