"""Converts an environment's outputs to validated built-in types, and unwraps batches of one."""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from wormi_ray.data.frame_dataset import check_frame
from wormi_ray.utils.errors import BadInput

SUCCESS_KEYS = ("won", "is_success", "success")
"""The keys of `info` that say whether an episode is won, in order of precedence."""
_LABEL_KEYS = ("task_id", "task_type")
_COUNT_KEYS = ("subgoals_done", "subgoals_total")
_KNOWN_KEYS = {*SUCCESS_KEYS, *_LABEL_KEYS, *_COUNT_KEYS, "admissible_commands"}
_MAX_FLOAT32 = float(np.finfo(np.float32).max)  # rewards are stored as float32


def build_value_error(name: str, value: Any, expected: str) -> BadInput:
    """Return a one-line error which says that `name` holds `value` and not what is `expected`."""
    return BadInput(f"{name} must be {expected}, not {' '.join(reprlib.repr(value).split())}")


def unbatch(value: Any) -> Any:
    """Return the item in a list, tuple, array or tensor of one item, and any other `value` unchanged."""
    value = _convert_to_builtin(value)
    return unbatch(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def normalize_text(name: str, value: Any) -> str:
    """Return `value` as a string, or raise BadInput that names `name`."""
    if not isinstance(text := unbatch(value), str):
        raise build_value_error(name, value, "a string")
    return text


def normalize_number(name: str, value: Any) -> float:
    """Return `value` as a float that is finite in float32, or raise BadInput that names `name`."""
    number = unbatch(value)
    if not (isinstance(number, Real) and abs(float(number)) <= _MAX_FLOAT32):
        raise build_value_error(name, value, "a finite number")
    return float(number)


def normalize_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, or raise BadInput that names `name`."""
    if (flag := unbatch(value)) not in (False, True):
        raise build_value_error(name, value, "a boolean, 0 or 1")
    return bool(flag)


def normalize_observation(observation: Any, is_text: bool) -> Any:
    """Return a string if `is_text`, and otherwise a new uint8 array of shape (height, width, 3)."""
    if is_text:
        if not isinstance(text := unbatch(observation), str):
            raise build_value_error("observations", observation, "strings")
        return text
    is_batch = isinstance(observation, list | tuple) or np.ndim(observation) == 4
    if is_batch and len(observation) == 1 and np.ndim(observation[0]) == 3:
        observation = observation[0]
    return check_frame(observation).copy()  # an environment may draw every frame into one array


def normalize_mapping(info: Any) -> dict[str, Any]:
    """Return a copy of `info` without the known keys whose value is None. None counts as an empty dict."""
    mapping = unbatch(info)
    if not isinstance(mapping, Mapping | None):
        raise build_value_error("info", info, "a dict")
    return {
        key: value for key, value in (mapping or {}).items() if value is not None or key not in _KNOWN_KEYS
    }


def normalize_commands(value: Any) -> list[str]:
    """Return the value of `info["admissible_commands"]` as a list of strings."""
    name = 'info["admissible_commands"]'
    commands = _convert_to_list(name, value)
    if len(commands) == 1 and not isinstance(commands[0], str):
        commands = _convert_to_list(name, commands[0])
    if not all(isinstance(command, str) for command in commands):
        raise build_value_error(name, value, "a list of strings")
    return list(map(str, commands))


def normalize_task_ids(task_ids: Any) -> list[str]:
    """Return `task_ids` as strings, formatted as `normalize_info` formats `info["task_id"]`."""
    return (
        []
        if task_ids is None
        else [str(unbatch(task_id)) for task_id in _convert_to_list("task_ids", task_ids)]
    )


def normalize_info(info: Any, reads_success: bool = True) -> dict[str, Any]:
    """Return a copy of `info` with each known key in its plain type. Other keys pass unchanged.

    `won` is present only if `reads_success`, and `info` has one of `SUCCESS_KEYS`.
    """
    result = normalize_mapping(info)
    success_key = next((key for key in SUCCESS_KEYS if key in result), None)
    if reads_success and success_key:
        result["won"] = normalize_flag(f'info["{success_key}"]', result[success_key])
    else:
        result.pop("won", None)
    if "admissible_commands" in result:
        result["admissible_commands"] = normalize_commands(result["admissible_commands"])
    for key in result.keys() & _LABEL_KEYS:
        result[key] = str(unbatch(result[key]))
    for key in result.keys() & _COUNT_KEYS:
        result[key] = normalize_number(f'info["{key}"]', result[key])
    return result


def _convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar, an array or a tensor to built-in types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _convert_to_list(name: str, value: Any) -> list[Any]:
    """Return the items of `value`. A set is sorted, since its order differs between processes."""
    items = _convert_to_builtin(value)
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise build_value_error(name, value, "a list of strings")
    return sorted(items, key=str) if isinstance(items, set | frozenset) else list(items)
