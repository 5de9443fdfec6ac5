"""A prior distribution over the receptacle classes that contain an object class."""

from collections import Counter
from collections.abc import Iterable

from wormi_envs.alfworld.state import State

LAMP_STANDS = frozenset({"desk", "dresser", "sidetable", "shelf", "coffeetable", "diningtable"})
_LARGE_SURFACES = LAMP_STANDS | {"countertop", "bed", "sofa", "toilet"}


def get_base_probability(receptacle_class: str) -> float:
    """Return a heuristic probability that `receptacle_class` contains a compatible object."""
    return 0.5 if receptacle_class in _LARGE_SURFACES else 0.125


class LocationPrior:
    """P(a receptacle of a class contains an object class | the room has both), fitted to initial `states`."""

    def __init__(self, states: Iterable[State] = ()) -> None:
        self._cooccurrence_counts: Counter[tuple[str, str]] = Counter()
        self._containment_counts: Counter[tuple[str, str]] = Counter()
        for state in states:
            type_by_name = state.type_by_name
            receptacles = state.receptacle_locations
            containment_pairs = {
                (type_by_name[receptacle], type_by_name[item])
                for receptacle in receptacles
                for item in state.contents[receptacle]
            }
            item_classes = {item_class for _, item_class in containment_pairs}
            self._containment_counts.update(containment_pairs)
            self._cooccurrence_counts.update(
                {
                    (type_by_name[receptacle], item_class)
                    for receptacle in receptacles
                    for item_class in item_classes
                }
            )

    def estimate_probability(self, receptacle_class: str, item_class: str, is_compatible: bool) -> float:
        """Return the empirical frequency, smoothed with one pseudo-count of the heuristic probability.

        The heuristic is 0 unless `is_compatible`.
        """
        pair = (receptacle_class, item_class)
        base_probability = get_base_probability(receptacle_class) if is_compatible else 0.0
        return (self._containment_counts[pair] + base_probability) / (self._cooccurrence_counts[pair] + 1)
