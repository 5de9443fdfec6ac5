"""Parsing of observations and commands. A name is a class and a number, such as `cabinet 3`."""

import re

FAILURE_MESSAGE = "Nothing happens."
TASK_PREFIX = "Your task is to: "
MAX_CLASS_LENGTH = 50

_NAME_PATTERN = re.compile(r"\b(?!loc )[a-z]+ \d{1,9}\b")
_LISTING_PATTERN = re.compile(r"(?:you see|You are carrying:) ([^.]*)")
_FACING_PATTERN = re.compile(r"(?:go to|open|close|examine) ([a-z]+ \d+)")


def get_class(name: str) -> str:
    return name.partition(" ")[0]


def get_number(name: str) -> int:
    return int(name.partition(" ")[2])


def find_names(text: str) -> list[str]:
    return _NAME_PATTERN.findall(text)


def parse_listing(observation: str) -> list[str]:
    """Return the names that `observation` lists as visible or carried, in order."""
    listing = _LISTING_PATTERN.search(observation)
    return find_names(listing[1]) if listing else []


def parse_instruction(observation: str) -> str:
    return observation.partition(TASK_PREFIX)[2].strip()


def reports_closed(observation: str) -> bool:
    return observation.endswith(" is closed.")


def parse_faced_name(command: str) -> str | None:
    """Return the name that `command` makes the player face, or None.

    Receptacles can share a location, so `open`, `close` and `examine` count as well as `go to`.
    """
    match = _FACING_PATTERN.fullmatch(command.strip())
    return match[1] if match else None
