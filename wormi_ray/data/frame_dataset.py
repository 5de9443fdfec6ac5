"""Frame episodes: each observation is the raw bytes of an RGB image, with its shape in the file metadata."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from wormi_ray.data.actions import Actions, convert_from_arrow, convert_to_arrow
from wormi_ray.data.dataset import EpisodeDataset, get_part_path
from wormi_ray.data.schema import FRAME_SHAPE_KEY, build_file_metadata
from wormi_ray.utils.errors import BadInput

Frames = NDArray[np.uint8]
"""RGB images of shape [..., height, width, 3]."""
FrameTransform = Callable[[Frames], Frames]

_FRAME_BATCH_SIZE = 512


def check_frame(frame: Any) -> Frames:
    """Return `frame` as an array. Raise BadInput unless it is uint8 of shape [height, width, 3]."""
    try:
        array = np.asarray(frame)
    except ValueError as error:
        raise BadInput(f"a frame is one array, not a {type(frame).__name__} of unlike parts") from error
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise BadInput(f"a frame is uint8 of the shape (height, width, 3), not {array.dtype} {array.shape}")
    return array


class FrameWriter:
    """Writes one episode to one Parquet file, in batches of steps."""

    def __init__(self, path: Path, episode: int | str, env: str | None) -> None:
        self._path = path
        self._episode_id = episode
        self._env_id = env
        self._writer: pq.ParquetWriter | None = None
        self._written_step_count = 0

    def write(
        self,
        frames: Frames,
        action: Actions,
        reward: Any,
        expert_action: Actions | None = None,
        **extra_columns: Any,
    ) -> None:
        """Append a step for each row of `action`. `expert_action` defaults to `action`.

        `frames` [step_count, height, width, 3] holds the observation before each action. One additional frame
        is stored as the final observation of the episode.
        """
        step_count = len(action)
        first_step = self._written_step_count
        frame_type = pa.binary(frames[0].size)
        final_frame = frames[step_count].tobytes() if len(frames) > step_count else None
        table = pa.table(
            {
                "episode": [self._episode_id] * step_count,
                "step": np.arange(first_step, first_step + step_count, dtype=np.int32),
                "observation": pa.Array.from_buffers(
                    frame_type, step_count, [None, pa.py_buffer(frames[:step_count].tobytes())]
                ),
                "action": convert_to_arrow(action),
                "reward": np.asarray(reward, np.float32),
                "next_observation": pa.array([None] * (step_count - 1) + [final_frame], frame_type),
                "expert_action": convert_to_arrow(action if expert_action is None else expert_action),
                **extra_columns,
            },
            metadata=build_file_metadata(self._env_id) | {FRAME_SHAPE_KEY: json.dumps(frames.shape[1:])},
        )
        self._writer = self._writer or _open_writer(self._path, table.schema)
        self._writer.write_table(table, row_group_size=_FRAME_BATCH_SIZE)
        self._written_step_count += step_count

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _open_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        use_dictionary=False,
        write_statistics=["episode", "step"],
        write_page_checksum=True,
    )


def view_as_frames(column: pa.Array | pa.ChunkedArray, shape: Sequence[int]) -> Frames:
    """Return the fixed-size binary `column` as an array [row_count, *shape]."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    frame_bytes = array.type.byte_width
    pixels = np.frombuffer(array.buffers()[1], np.uint8, len(array) * frame_bytes, array.offset * frame_bytes)
    return pixels.reshape(-1, *shape)


@dataclass(frozen=True)
class StepColumns:
    """The columns of a `FrameDataset` without the frames, sorted by episode and step."""

    episode: NDArray[Any]
    step: NDArray[np.int64]
    action: Actions
    expert_action: Actions
    reward: NDArray[np.float32]

    def find_rows(self, episode: Sequence[Any], step: NDArray[np.integer]) -> NDArray[np.int64]:
        """Return the row index of each pair (`episode[i]`, `step[i]`)."""
        first_rows = np.searchsorted(self.episode, np.asarray(episode, self.episode.dtype))
        return first_rows + step - self.step[first_rows]

    def insert_final_rows(self, rows: NDArray[np.int64]) -> StepColumns:
        """Return a copy with a row of zero reward after each of `rows`, for its episode's final frame."""
        columns = (np.insert(column, rows + 1, column[rows], axis=0) for column in vars(self).values())
        steps = StepColumns(*columns)
        inserted_rows = rows + 1 + np.arange(len(rows))
        steps.step[inserted_rows] += 1
        steps.reward[inserted_rows] = 0
        return steps


class FrameDataset(EpisodeDataset):
    """An episode dataset whose observations are RGB frames of `shape`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not self.frame_shape:
            raise BadInput(f"{path} holds episodes of text, not of frames")
        self.shape = self.frame_shape

    def load_sorted_steps(self) -> StepColumns:
        """Load all steps without their frames, sorted by episode and step."""
        expert_column = "expert_action" if "expert_action" in self._dataset.schema.names else "action"
        table = self._dataset.to_table(list({"episode", "step", "action", "reward", expert_column}))
        table = table.sort_by([("episode", "ascending"), ("step", "ascending")])
        action = convert_from_arrow(table["action"].combine_chunks())
        expert_action = convert_from_arrow(table[expert_column].combine_chunks())
        reward = table["reward"].to_numpy().astype(np.float32)
        if not np.isfinite(reward).all():
            raise BadInput(f"{self.path}: column reward has empty cells or NaN")
        episode = np.array(table["episode"].to_pylist())
        return StepColumns(episode, table["step"].to_numpy(), action, expert_action, reward)

    def read_frames(
        self, steps: StepColumns, rows: NDArray[np.int64], resize: FrameTransform = np.asarray
    ) -> Frames:
        """Return the frames at `rows` of `steps` after `resize`, with shape [*rows.shape, height, width, 3].

        The dataset is scanned once, and only the resized frames of `rows` stay in memory.
        """
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        resized_shape = resize(np.zeros((1, *self.shape), np.uint8)).shape[1:]
        frames = np.empty((len(unique_rows), *resized_shape), np.uint8)
        for batch in self._iter_batches(["episode", "step", "observation"]):
            batch_rows = steps.find_rows(batch["episode"].to_pylist(), batch["step"].to_numpy())
            if (is_selected := np.isin(batch_rows, unique_rows)).any():
                frames[np.searchsorted(unique_rows, batch_rows[is_selected])] = resize(
                    view_as_frames(batch["observation"], self.shape)[is_selected]
                )
        return frames if np.array_equal(unique_rows, rows) else frames[inverse.reshape(rows.shape)]

    def sample_frames(
        self, count: int, rng: np.random.Generator, resize: FrameTransform = np.asarray
    ) -> Frames:
        """Return up to `count` frames, sampled without replacement, after `resize`."""
        steps = self.load_sorted_steps()
        return self.read_frames(steps, np.sort(rng.permutation(len(steps.step))[:count]), resize)

    def read_final_frames(self, steps: StepColumns) -> tuple[NDArray[np.int64], Frames]:
        """Return the sorted last rows in `steps` of episodes that store a final frame, and those frames."""
        is_last = np.append(steps.episode[1:] != steps.episode[:-1], True)
        frame_by_row: dict[int, Frames] = {}
        if "next_observation" in self._dataset.schema.names:
            for batch in self._iter_batches(
                ["episode", "step", "next_observation"], pc.field("next_observation").is_valid()
            ):
                rows = steps.find_rows(batch["episode"].to_pylist(), batch["step"].to_numpy())
                frames = view_as_frames(batch["next_observation"], self.shape)
                frame_by_row.update(zip(rows[is_last[rows]], frames[is_last[rows]], strict=True))
        last_rows = sorted(frame_by_row)
        return np.array(last_rows, np.int64), np.array([frame_by_row[row] for row in last_rows], np.uint8)

    def copy_episodes(self, episode_ids: Sequence[Any], output_directory: Path) -> None:
        """Write each of `episode_ids` to a separate file in `output_directory`."""
        for index, episode_id in enumerate(episode_ids):
            with _open_writer(get_part_path(output_directory, index), self._dataset.schema) as writer:
                for batch in self.select_episodes([episode_id]).to_batches(
                    batch_size=_FRAME_BATCH_SIZE, batch_readahead=1, fragment_readahead=1
                ):
                    writer.write_batch(batch)

    def _iter_batches(
        self, columns: list[str], row_filter: pc.Expression | None = None
    ) -> Iterator[pa.RecordBatch]:
        batches = self._dataset.to_batches(
            columns, row_filter, _FRAME_BATCH_SIZE, batch_readahead=1, fragment_readahead=1
        )
        return (batch for batch in batches if len(batch))
