"""The compact transcript of ALFWorld, such as `go cabinet3`, `closed`, `open cabinet3`, `take apple2`."""

import re

from wormi_envs.alfworld import augmentation
from wormi_envs.alfworld.observation_parser import (
    FAILURE_MESSAGE,
    MAX_CLASS_LENGTH,
    TASK_PREFIX,
    find_names,
    get_class,
    get_number,
    parse_faced_name,
    parse_instruction,
    parse_listing,
    reports_closed,
)
from wormi_envs.alfworld.tasks import TREATMENTS, Task
from wormi_envs.transcript import Transcript

_NAME = r"([a-z]+ \d+)"
_UNARY_COMMAND = re.compile(rf"(go to|open|close|examine|use) {_NAME}")
_BINARY_COMMAND = re.compile(rf"(take|put|move|clean|heat|cool|slice) {_NAME} (?:from|in/on|to|with) {_NAME}")
_SHORT_COMMAND = re.compile(r"([a-z]+) ([a-z]+)(\d+)(?: ([a-z]+)(\d+)|( here))?")
_ARRIVAL_PREFIX = "You arrive at "
_APPLIANCES = {treatment.appliance for treatment in TREATMENTS.values()}


class ALFWorldTranscript(Transcript):
    """Omits the receptacle of a command when the player faces it.

    Examining another receptacle at the same location replaces `go to`, which the game rejects there. No
    observation reveals which receptacles share a location, so it is written `go shelf2 here`: a search then
    has the same prefix in both cases, and the admissible commands determine the last word.
    """

    instruction = staticmethod(parse_instruction)
    analogy = staticmethod(augmentation.sample_substitutions)

    def __init__(self, first_observation: str) -> None:
        instruction = parse_instruction(first_observation).lower()
        self._instruction_words = set(re.findall(r"[a-z]+", instruction))
        self._affixes = (
            set() if Task.from_instruction(instruction) else _extract_affixes(self._instruction_words)
        )
        self._affix_lengths = set(map(len, self._affixes))
        self._max_number_by_class: dict[str, int] = {}
        for name in parse_listing(first_observation):
            self._max_number_by_class[get_class(name)] = max(
                get_number(name), self._max_number_by_class.get(get_class(name), 0)
            )
        self._facing: str | None = None
        self._uses_legacy_templates = False
        self.opening = " ".join(
            [*instruction.split(), *(f"{name}{number}" for name, number in self._max_number_by_class.items())]
        )

    def record(self, command: str, observation: str) -> str:
        if observation == FAILURE_MESSAGE:
            return "fail"
        faced_name = parse_faced_name(command)
        if faced_name and get_class(faced_name) in self._max_number_by_class:
            self._facing = faced_name
        if observation.startswith(_ARRIVAL_PREFIX):
            self._uses_legacy_templates = observation.startswith(f"{_ARRIVAL_PREFIX}loc ")
        if reports_closed(observation):
            return "closed"
        return " ".join(
            _remove_spaces(name) for name in parse_listing(observation) if self._is_mentioned(get_class(name))
        )

    def shorten(self, command: str) -> str:
        command = " ".join(command.split())
        if match := _UNARY_COMMAND.fullmatch(command):
            verb, name = match.groups()
            if verb == "examine" and get_class(name) in self._max_number_by_class and name != self._facing:
                return f"go {_remove_spaces(name)} here"
            return f"{verb.removesuffix(' to')} {_remove_spaces(name)}"
        if match := _BINARY_COMMAND.fullmatch(command):
            verb, item, second_name = match.groups()
            written = f"{'put' if verb == 'move' else verb} {_remove_spaces(item)}"
            return written if second_name == self._facing else f"{written} {_remove_spaces(second_name)}"
        return command

    def expand(self, written: str) -> str:
        match = _SHORT_COMMAND.fullmatch(written.strip())
        if match is None:
            return written.strip()
        verb = match[1]
        name = f"{match[2]} {match[3]}"
        second_name = f"{match[4]} {match[5]}" if match[4] else self._facing
        match verb:
            case "go":
                return f"examine {name}" if match[6] else f"go to {name}"
            case "take" if second_name:
                return f"take {name} from {second_name}"
            case "put" if second_name:
                return (
                    f"put {name} in/on {second_name}"
                    if self._uses_legacy_templates
                    else f"move {name} to {second_name}"
                )
            case "clean" | "heat" | "cool" | "slice" if second_name:
                return f"{verb} {name} with {second_name}"
        return f"{verb} {name}"

    def shows(self, command: str) -> bool:
        return all(
            name in self._max_number_by_class or self._is_mentioned(name)
            for name in map(get_class, find_names(command))
        )

    @staticmethod
    def things(observation: str) -> dict[str, str]:
        category = "receptacle" if TASK_PREFIX in observation else "object"
        return {
            name: category for name in map(get_class, parse_listing(observation)) if name not in _APPLIANCES
        }

    @staticmethod
    def objects(observation: str) -> list[str]:
        description = observation.partition(TASK_PREFIX)[0]
        return list(dict.fromkeys(map(get_class, find_names(description))))

    def _is_mentioned(self, name: str) -> bool:
        if name in self._instruction_words or f"{name}s" in self._instruction_words:
            return True
        # Look up by length: testing every affix would be quadratic in the length of the instruction.
        return any(
            name[:length] in self._affixes or name[-length:] in self._affixes
            for length in self._affix_lengths
        )


def _extract_affixes(words: set[str]) -> set[str]:
    """Return candidate affixes of class names: humans write `soap` for soapbar, `tissues` for tissuebox."""
    forms = {word.removesuffix(suffix) for word in words for suffix in ("", "s", "es")}
    return {form for form in forms if 2 < len(form) <= MAX_CLASS_LENGTH}


def _remove_spaces(name: str) -> str:
    return name.replace(" ", "")
