"""A scripted expert whose actions are determined by the transcript, so that a small model can clone it."""

from wormi_envs.virtualhome.composite_task import CompositeTask
from wormi_envs.virtualhome.engine import HAND_COUNT
from wormi_envs.virtualhome.observation_parser import Observation
from wormi_envs.virtualhome.tasks import Task


class VirtualHomeExpert:
    """Visits the rooms in turn until the target is visible, walks to it, and acts.

    If the first pass finds nothing, a second pass opens each room's containers in the listed order. Multiple
    tasks are completed in the order of the instruction.
    """

    def __init__(self, opening: str) -> None:
        initial = Observation(opening)
        self._tasks = list(CompositeTask.parse(initial.instruction).tasks)
        self._rooms = initial.rooms
        self._visited = {initial.room}
        self._last_room = initial.room
        self._last_walk_target = initial.room
        self._held = initial.held
        self._containers_to_search: list[str] = []

    @property
    def _task(self) -> Task:
        return self._tasks[0]

    def observe(self, command: str, observation: str) -> None:
        parsed = Observation(observation)
        self._held = parsed.held
        words = command.lower().split()
        if not parsed.rejected:
            self._tasks = [
                task for task in self._tasks if task.final_command != " ".join(words)
            ] or self._tasks
        if parsed.rejected or words[0] != "walk":
            return
        name = words[1]
        self._last_walk_target = name
        if name in self._rooms:
            is_second_pass = self._visited.issuperset(self._rooms)
            self._containers_to_search = parsed.list_closed_containers() if is_second_pass else []
            self._visited.add(name)
            self._last_room = name
        elif name in self._containers_to_search:
            del self._containers_to_search[: self._containers_to_search.index(name)]

    def select_action(self, admissible_commands: list[str]) -> str:
        name, commands = self._get_next_target()
        return self._select_target_command(name, commands, admissible_commands) or (
            f"walk {name}"
            if f"walk {name}" in admissible_commands
            else self._select_search_command(admissible_commands)
        )

    def _get_next_target(self) -> tuple[str, list[str]]:
        """Return the name to walk to, and the commands to issue there in order of preference."""
        task = self._task
        if not task.target:
            return task.item, [task.final_command]
        if task.item not in self._held:
            return task.item, [f"grab {task.item}"]
        commands = [task.final_command]
        if task.type == "place_in":
            commands.append(f"open {task.target}")
        return task.target, commands

    def _select_target_command(self, name: str, commands: list[str], admissible: list[str]) -> str | None:
        # Walk even to a reachable object, because the transcript doesn't show reachability.
        if name != self._last_walk_target and name not in self._held:
            return None
        for command in commands:
            if command in admissible:
                return command
        return self._release_object(admissible) if len(self._held) == HAND_COUNT else None

    def _release_object(self, admissible: list[str]) -> str:
        spare_name = next((name for name in self._held if name != self._task.item), self._held[0])
        put_commands = [command for command in admissible if command.startswith(f"put {spare_name} ")]
        walk_commands = [
            command for command in admissible if command.removeprefix("walk ") not in self._rooms
        ]
        return (put_commands or walk_commands or admissible)[0]

    def _select_search_command(self, admissible: list[str]) -> str:
        for container in self._containers_to_search:
            if command := self._select_target_command(container, [f"open {container}"], admissible):
                return command
            if container != self._last_walk_target:
                return f"walk {container}"
        next_index = self._rooms.index(self._last_room) + 1
        room_order = self._rooms[next_index:] + self._rooms[:next_index]
        unvisited = [room for room in room_order if room not in self._visited]
        return f"walk {(unvisited or room_order)[0]}"
