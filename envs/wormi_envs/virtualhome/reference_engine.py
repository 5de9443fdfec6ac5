"""The reference engine (`engine="stock"`): the graph executor of the `virtualhome` package."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any

from wormi_envs.virtualhome.engine import Action
from wormi_envs.virtualhome.observation_parser import CHARACTER
from wormi_envs.virtualhome.scene import Scene, SceneObject


@cache
def load_executor_package() -> Any:
    """Import `evolving_graph` by file path, because `import virtualhome` fails."""
    distribution = importlib.util.find_spec("virtualhome")
    spec = None
    if distribution and distribution.origin:
        path = Path(distribution.origin).parent / "simulation" / "evolving_graph" / "__init__.py"
        spec = importlib.util.spec_from_file_location("virtualhome_evolving_graph", path)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(
            "engine='stock' needs the virtualhome package: pip install --no-deps virtualhome==2.3.0",
            name="virtualhome",
        )
    package = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = package
    spec.loader.exec_module(package)
    return package


class ReferenceEngine:
    """Delegates each action to the executor, then reads the scene back from the executor's state."""

    def __init__(self, scene: Scene, room: str) -> None:
        package = load_executor_package()
        self._package = package
        # Its timing records otherwise grow without bound.
        package.common.TimeMeasurement.reset_all()
        self._relations = package.environment.Relation
        self._character_id = max(scene.objects, default=0) + 1
        self._room_ids = {name: id_ for id_, name in enumerate(scene.rooms, self._character_id + 1)}
        self._room_names = {id_: name for name, id_ in self._room_ids.items()}
        self.scene = scene
        self.room = room
        self.held: list[int] = []
        graph = package.environment.EnvironmentGraph(self._build_graph())
        self._executor = package.execution.ScriptExecutor(graph, {})
        self._state = package.environment.EnvironmentState(graph, {}, instance_selection=True)

    def get_reachable_ids(self) -> set[int]:
        is_close = self._package.execution._is_character_close_to
        candidate_ids = (
            scene_object.id
            for scene_object in self.scene.objects.values()
            if scene_object.room in (self.room, None)
        )
        return {id_ for id_ in candidate_ids if is_close(self._state, self._state.get_node(id_), 0)}

    def enter_room(self, room: str) -> None:
        self.execute_action(Action("walk", self._room_ids[room]))

    def is_allowed(self, action: Action) -> bool:
        return not self._is_invalid_putin(action) and self._executor.check_one_step(
            self._build_script(action), self._state
        )

    def execute_action(self, action: Action) -> bool:
        if self._is_invalid_putin(action):
            return False
        neighbor_ids = (
            self._get_neighbor_ids(action.target, "ON", "INSIDE", "CLOSE") & self.scene.objects.keys()
        )
        succeeded, self._state = self._executor.execute_one_step(self._build_script(action), self._state)
        if not succeeded:
            return False
        if action.verb == "grab":
            # The executor adds a CLOSE edge to only one neighbor, chosen by set iteration order.
            for neighbor_id in neighbor_ids:
                self._state.add_edge(*self._make_edge(self._character_id, "CLOSE", neighbor_id))
        self._read_state()
        return True

    def _is_invalid_putin(self, action: Action) -> bool:
        """Return whether `action` is `putin` on a non-container, which the executor would accept."""
        return action.verb == "putin" and "containers" not in self.scene.objects[action.target].properties

    def _build_script(self, action: Action) -> Any:
        scripts = self._package.scripts
        verb = scripts.Action["PUTBACK" if action.verb == "put" else action.verb.upper()]
        ids = [id_ for id_ in (action.held, action.target) if id_ is not None]
        script_objects = [scripts.ScriptObject(self._state.get_node(id_).class_name, id_) for id_ in ids]
        return scripts.Script([scripts.ScriptLine(verb, script_objects, 0)])

    def _get_neighbor_ids(self, id_: int, *relations: str) -> set[int]:
        return {
            neighbor_id
            for relation in relations
            for neighbor_id in self._state.get_node_ids_from(id_, self._relations[relation])
        }

    def _make_edge(self, source: int, relation: str, target: int) -> tuple[Any, Any, Any]:
        return self._state.get_node(source), self._relations[relation], self._state.get_node(target)

    def _read_state(self) -> None:
        (room_id,) = self._get_neighbor_ids(self._character_id, "INSIDE")
        self.room = self._room_names[room_id]
        self.held = sorted(self._get_neighbor_ids(self._character_id, "HOLDS_LH", "HOLDS_RH"))
        for id_ in self.held:
            # The executor leaves a held object in the character's previous room.
            for old_room_id in self._get_neighbor_ids(id_, "INSIDE"):
                self._state.delete_edge(*self._make_edge(id_, "INSIDE", old_room_id))
            self._state.add_edge(*self._make_edge(id_, "INSIDE", room_id))
        objects = {id_: self._read_object(scene_object) for id_, scene_object in self.scene.objects.items()}
        self.scene = self.scene.replace_objects(
            [updated for id_, updated in objects.items() if updated != self.scene.objects[id_]]
        )

    def _read_object(self, scene_object: SceneObject) -> SceneObject:
        inside = self._get_neighbor_ids(scene_object.id, "INSIDE")
        (room_id,) = inside & self._room_names.keys()
        return scene_object._replace(
            states=frozenset(state.name.lower() for state in self._state.get_node(scene_object.id).states),
            room=None if scene_object.id in self.held else self._room_names[room_id],
            on=frozenset(self._get_neighbor_ids(scene_object.id, "ON")),
            inside=frozenset(inside - {room_id}),
        )

    def _build_graph(self) -> dict[str, Any]:
        environment = self._package.environment
        known_properties = {member.name.lower() for member in environment.Property}
        known_states = {member.name.lower() for member in environment.State}
        defaults: dict[str, Any] = {"properties": [], "states": []}
        nodes = [defaults | {"id": self._character_id, "class_name": CHARACTER}]
        nodes += [
            defaults | {"id": id_, "class_name": "room", "category": "Rooms"} for id_ in self._room_names
        ]
        edges = [(self._character_id, "INSIDE", self._room_ids[self.room])]
        for scene_object in self.scene.objects.values():
            properties = scene_object.properties & known_properties
            states = scene_object.states & known_states
            # Use a generic class name, so that the executor's class-specific rules don't override the graph.
            nodes.append(
                {"id": scene_object.id, "class_name": "thing", "properties": properties, "states": states}
            )
            edges.append((scene_object.id, "INSIDE", self._room_ids[scene_object.room or self.room]))
            edges += [(scene_object.id, "INSIDE", container) for container in scene_object.inside]
            edges += [(scene_object.id, "ON", surface) for surface in scene_object.on]
        keys = ("from_id", "relation_type", "to_id")
        return {"nodes": nodes, "edges": [dict(zip(keys, edge, strict=True)) for edge in edges]}
