"""Casts actions to the types and shapes of a Gymnasium space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from wormi_ray.data.actions import Actions, get_action, stack_actions
from wormi_ray.data.normalization import build_value_error, normalize_text, unbatch

_ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def normalize_action(space: Space[Any], action: Any, name: str = "the action") -> Any:
    """Return a copy of `action` with the types and shape of `space`, or raise BadInput that names `name`.

    Axes of length 1 are added or dropped. A `Box`'s bounds are not enforced, since environments clip to them.
    """
    if isinstance(space, spaces.Text):
        return normalize_text(name, action)
    if isinstance(space, spaces.Dict):
        parts = unbatch(action)
        if not (isinstance(parts, Mapping) and parts.keys() == space.spaces.keys()):
            raise build_value_error(name, action, f"a dict with the keys {', '.join(map(str, space.spaces))}")
        return {key: normalize_action(part, parts[key], f"{name}[{key!r}]") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        parts = unbatch(action) if len(space) > 1 else [action]
        if not (isinstance(parts, list | tuple) and len(parts) == len(space)):
            raise build_value_error(name, action, f"a tuple of {len(space)} parts")
        return tuple(
            normalize_action(subspace, part, name) for subspace, part in zip(space, parts, strict=True)
        )
    if not isinstance(space, _ARRAY_SPACES):
        return action
    if (array := _cast_to_space(space, action)) is None:
        raise build_value_error(name, action, f"in the action space {' '.join(str(space).split())}")
    return array.item() if isinstance(space, spaces.Discrete) else array


def conform_to_space(actions: Actions, space: Space[Any]) -> Actions:
    """Cast stored `actions` [row_count, ...] to `space`. Raise BadInput if one is outside it."""
    for row in sorted(_find_extreme_rows(actions)):
        normalize_action(space, get_action(actions, row), "a stored action")
    if isinstance(space, spaces.Dict):
        return stack_actions({key: conform_to_space(actions[key], part) for key, part in space.items()})
    if isinstance(space, _ARRAY_SPACES):
        return actions.reshape(len(actions), *(space.shape or ())).astype(space.dtype)
    return actions


def _find_extreme_rows(actions: Actions) -> set[int]:
    """Return the rows with each component's minimum, maximum and largest fraction. If they fit, all do."""
    if actions.dtype.names:
        return set().union(*(_find_extreme_rows(actions[name]) for name in actions.dtype.names))
    if actions.dtype.kind not in "iuf":
        return {0}
    return set(np.ravel([actions.argmin(0), actions.argmax(0), (actions % 1).argmax(0)]).tolist())


def _cast_to_space(space: Space[Any], action: Any) -> Any:
    """Return `action` as an array of the shape and dtype of `space`, or None if that would change it."""
    try:
        original = np.asarray(action)
    except ValueError:  # ragged
        return None
    shape = space.shape or ()
    if original.dtype.kind not in "biuf" or not np.isfinite(original).all():
        return None
    if original.squeeze().shape != tuple(length for length in shape if length != 1):
        return None
    array = original.reshape(shape).astype(space.dtype)
    if array.dtype.kind != "f" and (array.ravel() != original.ravel()).any():
        return None
    return array if isinstance(space, spaces.Box) or array in space else None
