"""Reads episodes from a `.npz` file with an array for each column."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from wormi_ray.data.formats.arrays import build_episode, build_rows
from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.dreamer import Layout, apply_discount, detect_layout, is_one_hot, remove_padding
from wormi_ray.data.formats.media_decoding import is_image_path, read_image
from wormi_ray.data.formats.records import EpisodeName, ImportedEpisode, ImportedStep, group_episodes
from wormi_ray.utils.errors import BadInput

MAX_BYTES = 4 * 2**30


def load_npz(file: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of `file`. An array of objects is never unpickled: an empty one replaces it."""
    try:
        with ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(
                    f"it unpacks to more than {MAX_BYTES >> 30} GiB: split it, and import the directory"
                )
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): _load_array(archive, name) for name in names}
    except (BadZipFile, EOFError, MemoryError, ValueError, zlib.error) as error:
        raise BadInput(f"can't read {file}: {error}") from error


def _load_array(archive: ZipFile, name: str) -> NDArray[Any]:
    npy = np.lib.format
    with archive.open(name) as stream:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        *_, dtype = read_header(stream)
        if dtype.hasobject:
            return np.empty(0, object)
        stream.seek(0)
        array = npy.read_array(stream)
    return np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def read_npz(
    file: Path, columns: ColumnMapping, prefix: str, image_root: Path | None = None
) -> Iterator[ImportedEpisode]:
    """Yield the episodes of `file`. The images that it names lie under `image_root`, or beside it."""
    stored = _expand_imitation_indices(load_npz(file), file)
    matches = columns.match_columns(_select_samples(stored, columns), str(file))
    arrays: dict[str, Any] = {column: _join_arrays(stored, names, file) for column, names in matches.items()}
    # Beside images, Dreamer's `observation` is a state vector.
    names = [name for name in ("observation", "frame", "next_observation") if name in arrays]
    if not names:
        raise BadInput(f"{file} has no array observation: name it with --column observation=NAME")
    observation_column = next(
        (name for name in names if arrays[name].ndim > 2 or arrays[name].dtype.kind == "U"), names[0]
    )
    observations = np.atleast_1d(arrays.pop(observation_column))
    if observations.ndim == 5 and observations.shape[1] == 1:  # a vector of one environment
        observations = observations[:, 0]
        arrays = {
            name: array[:, 0] if array.ndim > 1 and array.shape[1] == 1 else array
            for name, array in arrays.items()
        }
    next_observations = arrays.get("next_observation")
    arrays = {name: array for name, array in arrays.items() if name not in names}
    if arrays["action"].shape[1:] == (1,) and arrays["action"].dtype.kind in "iu":
        arrays["action"] = arrays["action"][:, 0]
    if next_observations is not None and next_observations.shape != observations.shape:
        raise BadInput(
            f"{file} has observations of the shape {observations.shape}, "
            f"but next observations of {next_observations.shape}"
        )
    if next_observations is not None and observations.dtype.kind == "U":
        arrays |= {"observation": observations, "next_observation": next_observations}
    elif next_observations is not None and "episode" not in arrays:
        discontinuities = (
            not np.array_equal(*pair) for pair in zip(next_observations, observations[1:], strict=False)
        )
        arrays.setdefault("begins", [True, *discontinuities])
    rows = build_rows(arrays, str(file))
    episodes = group_episodes(rows, prefix)
    has_final_observations = len(observations) == len(rows) + len(episodes) and next_observations is None
    if len(observations) != len(rows) and not has_final_observations:
        raise BadInput(
            f"{file} has {len(rows)} actions in {len(episodes)} episodes, "
            f"but observations of the shape {observations.shape}"
        )
    layout = Layout.STEPS
    if observation_column == "next_observation" and not has_final_observations:
        layout = Layout.ACTION_BEFORE
    elif next_observations is None and not has_final_observations:
        layout = detect_layout(
            stored,
            list(episodes.values()),
            matches[observation_column][0],
            observation_column in columns.overrides,
            file,
        )
    indices = _index_observations(rows, episodes, has_final_observations, file)
    if layout is not Layout.STEPS:
        episodes = _convert_padded_episodes(episodes, layout, indices, stored.get("discount"))
    for name, episode_rows in episodes.items():
        selected = observations[indices[name]]
        if next_observations is not None:
            selected = np.concatenate([selected, next_observations[indices[name][-1:]]])
        if selected.dtype.kind == "U" and all(map(is_image_path, selected)):
            paths = [_find_image(str(path), image_root or file.parent, file) for path in selected]
            yield ImportedEpisode(name, episode_rows, map(read_image, paths))
        else:
            yield build_episode(name, episode_rows, selected, file)


def _expand_imitation_indices(arrays: dict[str, NDArray[Any]], file: Path) -> dict[str, NDArray[Any]]:
    """Turn `imitation`'s split points, `indices`, and each episode's `terminal` into flags of steps."""
    if not ({"indices", "terminal", "acts"} <= arrays.keys() and arrays["acts"].size):
        return arrays
    step_count = len(np.atleast_1d(arrays["acts"]))
    bounds = np.concatenate([[0], arrays.pop("indices").ravel(), [step_count]]).astype(np.int64)
    terminal = arrays.pop("terminal").ravel()
    if len(terminal) != len(bounds) - 1 or (np.diff(bounds) < 1).any():
        raise BadInput(
            f"{file}: indices is {bounds[1:-1].tolist()!r:.60}, expected {len(terminal) - 1} increasing "
            f"split points below {step_count}, one fewer than terminal has"
        )
    terminated = np.zeros(step_count, bool)
    terminated[bounds[1:] - 1] = terminal
    return arrays | {"begins": np.isin(np.arange(step_count), bounds), "terminated": terminated}


def _select_samples(arrays: Mapping[str, NDArray[Any]], columns: ColumnMapping) -> dict[str, NDArray[Any]]:
    """Return `arrays`, with those shorter than the actions emptied, so that no fallback alias reads them."""
    action_names = columns.find_candidates(tuple(arrays)).get("action")
    step_count = len(np.atleast_1d(arrays[action_names[0]])) if action_names else 0
    return {
        name: np.empty(0) if array.ndim and len(array) < step_count else array
        for name, array in arrays.items()
    }


def _join_arrays(stored: Mapping[str, NDArray[Any]], names: Sequence[str], file: Path) -> NDArray[Any]:
    for name in names:
        if stored[name].dtype.hasobject:
            raise BadInput(
                f"{file}: {name} holds pickled Python objects, which aren't read: save a plain array"
            )
    try:
        return stored[names[0]] if len(names) == 1 else np.column_stack([stored[name] for name in names])
    except ValueError as error:
        raise BadInput(f"{file}: {' and '.join(names)} aren't equally long") from error


def _index_observations(
    rows: Sequence[ImportedStep],
    episodes: Mapping[EpisodeName, list[ImportedStep]],
    has_final_observations: bool,
    file: Path,
) -> dict[EpisodeName, list[int]]:
    """Return the indices of each episode's observations. With final observations, each has one extra."""
    row_indices = {row.location: index for index, row in enumerate(rows)}
    indices = {
        name: [row_indices[row.location] for row in episode_rows] for name, episode_rows in episodes.items()
    }
    if has_final_observations:
        for offset, (name, positions) in enumerate(indices.items()):
            if positions != list(range(positions[0], positions[0] + len(positions))):
                raise BadInput(f"{file} has each episode's last observation, so its rows must be in order")
            indices[name] = list(range(positions[0] + offset, positions[-1] + offset + 2))
    return indices


def _convert_padded_episodes(
    episodes: Mapping[EpisodeName, list[ImportedStep]],
    layout: Layout,
    indices: Mapping[EpisodeName, list[int]],
    discount: NDArray[Any] | None,
) -> dict[EpisodeName, list[ImportedStep]]:
    """Return the steps of `episodes` without padding, and with one-hot actions as their indices."""
    converted = {name: remove_padding(rows, layout) for name, rows in episodes.items() if len(rows) > 1}
    steps = [step for episode_rows in converted.values() for step in episode_rows]
    if is_one_hot([step.action for step in steps]):
        for step in steps:
            step.action = np.argmax(step.action)
    if (
        layout is Layout.ACTION_BEFORE
        and discount is not None
        and discount.size == sum(map(len, indices.values()))
    ):
        for name, episode_rows in converted.items():
            if episode_rows[-1].is_last is None:
                apply_discount(episode_rows[-1], discount.ravel()[indices[name][-1]])
    return converted


def _find_image(path: str, root: Path, file: Path) -> Path:
    """Return the image under `root` that ends with most of `path`, which is the recording machine's."""
    parts = [part for part in re.split(r"[\\/]", path) if part not in ("", ".", "..")]
    for start in range(len(parts)):
        if (image := root.joinpath(*parts[start:])).is_file():
            return image
    raise BadInput(f"{file} names the image {path!r}, which is not under {root}")
