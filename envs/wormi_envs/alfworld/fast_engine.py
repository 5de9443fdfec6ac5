"""A direct implementation of ALFWorld's rules, whose output is identical to the reference engine's."""

from collections.abc import Iterable
from typing import Any

from wormi_envs.alfworld.game_file import GameFile
from wormi_envs.alfworld.observation_parser import FAILURE_MESSAGE
from wormi_envs.alfworld.state import State
from wormi_envs.alfworld.tasks import TREATMENTS

Action = tuple[Any, ...]  # A handler, followed by its arguments.

_VERB_BY_APPLIANCE = {treatment.appliance: verb for verb, treatment in TREATMENTS.items()}
_KNIVES = ("knife", "butterknife")
# An examined object is described by the first entry whose predicates all hold.
_DESCRIPTIONS = (
    (("isclean", "ishot", "issliced"), "This is a hot and clean sliced {}."),
    (("isclean", "iscool", "issliced"), "This is a cool and clean sliced {}."),
    (("isclean", "issliced"), "This is a clean sliced {}."),
    (("ishot", "issliced"), "This is a hot sliced {}."),
    (("iscool", "issliced"), "This is a cool sliced {}."),
    (("isclean", "ishot"), "This is a hot and clean {}."),
    (("isclean", "iscool"), "This is a cool and clean {}."),
    (("ishot",), "This is a hot {}."),
    (("isclean",), "This is a clean {}."),
    (("iscool",), "This is a cold {}."),
    (("issliced",), "This is a sliced {}."),
    ((), "There's nothing special about {}."),
)


class FastGame:
    """One game, which keeps a table from each admissible command to its handler."""

    def __init__(self, game_file: GameFile) -> None:
        self.task_id = game_file.task_id
        self.task_type = game_file.task.type
        self._task = game_file.task
        self._templates = game_file.templates
        self._get_rank = game_file.rank.__getitem__
        self._state = State(game_file.facts)
        self._taken_from: set[tuple[str, str]] = set()
        self._global_actions: dict[str, Action] = {
            f"go to {receptacle}": (self._go_to_receptacle, receptacle)
            for receptacle in sorted(self._state.receptacle_locations)
        }
        self._global_actions |= {"inventory": (self._describe_inventory,), "look": (self._describe_location,)}
        if self._templates.help is not None:
            self._global_actions["help"] = (str, self._templates.help)
        self.opening = "\n\n".join(
            [
                "-= Welcome to TextWorld, ALFRED! =-",
                self._describe_room(self._state.receptacle_locations),
                self._templates.task,
            ]
        )
        self._update_actions()

    def step(self, command: str) -> str:
        action = self._actions.get(command.strip())
        if action is None:
            return FAILURE_MESSAGE
        observation = action[0](*action[1:])
        self._update_actions()
        return observation

    def get_admissible_commands(self) -> list[str]:
        return sorted(self._actions)

    def check_subgoals(self) -> list[bool]:
        return self._subgoals

    def is_won(self) -> bool:
        return all(self._subgoals)

    def _update_actions(self) -> None:
        state = self._state
        held = self._state.held
        self._subgoals = state.check_subgoals(self._task)
        self._actions = self._global_actions.copy()
        for receptacle in state.receptacles_at[state.location]:
            del self._actions[f"go to {receptacle}"]
            self._add_receptacle_actions(receptacle)
        if held:
            self._actions[f"examine {held}"] = (self._describe_object, held)
            if state.type_by_name[held] in _KNIVES:
                for food in state.objects_at[state.location] & state.by_predicate["sliceable"]:
                    self._actions[f"slice {food} with {held}"] = (self._slice_food, food, held)

    def _add_receptacle_actions(self, receptacle: str) -> None:
        state = self._state
        held = self._state.held
        actions = self._actions
        actions[f"examine {receptacle}"] = (self._describe_receptacle, receptacle)
        for lamp in state.contents[receptacle] & state.by_predicate["toggleable"]:
            actions[f"use {lamp}"] = (self._use_lamp, lamp)
        verb = _VERB_BY_APPLIANCE.get(state.type_by_name[receptacle])
        if verb and held and held in state.by_predicate[TREATMENTS[verb].precondition]:
            actions[f"{verb} {held} with {receptacle}"] = (self._treat_item, verb, held, receptacle)
        if state.is_closed(receptacle):
            actions[f"open {receptacle}"] = (self._open_receptacle, receptacle)
            return
        if receptacle in state.by_predicate["openable"]:
            actions[f"close {receptacle}"] = (self._close_receptacle, receptacle)
        if held is None:
            for item in state.contents[receptacle] & state.by_predicate["pickupable"]:
                actions[f"take {item} from {receptacle}"] = (self._take_item, item, receptacle)
        elif (state.type_by_name[receptacle], state.type_by_name[held]) in state.can_contain:
            command = self._templates.put_command.format(o=held, r=receptacle)
            actions[command] = (self._put_item, held, receptacle)

    def _go_to_receptacle(self, receptacle: str) -> str:
        self._state.location = self._state.receptacle_locations[receptacle]
        arrival = self._templates.arrival.format(r=receptacle, lend=self._state.location)
        return arrival + self._describe_receptacle(receptacle)

    def _open_receptacle(self, receptacle: str) -> str:
        self._state.by_predicate["opened"].add(receptacle)
        return f"You open the {receptacle}. {self._describe_receptacle(receptacle)}"

    def _close_receptacle(self, receptacle: str) -> str:
        self._state.by_predicate["opened"].remove(receptacle)
        return f"You close the {receptacle}."

    def _take_item(self, item: str, receptacle: str) -> str:
        self._state.held = item
        self._state.contents[receptacle].remove(item)
        self._state.objects_at[self._state.location].discard(item)
        self._taken_from.add((item, receptacle))
        return f"You pick up the {item} from the {receptacle}."

    def _put_item(self, item: str, receptacle: str) -> str:
        self._state.held = None
        self._state.contents[receptacle].add(item)
        self._state.objects_at[self._state.location].add(item)
        self._taken_from.discard((item, receptacle))
        return self._templates.put_feedback.format(o=item, r=receptacle)

    def _treat_item(self, verb: str, item: str, appliance: str) -> str:
        treatment = TREATMENTS[verb]
        self._state.by_predicate[treatment.add_effect].add(item)
        if treatment.delete_effect:
            self._state.by_predicate[treatment.delete_effect].discard(item)
        return f"You {verb} the {item} using the {appliance}."

    def _use_lamp(self, lamp: str) -> str:
        # No action of the domain deletes this fact.
        self._state.by_predicate["istoggled"].add(lamp)
        return f"You turn on the {lamp}."

    def _slice_food(self, food: str, knife: str) -> str:
        self._state.by_predicate["issliced"].add(food)
        return f"You sliced the {food} with the {knife}."

    def _describe_inventory(self) -> str:
        held = self._state.held
        return f"You are carrying: a {held}." if held else "You are not carrying anything."

    def _describe_location(self) -> str:
        receptacles = sorted(self._state.receptacles_at[self._state.location], key=self._get_rank)
        if not receptacles:
            return self._describe_room([])
        # The reference grammar lists an object as "next to" a receptacle only after it was taken from it.
        objects = self._state.objects_at[self._state.location]
        adjacent_items = [
            item for item, receptacle in self._taken_from if item in objects and receptacle in receptacles
        ]
        listing = self._format_names(adjacent_items)
        return f"You are facing the {_join_phrases(receptacles)}. Next to it, you see {listing}."

    def _describe_room(self, receptacles: Iterable[str]) -> str:
        listing = self._format_names(receptacles)
        return f"You are in the middle of a room. Looking quickly around you, you see {listing}."

    def _describe_receptacle(self, receptacle: str) -> str:
        if self._state.is_closed(receptacle):
            return f"The {receptacle} is closed."
        contents = self._format_names(self._state.contents[receptacle])
        if receptacle in self._state.by_predicate["openable"]:
            return f"The {receptacle} is open. In it, you see {contents}."
        return f"On the {receptacle}, you see {contents}."

    def _describe_object(self, item: str) -> str:
        by_predicate = self._state.by_predicate
        if item in by_predicate["isreceptacleobject"]:
            return (
                f"This is a normal {item}. In it, you see {self._format_names(self._state.contents[item])}."
            )
        template = next(
            template
            for predicates, template in _DESCRIPTIONS
            if all(item in by_predicate[predicate] for predicate in predicates)
        )
        return template.format(item)

    def _format_names(self, names: Iterable[str]) -> str:
        return _join_phrases([f"a {name}" for name in sorted(names, key=self._get_rank)])


def _join_phrases(phrases: list[str]) -> str:
    if len(phrases) < 2:
        return phrases[0] if phrases else "nothing"
    return f"{', '.join(phrases[:-1])}, and {phrases[-1]}"
