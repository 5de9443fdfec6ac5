"""Builds episodes from arrays with one value per step, keyed by canonical column name."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.media_decoding import convert_to_rgb
from wormi_ray.data.formats.records import EpisodeName, ImportedEpisode, ImportedStep
from wormi_ray.utils.errors import BadInput


def build_rows(arrays: Mapping[str, Any], location: str) -> list[ImportedStep]:
    """Return one row per step from `arrays`, keyed by canonical name. A scalar applies to every step."""
    actions = arrays["action"]
    if not (isinstance(actions, list) or np.ndim(actions)) or not len(actions):
        raise BadInput(f"{location} has no steps")
    columns = {}
    for name, values in arrays.items():
        if isinstance(values, np.ndarray) and ("action" not in name or not values.ndim):
            array = values[:, 0] if values.shape[1:] == (1,) else values
            values = array.tolist() if array.ndim else [array.item()] * len(actions)
        if len(values) != len(actions):
            raise BadInput(f"{location} has {len(actions)} actions, but {len(values)} of {name}")
        columns[name] = values
    return [
        ImportedStep.from_cells(f"{location}, row {index}", dict(zip(columns, cells, strict=True)))
        for index, cells in enumerate(zip(*columns.values(), strict=True))
    ]


def build_episode(
    name: EpisodeName, rows: list[ImportedStep], observations: Sequence[Any] | NDArray[Any], location: object
) -> ImportedEpisode:
    """Combine `rows` with `observations`: a text or image before each action, and optionally a final one."""
    if not isinstance(observations[0], str):
        return ImportedEpisode(name, rows, convert_to_rgb(observations, location))
    for row, observation in zip(rows, observations, strict=False):
        row.observation = str(observation)
    for row, observation in zip(rows, islice(observations, 1, None), strict=False):
        row.next_observation = row.next_observation or str(observation)
    return ImportedEpisode(name, rows)


def select_observations(
    observations: Any, step_count: int, columns: ColumnMapping, location: object
) -> tuple[Any, dict[str, Any]]:
    """Return the `observations`, or for a dict the entry that `columns` selects, and the instruction column.

    The second result is `{"instruction": values}` for `build_rows`, or empty.
    """
    is_dict = isinstance(observations, Mapping)
    observation_key = columns.overrides.get("observation")
    for canonical_name, source_name in columns.overrides.items():
        if not (is_dict and canonical_name in ("observation", "instruction") and source_name in observations):
            raise BadInput(
                f"{location} has no {canonical_name}={source_name}: "
                "--column chooses among its observations' keys"
            )
    if not is_dict:
        return observations, {}
    if not observation_key:
        raise BadInput(
            f"{location} observes {', '.join(observations)}: choose one with --column observation=NAME"
        )
    columns.log_unread(observations.keys() - columns.overrides.values(), location)
    instruction_key = columns.overrides.get("instruction")
    instructions = (
        {"instruction": list(observations[instruction_key][:step_count])} if instruction_key else {}
    )
    return observations[observation_key], instructions
