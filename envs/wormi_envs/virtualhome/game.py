"""One episode: binds the names in commands to object ids for an engine, and formats its state as text."""

from wormi_envs.virtualhome.composite_task import CompositeTask
from wormi_envs.virtualhome.engine import Action, Engine
from wormi_envs.virtualhome.observation_parser import (
    CHARACTER,
    FAILURE_MESSAGE,
    format_observation,
    format_triple,
)


class VirtualHomeGame:
    """Binds a name to the nearest observed object of that name.

    No object closes or moves by itself, so the observed objects are those now visible in the visited rooms.
    """

    def __init__(self, composite_task: CompositeTask, engine: Engine) -> None:
        self.composite_task = composite_task
        self.engine = engine
        self.task_type = composite_task.type
        self.task_id = composite_task.format_task_id(engine.scene.name)
        self._out_of_order_indices: set[int] = set()
        self._visited_rooms: list[str] = []  # Most recent first, starting with the current room.
        self._update_observation()
        self.opening = self._observation

    def step(self, command: str) -> str:
        if not self._execute_command(command.lower().split()):
            return f"{FAILURE_MESSAGE}\n{self._observation}"
        self._update_observation()
        return self._observation

    def get_admissible_commands(self) -> list[str]:
        scene = self.engine.scene
        is_allowed = self.engine.is_allowed
        destinations = set(scene.rooms).union(
            *(scene.get_view(room).id_by_name for room in self._visited_rooms)
        )
        commands = [f"walk {name}" for name in sorted(destinations)]
        for verb, ids_by_name in (
            ("grab", self._nearby),
            ("open", self._nearby_or_held),
            ("switchon", self._nearby_or_held),
        ):
            commands += [
                f"{verb} {name}" for name, id_ in ids_by_name.items() if is_allowed(Action(verb, id_))
            ]
        commands += [
            f"{verb} {held_name} {name}"
            for verb in ("put", "putin")
            for held_name, held in self._held.items()
            for name, id_ in self._nearby.items()
            if is_allowed(Action(verb, id_, held))
        ]
        return commands

    def check_subgoals(self) -> list[bool]:
        return list(self._subgoals)

    def is_won(self) -> bool:
        return all(self._subgoals)

    def _execute_command(self, words: list[str]) -> bool:
        match words:
            case ["walk", room] if room in self.engine.scene.rooms:
                self.engine.enter_room(room)
                return True
            case ["walk", name] if (target := self._find_nearest_observed(name)) is not None:
                return self.engine.execute_action(Action("walk", target))
            case ["grab", name] if name in self._nearby:
                return self.engine.execute_action(Action("grab", self._nearby[name]))
            case ["open" | "switchon" as verb, name] if name in self._nearby_or_held:
                return self.engine.execute_action(Action(verb, self._nearby_or_held[name]))
            case ["put" | "putin" as verb, held, name] if held in self._held and name in self._nearby:
                return self.engine.execute_action(Action(verb, self._nearby[name], self._held[held]))
        return False

    def _find_nearest_observed(self, name: str) -> int | None:
        nearest_first = [
            self._nearby,
            *(self.engine.scene.get_view(room).id_by_name for room in self._visited_rooms),
        ]
        return next((ids_by_name[name] for ids_by_name in nearest_first if name in ids_by_name), None)

    def _evaluate_subgoals(self) -> list[bool]:
        """Return the subgoal flags, one per task if there are several.

        In a sequence, a task that is completed out of order never counts.
        """
        task_subgoals = [task.check_subgoals(self.engine.scene) for task in self.composite_task.tasks]
        if self.composite_task.form == "single":
            return task_subgoals[0]
        done = [subgoals[-1] for subgoals in task_subgoals]
        if self.composite_task.form == "sequence":
            self._out_of_order_indices |= {
                index for index, is_done in enumerate(done) if is_done and not all(done[:index])
            }
        return [is_done and index not in self._out_of_order_indices for index, is_done in enumerate(done)]

    def _update_observation(self) -> None:
        scene = self.engine.scene
        room = self.engine.room
        view = scene.get_view(room)
        self._visited_rooms = [room, *(other for other in self._visited_rooms if other != room)]
        self._held = self._index_by_name(set(self.engine.held))
        self._nearby = self._index_by_name(self.engine.get_reachable_ids() & view.ids)
        self._nearby_or_held = self._nearby | self._held
        self._subgoals = self._evaluate_subgoals()

        triples = [format_triple(CHARACTER, "inside", room)]
        for id_ in self.engine.held:
            triples += [
                format_triple(CHARACTER, "holds", scene.objects[id_].name),
                *scene.objects[id_].format_state_triples(),
            ]
        triples += [format_triple(CHARACTER, "close", name) for name in self._nearby]
        triples += filter(None, [view.triples])
        self._observation = format_observation(self.composite_task.instruction, scene.rooms, triples)

    def _index_by_name(self, ids: set[int]) -> dict[str, int]:
        """Map each name to its lowest id in `ids`."""
        ids_by_name: dict[str, int] = {}
        for id_ in sorted(ids):
            ids_by_name.setdefault(self.engine.scene.objects[id_].name, id_)
        return ids_by_name
