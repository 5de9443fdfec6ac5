"""Actions of any space as one NumPy array with a row for each action.

A dict of actions becomes a structured array. Floats are the continuous components of an action, and all other
types are discrete.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic_core import to_jsonable_python

from wormi_ray.utils.errors import BadInput

Actions = NDArray[Any]


def stack_actions(actions: Any) -> Actions:
    """Return `actions` (an array, a list of actions, or a dict of either) as one array [row_count, ...]."""
    if isinstance(actions, Sequence) and actions and isinstance(actions[0], Mapping):
        if any(not isinstance(action, Mapping) or action.keys() != actions[0].keys() for action in actions):
            raise BadInput(f"every action must have the keys {', '.join(actions[0])}")
        actions = {name: [action[name] for action in actions] for name in actions[0]}
    if isinstance(actions, Mapping):
        return _build_structured_array({name: stack_actions(actions[name]) for name in sorted(actions)})
    try:
        array = np.asarray(actions)
    except ValueError as error:
        raise BadInput("every action must have the same shape") from error
    if array.dtype.hasobject or not array.ndim:
        raise BadInput(
            "actions must be numbers, text or dicts of those, one for each row, "
            f"not {array.dtype} of the shape {array.shape}"
        )
    return array


def conform_actions(actions: Any, reference: Actions, row_count: int) -> Actions:
    """Return `actions` as `row_count` rows with the dtype and action shape of `reference`.

    `actions` holds `row_count` actions, or a single action, which is broadcast to every row.
    """
    if isinstance(actions, Sequence) and not isinstance(actions, str) and actions:
        actions = stack_actions(actions)
    if names := reference.dtype.names:
        keys = actions.keys() if isinstance(actions, Mapping) else np.asarray(actions).dtype.names
        if set(keys or ()) != set(names):
            raise BadInput(f"an action here is a dict of {', '.join(names)}")
        fields = {name: conform_actions(actions[name], reference[name], row_count) for name in names}
        return _build_structured_array(fields)
    array = np.asarray(actions)
    action_shape = reference.shape[1:]
    # The shapes (row_count,) and (row_count, 1) are interchangeable.
    if array.size == row_count and math.prod(action_shape) == 1:
        array = array.reshape(row_count, *action_shape)
    if array.shape not in (action_shape, (row_count, *action_shape)):
        raise BadInput(
            f"expected one action of shape {action_shape}, or {row_count} of them, not {array.shape}"
        )
    allowed_kinds = "biuf" if reference.dtype.kind in "biuf" else "U"
    if array.size and array.dtype.kind not in allowed_kinds:
        raise BadInput(f"an action here holds {reference.dtype}, not {array.dtype}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise BadInput("an action holds NaN or infinity: expected finite numbers")
    if reference.dtype.kind != "U":
        original = array
        array = array.astype(reference.dtype)
        if reference.dtype.kind != "f" and (original != array).any():
            raise BadInput(
                f"an action here is a whole number of {reference.dtype}, not {original[original != array][0]}"
            )
    return np.broadcast_to(array, (row_count, *action_shape))


def get_action(actions: Actions, row: int) -> Any:
    """Return the action at `row` as an environment takes it: a scalar, an array or a dict."""
    if actions.dtype.names:
        return {name: get_action(actions[name], row) for name in actions.dtype.names}
    return actions[row].item() if actions.ndim == 1 else np.array(actions[row])


def convert_to_json(actions: Any) -> Any:
    """Return `actions`, one action or a list of them, in JSON-serializable types."""
    return to_jsonable_python(actions, fallback=lambda array: array.tolist())


def get_action_columns(actions: Actions, continuous: bool) -> list[NDArray[Any]]:
    """Return a view [row_count] of each component of `actions` that is `continuous`, or else discrete."""
    leaves = [leaf for leaf in _get_leaves(actions) if (leaf.dtype.kind == "f") == continuous]
    return [leaf[:, *index] for leaf in leaves for index in np.ndindex(leaf.shape[1:])]


def get_discrete_keys(actions: Actions) -> list[Hashable]:
    """Return, for each row of `actions`, the tuple of its discrete components."""
    columns = [column.tolist() for column in get_action_columns(actions, continuous=False)]
    return list(zip(*columns, strict=True)) if columns else [()] * len(actions)


def vote_action(actions: Actions, weights: NDArray[np.floating]) -> Actions:
    """Return the weighted vote of `actions` as one row. `weights` has shape [row_count].

    The discrete components are those with the largest total weight. The continuous components are the
    weighted mean over the rows that have those discrete components.
    """
    total_weights: dict[Hashable, float] = {}
    keys = get_discrete_keys(actions)
    for key, weight in zip(keys, weights.tolist(), strict=True):
        total_weights[key] = total_weights.get(key, 0) + weight
    best_key = max(total_weights, key=total_weights.__getitem__)
    best_rows = [row for row, key in enumerate(keys) if key == best_key]
    result = actions[best_rows[:1]]
    for result_leaf, leaf in zip(_get_leaves(result), _get_leaves(actions), strict=True):
        if leaf.dtype.kind == "f":
            values = leaf[best_rows]
            mean = np.average(values, axis=0, weights=weights[best_rows])
            # A negative weight could move the mean out of the action space.
            result_leaf[0] = mean.clip(values.min(0), values.max(0))
    return result


def convert_to_arrow(actions: Actions) -> pa.Array:
    """Return `actions` as an Arrow column, with structs for dicts and fixed-size lists for further axes."""
    if names := actions.dtype.names:
        return pa.StructArray.from_arrays([convert_to_arrow(actions[name]) for name in names], names)
    if actions.ndim == 1:
        return pa.array(actions)
    return pa.FixedSizeListArray.from_arrays(
        convert_to_arrow(actions.reshape(-1, *actions.shape[2:])), actions.shape[1]
    )


def convert_from_arrow(column: pa.Array) -> Actions:
    """Return the actions in the Arrow `column`. This is the inverse of `convert_to_arrow`."""
    if pa.types.is_struct(column.type):
        return stack_actions(
            {field.name: convert_from_arrow(column.field(field.name)) for field in column.type}
        )
    if pa.types.is_fixed_size_list(column.type):
        flat = convert_from_arrow(column.flatten())
        return flat.reshape(len(column), column.type.list_size, *flat.shape[1:])
    return stack_actions(
        column.to_numpy(zero_copy_only=False) if pa.types.is_primitive(column.type) else column.to_pylist()
    )


def _get_leaves(actions: Actions) -> list[NDArray[Any]]:
    """Return a view of each unstructured array in `actions`."""
    if actions.dtype.names:
        return [leaf for name in actions.dtype.names for leaf in _get_leaves(actions[name])]
    return [actions]


def _build_structured_array(fields: Mapping[str, Actions]) -> Actions:
    if len(lengths := {len(array) for array in fields.values()}) != 1:
        raise BadInput(f"the parts of a dict of actions must be equally long, not {sorted(lengths)}")
    result = np.empty(lengths.pop(), [(name, array.dtype, array.shape[1:]) for name, array in fields.items()])
    for name, array in fields.items():
        result[name] = array
    return result
