"""The parser of the scene graphs that VirtualHome's Unity simulator exports."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from wormi_envs.validation import FailFastList, open_json
from wormi_envs.virtualhome.observation_parser import CHARACTER
from wormi_envs.virtualhome.scene import Scene, SceneObject

EXCLUDED_CLASSES = frozenset({"floor", "wall", "ceiling", "doorjamb", CHARACTER})
RELATIONS = frozenset({"INSIDE", "ON", "CLOSE", "FACING", "BETWEEN", "HOLDS_LH", "HOLDS_RH", "SITTING"})
MAX_NODES = 5000
MAX_CLASSES = 300  # Task generation is quadratic in the number of classes.
MAX_DEPTH = 32


@dataclass
class _Node:
    """A room, an object or a character."""

    id: int
    class_name: Annotated[str, Field(min_length=1, max_length=100)]
    category: str | None = None
    # `properties` and `states` are required only for objects.
    properties: FailFastList[str] | None = None
    states: FailFastList[str] | None = None


@dataclass
class _Edge:
    """A directed relation between two nodes."""

    from_id: int
    relation_type: str
    to_id: int


class _Graph(BaseModel):
    """The JSON schema of a scene graph."""

    nodes: Annotated[FailFastList[_Node], Field(max_length=MAX_NODES)]
    edges: FailFastList[_Edge]


def read_scene(path: Path) -> Scene:
    """Read and validate the scene graph at `path`. The scene's name is the file's stem."""
    with open_json(path, _Graph, "a VirtualHome scene graph") as graph:
        return _build_scene(path.stem, graph)


def _build_scene(name: str, graph: _Graph) -> Scene:
    nodes = sorted(graph.nodes, key=lambda node: node.id)
    rooms = _assign_room_names([node for node in nodes if node.category == "Rooms"])
    objects = {
        node.id: _parse_object(node, object_name)
        for node in nodes
        if node.id not in rooms and (object_name := _normalize_class_name(node)) not in EXCLUDED_CLASSES
    }
    _validate_graph(graph, list(rooms.values()), {scene_object.name for scene_object in objects.values()})

    room_by_id: dict[int, str] = {}
    on: defaultdict[int, set[int]] = defaultdict(set)
    inside: defaultdict[int, set[int]] = defaultdict(set)
    for edge in graph.edges:
        source = edge.from_id
        relation = edge.relation_type.upper()
        target = edge.to_id
        if source not in objects or source == target:
            continue
        if relation == "INSIDE" and target in rooms:
            room_by_id[source] = rooms[target]
        elif relation == "INSIDE" and target in objects and not _is_built_in(objects[source]):
            inside[source].add(target)
        elif relation == "ON" and target in objects:
            on[source].add(target)

    parents_by_id = {id_: sorted(on[id_] | inside[id_]) for id_ in objects}

    def resolve_room(id_: int, visited_ids: frozenset[int] = frozenset()) -> str | None:
        if len(visited_ids) > MAX_DEPTH:
            raise ValueError(f"objects are nested more than {MAX_DEPTH} deep on or in node {id_}")
        # Unity can assign an object against a wall to the adjacent room, so prefer its parent's room.
        for parent_id in parents_by_id[id_]:
            if parent_id not in visited_ids:
                return resolve_room(parent_id, visited_ids | {id_}) or room_by_id.get(id_)
        return room_by_id.get(id_)

    resolved_rooms = {id_: room for id_ in objects if (room := resolve_room(id_))}
    if orphan_ids := [id_ for id_ in objects if inside[id_] and id_ not in resolved_rooms]:
        raise ValueError(f"node {orphan_ids[0]} is inside node {min(inside[orphan_ids[0]])}, and in no room")
    located_objects = {
        id_: objects[id_]._replace(
            room=room,
            on=frozenset(parent_id for parent_id in on[id_] if resolved_rooms.get(parent_id) == room),
            inside=frozenset(parent_id for parent_id in inside[id_] if resolved_rooms.get(parent_id) == room),
        )
        for id_, room in resolved_rooms.items()
    }
    return Scene(name, tuple(sorted(rooms.values())), located_objects)


def _validate_graph(graph: _Graph, rooms: list[str], classes: set[str]) -> None:
    ids = Counter(node.id for node in graph.nodes)
    if not rooms:
        raise ValueError("no node has the category Rooms")
    if len(ids) < len(graph.nodes):
        raise ValueError(f"two nodes have the id {ids.most_common(1)[0][0]}")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"it has {len(classes)} object classes, expected at most {MAX_CLASSES} classes")
    name, count = Counter([*rooms, *classes]).most_common(1)[0]
    if count > 1:
        raise ValueError(f"a room and another node are both called {name}")
    for index, edge in enumerate(graph.edges):
        if edge.from_id not in ids or edge.to_id not in ids:
            raise ValueError(
                f"edges.{index} joins {edge.from_id} to {edge.to_id}, but no node has one of these ids"
            )
        if edge.relation_type.upper() not in RELATIONS:
            raise ValueError(f"edges.{index} has the unknown relation {edge.relation_type!r}")


def _normalize_class_name(node: _Node) -> str:
    return re.sub(r"[^a-z0-9]", "_", node.class_name.lower())


def _assign_room_names(nodes: list[_Node]) -> dict[int, str]:
    """Map room ids to unique names. A second bedroom is `bedroom2`."""
    counts: Counter[str] = Counter()
    rooms = {}
    for node in nodes:
        name = _normalize_class_name(node)
        counts[name] += 1
        rooms[node.id] = name if counts[name] == 1 else f"{name}{counts[name]}"
    return rooms


def _parse_object(node: _Node, name: str) -> SceneObject:
    if node.properties is None or node.states is None:
        raise ValueError(f"node {node.id} lacks its properties or its states")
    properties = frozenset(map(str.lower, node.properties))
    states = frozenset(map(str.lower, node.states))
    if "can_open" not in properties:
        # Unity marks counters as closed, although they can't be opened.
        states -= {"closed"}
    return SceneObject(node.id, name, properties, states, room=None)


def _is_built_in(scene_object: SceneObject) -> bool:
    """Return whether `scene_object` is fixed furniture, whose INSIDE edges to objects are spurious.

    Overlapping bounding boxes put some counters inside a dishwasher, and closets inside each other.
    """
    furniture_properties = scene_object.properties & {"surfaces", "containers"}
    return bool(furniture_properties) and not scene_object.properties & {"movable", "grabbable"}
