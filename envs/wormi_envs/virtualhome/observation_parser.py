"""The text format of an observation: formatting and parsing."""

import re
from collections.abc import Iterable, Sequence

CHARACTER = "character"
FAILURE_MESSAGE = "Nothing happens."


def format_triple(subject: str, relation: str, value: str) -> str:
    return f"({subject}, {relation}, {value})"


def format_observation(instruction: str, rooms: Sequence[str], triples: Iterable[str]) -> str:
    return f"Task: {instruction}\nRooms: {', '.join(rooms)}\n{', '.join(triples)}"


class Observation:
    """A parsed observation. Any `text` is accepted; missing parts are empty."""

    def __init__(self, text: str) -> None:
        self.rejected = text.startswith(FAILURE_MESSAGE)
        self.instruction = _parse_field("Task", text)
        self.rooms = _parse_field("Rooms", text).replace(",", " ").split()
        self.room = ""
        self.held: list[str] = []
        self.locations: dict[str, list[str]] = {}
        self._states: dict[str, list[str]] = {}
        for subject, relation, value in re.findall(r"\((\w+), (\w+), (\w+)\)", text):
            if relation == "is":
                self._states.setdefault(subject, []).append(value)
            elif subject != CHARACTER:
                self.locations.setdefault(subject, []).append(f"{relation} {value}")
            elif relation == "inside":
                self.room = value
            elif relation == "holds":
                self.held.append(value)

    def get_states(self, name: str) -> list[str]:
        """Return which of closed, open, off and on hold for any visible object of class `name`."""
        return [state for state in self._states.get(name, []) if state != "container"]

    def list_closed_containers(self) -> list[str]:
        """List the room's closed containers, except running appliances, which can't be opened."""
        return [
            name
            for name, states in self._states.items()
            if "container" in states and "closed" in states and "open" not in states and "on" not in states
        ]


def _parse_field(label: str, text: str) -> str:
    match = re.search(rf"^{label}: (.*)", text, re.MULTILINE)
    return match[1] if match else ""
