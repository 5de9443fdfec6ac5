"""A direct implementation of the reference executor's rules for the six actions."""

from wormi_envs.virtualhome.engine import HAND_COUNT, Action
from wormi_envs.virtualhome.scene import Scene, SceneObject


class FastEngine:
    """Tracks proximity with sets of object ids, and copies the scene on write."""

    def __init__(self, scene: Scene, room: str) -> None:
        self.scene = scene
        self.room = room
        self.held: list[int] = []
        self._close_ids: set[int] = set()
        self._reachable_ids: set[int] = set()
        # Pairs of a placed object and its destination: proximity to either makes the other reachable.
        self._placement_pairs: list[set[int]] = []

    def get_reachable_ids(self) -> set[int]:
        return self._reachable_ids

    def enter_room(self, room: str) -> None:
        self.room = room
        self._close_ids = set(self.held)
        self._reachable_ids = set(self.held)

    def is_allowed(self, action: Action) -> bool:
        if action.verb == "walk":
            return True
        if action.target not in self._reachable_ids:
            return False
        scene_object = self.scene.objects[action.target]
        match action.verb:
            case "grab":
                return scene_object.grabbable and len(self.held) < HAND_COUNT
            case "open":
                return scene_object.openable and len(self.held) < HAND_COUNT
            case "switchon":
                return scene_object.switchable
            case "putin":
                return scene_object.accepts_objects
            case _:
                return True

    def execute_action(self, action: Action) -> bool:
        if not self.is_allowed(action):
            return False
        scene_object = self.scene.objects[action.target]
        if action.held is not None:
            self._put_object(self.scene.objects[action.held], action.verb, scene_object)
        elif action.verb == "walk":
            self._walk_to_object(scene_object)
        elif action.verb == "grab":
            self._grab_object(scene_object)
        else:
            old_state, new_state = ("closed", "open") if action.verb == "open" else ("off", "on")
            self.scene = self.scene.replace_objects(
                [scene_object._replace(states=scene_object.states - {old_state} | {new_state})]
            )
            return True
        supported_ids = [
            other.id for other in self.scene.objects.values() if not self._close_ids.isdisjoint(other.on)
        ]
        self._reachable_ids = self._close_ids.union(
            supported_ids, *(pair for pair in self._placement_pairs if pair & self._close_ids)
        )
        return True

    def _walk_to_object(self, scene_object: SceneObject) -> None:
        self.enter_room(scene_object.room or self.room)
        self._close_ids |= {scene_object.id, *scene_object.on, *scene_object.inside}
        if "can_open" in scene_object.properties:
            self._close_ids.update(
                other.id for other in self.scene.objects.values() if scene_object.id in other.inside
            )

    def _grab_object(self, scene_object: SceneObject) -> None:
        # Objects on or inside the grabbed object stay in the room.
        detached_objects = [
            other._replace(on=other.on - {scene_object.id}, inside=other.inside - {scene_object.id})
            for other in self.scene.objects.values()
            if scene_object.id in other.on or scene_object.id in other.inside
        ]
        grabbed_object = scene_object._replace(room=None, on=frozenset(), inside=frozenset())
        self.scene = self.scene.replace_objects([*detached_objects, grabbed_object])
        self.held = sorted([*self.held, scene_object.id])
        pairs = [pair for pair in self._placement_pairs if scene_object.id in pair]
        self._close_ids.update([scene_object.id], scene_object.on, scene_object.inside, *pairs)
        self._placement_pairs = [pair for pair in self._placement_pairs if scene_object.id not in pair]

    def _put_object(self, scene_object: SceneObject, verb: str, target: SceneObject) -> None:
        parent_ids = frozenset({target.id})
        placed_object = (
            scene_object._replace(on=parent_ids)
            if verb == "put"
            else scene_object._replace(inside=parent_ids)
        )
        self.scene = self.scene.replace_objects([placed_object._replace(room=self.room)])
        self.held.remove(scene_object.id)
        self._close_ids.add(target.id)
        self._placement_pairs.append({scene_object.id, target.id})
