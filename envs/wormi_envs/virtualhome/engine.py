"""The interface of an engine, which decides the preconditions and effects of actions."""

from typing import NamedTuple, Protocol

from wormi_envs.virtualhome.scene import Scene

HAND_COUNT = 2


class Action(NamedTuple):
    """A command whose names are bound to object ids. `held` is the object that `put` and `putin` release."""

    verb: str
    target: int
    held: int | None = None


class Engine(Protocol):
    """The state of a scene and its character."""

    scene: Scene
    room: str
    held: list[int]  # Object ids, ascending.

    def get_reachable_ids(self) -> set[int]:
        """Return the ids of the objects close to the character, including hidden and held ones."""
        ...

    def enter_room(self, room: str) -> None: ...

    def is_allowed(self, action: Action) -> bool: ...

    def execute_action(self, action: Action) -> bool:
        """Execute `action` if it is allowed, and return whether it was."""
        ...
