"""Parses the actions of frame episodes from table cells."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json

from wormi_ray.data.actions import stack_actions
from wormi_ray.data.formats.literals import parse_literal
from wormi_ray.data.formats.records import ImportedStep
from wormi_ray.utils.errors import BadInput

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def parse_actions(rows: Sequence[ImportedStep]) -> None:
    """Parse the action cells of `rows` in place. They are parsed together, so 1 and 0.5 get one dtype."""
    cells = [
        (row, name) for row in rows for name in ("action", "expert_action") if getattr(row, name) is not None
    ]
    values = [_parse_cell(getattr(row, name)) for row, name in cells]
    for (row, name), value in zip(cells, values, strict=True):
        if (structure := _get_structure(value)) is None or structure != _get_structure(values[0]):
            reason = (
                f", unlike {values[0]!r:.60} in {rows[0].location}"
                if structure
                else ", which is no number, [list, of, numbers] or word"
            )
            raise BadInput(f"{row.location}: {name} is {value!r:.60}{reason}")
    actions = stack_actions(values)
    for (row, name), action in zip(
        cells, actions.astype(np.float32) if actions.dtype.kind == "f" else actions, strict=True
    ):
        setattr(row, name, action)


def _parse_cell(cell: Any) -> Any:
    if isinstance(cell, list | tuple):
        return list(map(_parse_cell, cell))
    if not isinstance(cell, str):
        return cell
    if list_match := re.fullmatch(r"[\[(]([^\[\]()]*)[\])]", cell):  # also NumPy's and Python's formats
        return _parse_cell(re.findall(r"[^\s,]+", list_match[1]))
    if (literal := parse_literal(cell)) is not cell:
        return literal if isinstance(literal, dict) else _parse_cell(literal)
    # "0,1" may be one number with a decimal comma.
    parts = re.split(r"\s*[;|]\s*|,?\s+" + ("|," if "." in cell else ""), cell)
    if len(parts) > 1 and all(map(_NUMBER.fullmatch, parts)):
        return _parse_cell(parts)
    if cell.lower() in ("true", "false"):
        return int(cell.lower() == "true")
    for parse in (int, float, from_json):
        try:
            return parse(cell)
        except ValueError:
            continue
    return cell


def _get_structure(value: Any) -> Any:
    """Return a key that is equal for actions that stack into one array, or None if `value` is no action."""
    if isinstance(value, dict):
        structures = {key: _get_structure(part) for key, part in value.items()}
        return structures if structures and all(structures.values()) else None
    if isinstance(value, list):
        parts = list(map(_get_structure, value))
        return parts if parts and parts[0] and parts.count(parts[0]) == len(parts) else None
    if isinstance(value, int | float):
        return "number" if abs(value) < 2**62 else None
    return "text" if isinstance(value, str) and re.fullmatch(r"[\w +-]+", value) else None
