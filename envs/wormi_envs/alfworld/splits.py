"""Splits, room types and the filter that selects games."""

from dataclasses import dataclass

from wormi_envs.alfworld.tasks import TASK_TYPES
from wormi_envs.validation import ChoiceSelection, check_choice, select_choices

PLANS_BY_ROOM = {
    "kitchen": range(1, 31),
    "livingroom": range(201, 231),
    "bedroom": range(301, 331),
    "bathroom": range(401, 431),
}
ROOMS = tuple(PLANS_BY_ROOM)
ALL_PLANS = frozenset(plan for plans in PLANS_BY_ROOM.values() for plan in plans)
TEST_PLANS = frozenset({10, 219, 308, 424})
VALIDATION_PLANS = frozenset({8, 22, 203, 212, 305, 314, 402, 412})
PLANS_BY_SPLIT = {
    "train": ALL_PLANS - TEST_PLANS,
    "fit": ALL_PLANS - TEST_PLANS - VALIDATION_PLANS,
    "validation": VALIDATION_PLANS,
    "valid_seen": ALL_PLANS - TEST_PLANS,
    "valid_unseen": TEST_PLANS,
    "valid": ALL_PLANS,
}
SPLITS = tuple(PLANS_BY_SPLIT)
TRAINING_SPLITS = ("train", "fit", "validation")


@dataclass(frozen=True)
class GameFilter:
    """A filter on the split, the room types and the task types of games."""

    split: str | None = None
    rooms: tuple[str, ...] = ROOMS
    tasks: tuple[str, ...] = TASK_TYPES

    @classmethod
    def parse(cls, split: str | None, rooms: ChoiceSelection, tasks: ChoiceSelection) -> GameFilter:
        """Validate the environment's `split`, `rooms` and `tasks` arguments."""
        if split is not None:
            check_choice("split", split, SPLITS)
        return cls(split, select_choices("room", rooms, ROOMS), select_choices("task", tasks, TASK_TYPES))

    def matches_plan(self, plan: int | None) -> bool:
        """Return whether floor plan number `plan` has a selected room type."""
        return self.rooms == ROOMS or any(plan in PLANS_BY_ROOM[room] for room in self.rooms)

    def create_no_match_error(self, source: str) -> ValueError:
        """Create the error to raise when no game in `source` matches this filter."""
        return ValueError(
            f"No game in {source} has split={self.split or 'any'}, rooms={','.join(self.rooms)} and "
            f"tasks={','.join(self.tasks)}. Splits: {', '.join(SPLITS)}. Rooms: {', '.join(ROOMS)}. "
            f"Tasks: {', '.join(TASK_TYPES)} (heat and cool occur only in kitchens)."
        )
