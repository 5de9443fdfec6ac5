"""Conversions between an environment's actions and RLlib's, without importing Ray.

With `normalize_actions`, its default, RLlib's modules and episodes hold each bounded `Box` of floats on a
scale of -1 to 1, and each `Box` of integers as an offset from its lower bound.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces


def squash_action(space: Space[Any], action: Any) -> Any:
    """Return `action` on RLlib's scale, so that RLlib's `unsquash_action` restores it."""

    def squash(box: spaces.Box, part: Any) -> Any:
        if not _is_scaled(box):
            return part
        if box.low.dtype.kind != "f":
            return part - box.low
        width = np.where(box.high > box.low, box.high - box.low, 1)
        return (2 * (part - box.low) / width - 1).astype(box.dtype)

    return _map_boxes(squash, space, action)


def unsquash_action(space: Space[Any], action: Any) -> Any:
    """Return what the environment receives for a module's `action` under `normalize_actions`."""

    def unsquash(box: spaces.Box, part: Any) -> Any:
        if not _is_scaled(box):
            return part
        if box.low.dtype.kind != "f":
            return box.low + part
        return np.clip(box.low + (part + 1.0) * (box.high - box.low) / 2.0, box.low, box.high)

    return _map_boxes(unsquash, space, action)


def clip_action(space: Space[Any], action: Any) -> Any:
    """Return what the environment receives under `clip_actions`, with `normalize_actions` off."""
    return _map_boxes(lambda box, part: np.clip(part, box.low, box.high), space, action)


def get_scaled_parts(space: Space[Any], action: Any) -> list[tuple[spaces.Box, Any]]:
    """Return each `Box` of `space` that RLlib scales, with its part of `action`."""
    pairs: list[tuple[spaces.Box, Any]] = []
    _map_boxes(lambda box, part: pairs.append((box, part)), space, action)
    return [(box, part) for box, part in pairs if _is_scaled(box)]


def _is_scaled(box: spaces.Box) -> bool:
    return box.is_bounded() and (box.low.dtype.kind in "iu" or box.dtype in (np.float32, np.float64))


def _map_boxes(convert: Callable[[spaces.Box, Any], Any], space: Space[Any], action: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _map_boxes(convert, part, action[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(
            _map_boxes(convert, subspace, part) for subspace, part in zip(space, action, strict=True)
        )
    return convert(space, np.asarray(action)) if isinstance(space, spaces.Box) else action
