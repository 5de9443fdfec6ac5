"""Reads and writes Minari datasets."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from wormi_ray.data.actions import Actions, convert_to_json, get_action, stack_actions
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.data.formats.arrays import build_episode, build_rows, select_observations
from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.column_names import are_values_valid
from wormi_ray.data.formats.records import ImportedEpisode
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.utils.errors import BadInput

_MINARI_FLAG_NAMES = {"terminated": "terminations", "truncated": "truncations"}
_JSON_COLUMNS = ("expert_action", "admissible_commands", "won", "reward")
_SUCCESS_KEYS = ("won", "is_success", "success")
_REPEATED_KEY = "observation_repeated"
"""Minari needs an observation after the last action. This info key marks a repeat of the previous one."""


def read_minari(data_directory: Path, columns: ColumnMapping) -> Iterator[ImportedEpisode]:
    """Yield the episodes of the Minari dataset in `data_directory`."""
    try:
        if (
            not {"observation_space", "action_space"}
            <= MinariStorage.read_raw_metadata(data_directory).keys()
        ):
            raise ValueError("it doesn't state its spaces, and Minari would run its environment's code")
        dataset = minari.MinariDataset(data_directory)
        if any(
            isinstance(space, spaces.Tuple) for space in (dataset.observation_space, dataset.action_space)
        ):
            raise ValueError("it has a Tuple space, which no agent here reads or plays")
        for episode in dataset.iterate_episodes():
            yield _convert_episode(episode, columns, f"{data_directory}, episode {episode.id}")
    except BadInput:
        raise
    except (AssertionError, KeyError, MemoryError, OSError, ValueError) as error:
        raise BadInput(f"can't read the Minari dataset {data_directory}: {error}") from error


def _convert_episode(episode: Any, columns: ColumnMapping, location: str) -> ImportedEpisode:
    infos = episode.infos or {}
    step_count = len(episode.rewards)
    arrays = {column: getattr(episode, minari_name) for column, minari_name in _MINARI_FLAG_NAMES.items()}
    arrays |= {"action": stack_actions(episode.actions), "reward": episode.rewards}
    if _REPEATED_KEY in infos:
        arrays |= {
            name: list(map(json.loads, infos[name][:step_count])) for name in _JSON_COLUMNS if name in infos
        }
    else:
        success_key = next(
            (key for key in _SUCCESS_KEYS if are_values_valid("won", np.ravel(infos.get(key, [])))), None
        )
        if success_key:
            arrays["won"] = [None] * (step_count - 1) + np.ravel(infos[success_key])[-1:].tolist()
        columns.log_unread((f"infos[{name}]" for name in infos if name != success_key), location)
    observations, instructions = select_observations(episode.observations, step_count, columns, location)
    observation_count = step_count if any(infos.get(_REPEATED_KEY, ())) else step_count + 1
    rows = build_rows(arrays | instructions, location)
    return build_episode(int(episode.id), rows, observations[:observation_count], location)


def write_minari(episodes: EpisodeDataset, output_directory: Path, advance: Callable[[int], None]) -> None:
    """Write `episodes` to `output_directory` as a Minari dataset, and call `advance(1)` after each episode.

    Frames are stored losslessly, unlike Minari's default.
    """
    observation_space: spaces.Space[Any]
    if episodes.frame_shape:
        frames = FrameDataset(episodes.path)
        observation_space = spaces.Box(0, 255, frames.shape, np.uint8)
        action_space = _infer_action_space(frames.load_sorted_steps().action)
        episode_rows = _iter_frame_episodes(frames)
    else:
        names = ("observation", "action", "next_observation")
        episode_rows = episodes.iter_episode_rows()
        action_space = _infer_text_space(
            row[name] or "" for rows in episodes.iter_episode_rows() for row in rows for name in names
        )
        observation_space = action_space
    storage = MinariStorage.new(
        output_directory / "data", observation_space, action_space, jpeg_encoding=False
    )
    name = re.sub(r"[^\w-]", "_", output_directory.name)
    name += "" if re.search(r"-v\d+$", name) else "-v0"
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})

    def iter_buffers() -> Iterator[EpisodeBuffer]:
        for rows in episode_rows:
            yield _build_buffer(rows, action_space)
            advance(1)

    try:
        # Use a single call, since every call counts all the episodes in the file.
        storage.update_episodes(iter_buffers())
    except (TypeError, ValueError) as error:
        raise BadInput(f"Minari can't store {episodes.path}: {error}") from error


def _iter_frame_episodes(episodes: FrameDataset) -> Iterator[list[dict[str, Any]]]:
    steps = episodes.load_sorted_steps()
    indices = iter(range(len(steps.step)))
    for rows in episodes.iter_episode_rows():
        for row, index in zip(rows, indices, strict=False):
            row |= {"action": steps.action[index], "expert_action": get_action(steps.expert_action, index)}
            for name in ("observation", "next_observation"):
                row[name] = row.get(name) and np.frombuffer(row[name], np.uint8).reshape(episodes.shape)
        yield rows


def _build_buffer(rows: list[dict[str, Any]], action_space: spaces.Space[Any]) -> EpisodeBuffer:
    final_observation = rows[-1]["next_observation"]
    flags = {
        minari_name: [bool(row.get(column)) for row in rows]
        for column, minari_name in _MINARI_FLAG_NAMES.items()
    }
    flags["truncations"][-1] |= not flags["terminations"][-1]  # Minari's episodes end in one of the two
    infos: dict[str, Any] = {
        name: [json.dumps(convert_to_json(row.get(name))) for row in [*rows, {}]] for name in _JSON_COLUMNS
    }
    return EpisodeBuffer(
        observations=[
            *(row["observation"] for row in rows),
            rows[-1]["observation"] if final_observation is None else final_observation,
        ],
        actions=_split_by_space(stack_actions([row["action"] for row in rows]), action_space),
        rewards=[row["reward"] or 0.0 for row in rows],
        terminations=flags["terminations"],
        truncations=flags["truncations"],
        infos=infos | {_REPEATED_KEY: [False] * len(rows) + [final_observation is None]},
    )


def _split_by_space(actions: Actions, space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _split_by_space(actions[name], part) for name, part in space.items()}
    return actions.tolist() if isinstance(space, spaces.Text) else actions.astype(space.dtype)


def _infer_text_space(texts: Iterable[str]) -> spaces.Text:
    characters = set[str]()
    max_length = 1
    for text in texts:
        characters.update(text)
        max_length = max(max_length, len(text))
    return spaces.Text(max_length, min_length=0, charset="".join(sorted(characters)))


def _infer_action_space(actions: Actions) -> spaces.Space[Any]:
    """Return the smallest space that contains `actions`, since episodes do not store their action space."""
    if actions.dtype.names:
        return spaces.Dict({name: _infer_action_space(actions[name]) for name in actions.dtype.names})
    if actions.dtype.kind == "U":
        return _infer_text_space(actions.ravel().tolist())
    if actions.ndim == 1 and actions.dtype.kind != "f":
        start = min(int(actions.min()), 0)
        return spaces.Discrete(int(actions.max()) + 1 - start, start=start)
    dtype: Any = np.int8 if actions.dtype == bool else actions.dtype.type
    return spaces.Box(np.array(actions.min(0), dtype), np.array(actions.max(0), dtype), dtype=dtype)
