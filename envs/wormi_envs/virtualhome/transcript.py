"""The compact transcript of VirtualHome."""

import re

from wormi_envs.transcript import Transcript
from wormi_envs.virtualhome.observation_parser import Observation
from wormi_envs.virtualhome.renderer import render_observation

DEFAULT_ROOMS = ["bathroom", "bedroom", "kitchen", "livingroom"]


class VirtualHomeTranscript(Transcript):
    """Retains only the objects that the instruction names: their room, and their state when approached.

    Commands are already short, and are written unchanged.
    """

    picture = staticmethod(render_observation)

    def __init__(self, first_observation: str) -> None:
        initial = Observation(first_observation)
        self._instruction_words = list(dict.fromkeys(re.findall(r"\w+", initial.instruction.lower())))
        self._rooms = initial.rooms
        self._unvisited = set(initial.rooms) - {initial.room}
        self._retained_names = {*self._instruction_words, *initial.rooms}
        self._visible_names = self._list_mentioned_objects(initial)
        rooms = [] if initial.rooms == DEFAULT_ROOMS else [f"Rooms: {' '.join(initial.rooms)}."]
        self.opening = " ".join(
            [f"{initial.instruction.rstrip('.')}.", *rooms, f"{initial.room}:", *self._visible_names]
        )

    def record(self, command: str, observation: str) -> str:
        parsed = Observation(observation)
        if parsed.rejected:
            return "fail"
        previously_visible = set(self._visible_names)
        self._visible_names = self._list_mentioned_objects(parsed)
        match command.lower().split():
            case ["walk", room] if room in self._rooms:
                return " ".join(self._visible_names + self._visit_room(room, parsed))
            case ["walk", name]:
                states = [state for state in parsed.get_states(name) if state != "off"]
                return " ".join([name, *states]) if states and name in self._instruction_words else ""
            case ["open" | "grab", _]:
                return " ".join(name for name in self._visible_names if name not in previously_visible)
        return ""

    def shows(self, command: str) -> bool:
        return self._retained_names.issuperset(command.lower().split()[1:])

    @staticmethod
    def things(observation: str) -> dict[str, str]:
        return dict.fromkeys(Observation(observation).locations, "thing")

    @staticmethod
    def instruction(observation: str) -> str:
        return Observation(observation).instruction

    @staticmethod
    def objects(observation: str) -> list[str]:
        parsed = Observation(observation)
        # Of several locations, prefer the specific ("on desk") to the room ("inside bedroom").
        room_location = f"inside {parsed.room}"
        locations = {
            name: min(candidates, key=room_location.__eq__) for name, candidates in parsed.locations.items()
        }
        locations |= dict.fromkeys(parsed.held, "held")
        states = [
            " ".join([name, location, *parsed.get_states(name)]) for name, location in locations.items()
        ]
        return states or Transcript.objects(observation)

    def _list_mentioned_objects(self, parsed: Observation) -> list[str]:
        return [name for name in self._instruction_words if name in parsed.locations]

    def _visit_room(self, room: str, parsed: Observation) -> list[str]:
        """List closed containers only after every room was visited, when the search starts to need them."""
        containers = [] if self._unvisited else parsed.list_closed_containers()
        self._unvisited.discard(room)
        self._retained_names.update(containers)
        return ["closed:", *containers] if containers else []
