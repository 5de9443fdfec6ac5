"""Recovers the actions that an environment received from those that RLlib recorded.

RLlib records its module's output, and the action space, but not how it converted one to the other.
"""

import base64
import io
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from wormi_ray.data.action_scale import clip_action, get_scaled_parts, unsquash_action
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message

_CONVERSIONS: dict[str, Callable[[Space[Any], Any], Any]] = {
    "unsquashed": unsquash_action,
    "clipped": clip_action,
    "raw": lambda _, action: action,
}
_UNIFORM_P_VALUE = 1e-5


class ActionDecoder:
    """Decodes recorded actions. Pass every chunk to `observe` first, and then each to `decode`.

    `conversion` is a key of `_CONVERSIONS`. With None, a module's actions are unsquashed, as RLlib does by
    default, and those that no module chose stay as they are.
    """

    def __init__(self, conversion: str | None) -> None:
        if conversion not in (None, *_CONVERSIONS):
            raise BadInput(
                f"--column action={conversion}: expected one of {', '.join(_CONVERSIONS)} for RLlib"
            )
        self._conversion = conversion
        self._quantiles: list[float] = []
        self._has_logged = False

    def observe(self, chunk: Mapping[str, Any]) -> None:
        """Collect where in their bounds the actions lie that may have come from `random_actions=True`."""
        if not self._conversion and chunk["output_names"] == {"weights_seq_no"}:
            for action in chunk["actions"]:
                for box, part in get_scaled_parts(chunk["action_space"], action):
                    if box.low.dtype.kind == "f":
                        width = box.high - box.low
                        self._quantiles += ((part - box.low)[width > 0] / width[width > 0]).tolist()

    def decode(self, chunk: Mapping[str, Any]) -> list[Any]:
        """Return the actions that the environment received in `chunk`."""
        space = chunk["action_space"]
        conversion = self._conversion or ("unsquashed" if self._is_module_output(chunk) else "raw")
        if not self._has_logged and get_scaled_parts(space, chunk["actions"][0]):
            self._has_logged = True
            log_message(
                f"RLlib's actions are read with --column action={conversion}. Choose unsquashed for "
                "normalize_actions=True, clipped for clip_actions=True alone, and raw for neither."
            )
        return [_CONVERSIONS[conversion](space, action) for action in chunk["actions"]]

    def _is_module_output(self, chunk: Mapping[str, Any]) -> bool:
        """Return whether a module chose the actions of `chunk`.

        An env runner adds `weights_seq_no` to every step, and most modules add outputs of their own. One that
        adds none is distinguished from `random_actions=True` by actions that are not uniform in the bounds.
        """
        if chunk["output_names"] != {"weights_seq_no"}:
            return bool(chunk["output_names"])
        return not self._is_random

    @cached_property
    def _is_random(self) -> bool:
        if not self._quantiles:
            return True
        from scipy.stats import kstest  # here, because few recordings need it and it is slow to import

        is_in_bounds = 0 <= min(self._quantiles) <= max(self._quantiles) <= 1
        return is_in_bounds and kstest(self._quantiles, "uniform").pvalue > _UNIFORM_P_VALUE


def parse_space(description: Mapping[str, Any] | None) -> Space[Any]:
    """Return the space that RLlib's `gym_space_to_dict` described. A part with no `Box` is a bare `Space`."""
    match description:
        case {"space": "box", "low": low, "high": high, "dtype": dtype}:
            return spaces.Box(_parse_array(low), _parse_array(high), dtype=dtype)
        case {"space": "dict", "spaces": parts}:
            return spaces.Dict({key: parse_space(part) for key, part in parts.items()})
        case {"space": "tuple", "spaces": parts}:
            return spaces.Tuple(map(parse_space, parts))
    return Space()


def _parse_array(text: str) -> Any:
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), allow_pickle=False)
