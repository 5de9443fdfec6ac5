"""An immutable snapshot of a scene: the location of each object, and the view from each room."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from wormi_envs.virtualhome.observation_parser import format_triple

VISIBLE_STATES = frozenset({"closed", "open", "off", "on"})


class SceneObject(NamedTuple):
    """An object, with the properties and states of its scene graph node in lowercase."""

    id: int
    name: str
    properties: frozenset[str]
    states: frozenset[str]
    room: str | None  # None while the object is held.
    on: frozenset[int] = frozenset()
    inside: frozenset[int] = frozenset()

    @property
    def grabbable(self) -> bool:
        return "grabbable" in self.properties

    @property
    def openable(self) -> bool:
        return "closed" in self.states and "on" not in self.states

    @property
    def switchable(self) -> bool:
        return "has_switch" in self.properties and "off" in self.states and "plugged_out" not in self.states

    @property
    def accepts_objects(self) -> bool:
        """Whether an object can be put inside it in its current state."""
        return "containers" in self.properties and (
            "can_open" not in self.properties or "open" in self.states
        )

    @property
    def is_fixed_container(self) -> bool:
        return "containers" in self.properties and not self.grabbable

    def format_state_triples(self) -> Iterator[str]:
        return (format_triple(self.name, "is", state) for state in sorted(self.states & VISIBLE_STATES))


@dataclass(frozen=True)
class RoomView:
    """The objects visible in one room, and their formatted triples."""

    ids: frozenset[int]
    id_by_name: dict[str, int]  # The lowest id of each name.
    triples: str


class Scene:
    """The rooms and objects of a house. Immutable, so that episodes can share it and its cached views."""

    def __init__(self, name: str, rooms: tuple[str, ...], objects: dict[int, SceneObject]) -> None:
        self.name = name
        self.rooms = rooms
        self.objects = objects  # In ascending order of id.
        self._views: dict[str, RoomView] = {}
        self._ids_by_name: dict[str, list[int]] = {}

    def replace_objects(self, changed: list[SceneObject]) -> Scene:
        """Return a copy in which `changed` replaces the objects with the same ids."""
        scene = Scene(
            self.name, self.rooms, self.objects | {scene_object.id: scene_object for scene_object in changed}
        )
        changed_rooms = {
            room
            for scene_object in changed
            for room in (scene_object.room, self.objects[scene_object.id].room)
        }
        scene._views = {room: view for room, view in self._views.items() if room not in changed_rooms}
        scene._ids_by_name = self._ids_by_name
        return scene

    def find_objects(self, name: str) -> list[SceneObject]:
        """Return all objects of class `name`."""
        if not self._ids_by_name:
            for scene_object in self.objects.values():
                self._ids_by_name.setdefault(scene_object.name, []).append(scene_object.id)
        return [self.objects[id_] for id_ in self._ids_by_name.get(name, [])]

    def get_closed_containers(self, scene_object: SceneObject) -> list[SceneObject]:
        """Return the closed containers that hide `scene_object`."""
        return [self.objects[id_] for id_ in scene_object.inside if "closed" in self.objects[id_].states]

    def get_view(self, room: str) -> RoomView:
        """Return the cached view of `room`."""
        if room not in self._views:
            self._views[room] = self._compute_view(room)
        return self._views[room]

    def _compute_view(self, room: str) -> RoomView:
        visible = {
            scene_object.id: scene_object
            for scene_object in self.objects.values()
            if scene_object.room == room
            and not (scene_object.inside and self.get_closed_containers(scene_object))
        }
        triples: set[str] = set()
        for scene_object in visible.values():
            location_triples = [
                format_triple(scene_object.name, "on", visible[id_].name)
                for id_ in scene_object.on
                if id_ in visible
            ]
            location_triples += [
                format_triple(scene_object.name, "inside", visible[id_].name)
                for id_ in scene_object.inside
                if id_ in visible
            ]
            triples.update(location_triples or [format_triple(scene_object.name, "inside", room)])
            if scene_object.states:
                triples.update(scene_object.format_state_triples())
            if scene_object.is_fixed_container:
                triples.add(format_triple(scene_object.name, "is", "container"))
        id_by_name = {scene_object.name: scene_object.id for scene_object in reversed(visible.values())}
        return RoomView(frozenset(visible), id_by_name, ", ".join(sorted(triples)))
