"""Episode datasets: a directory of Parquet files with one row per step."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from wormi_ray.data.schema import (
    ENV_KEY,
    SCHEMA,
    build_file_metadata,
    check_no_nulls,
    describe_schema,
    get_frame_shape,
    read_validated_schema,
    set_episode_id_type,
)
from wormi_ray.utils.errors import BadInput

ROWS_PER_FILE = 8192
_EPISODE_BATCH_SIZE = 1024
_WRITE_OPTIONS: dict[str, Any] = {"compression": "zstd", "write_page_checksum": True}
_CHECKSUM_FORMAT = ds.ParquetFileFormat(
    default_fragment_scan_options=ds.ParquetFragmentScanOptions(page_checksum_verification=True)
)


@dataclass(frozen=True)
class Transition:
    """One step of a text episode."""

    observation: str
    action: str
    next_observation: str | None
    is_expert_action: bool
    """False if a noise action replaced the expert's action."""
    admissible_commands: Sequence[str]


Episode = Sequence[Transition]


def write_rows(path: Path, rows: list[dict[str, Any]], env: str | None = None) -> None:
    """Write the text steps `rows` to the Parquet file `path`, with the environment id `env` as metadata."""
    schema = set_episode_id_type(SCHEMA, has_integer_ids=not isinstance(rows[0]["episode"], str))
    table = pa.Table.from_pylist(rows, schema.with_metadata(build_file_metadata(env)))
    pq.write_table(table, path, **_WRITE_OPTIONS)


class EpisodeDataset:
    """The episodes in a directory or a single file. An episode's rows may be in any order and any file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = [path] if path.is_file() else list_parquet_files(path)
        if not self.files:
            raise BadInput(f"{path} holds no Parquet files" if path.exists() else f"{path} does not exist")
        schemas = [read_validated_schema(file) for file in self.files]
        self.frame_shape = get_frame_shape(schemas[0])
        self.schema_description = describe_schema(schemas[0])
        """The types of the observations and actions, for comparisons and messages."""
        for file, schema in zip(self.files, schemas, strict=True):
            if (description := describe_schema(schema)) != self.schema_description:
                raise BadInput(
                    f"{file} has {description}, but {self.files[0].name} has {self.schema_description}"
                )
        has_integer_ids = all(pa.types.is_integer(schema.field("episode").type) for schema in schemas)
        unified_schema = set_episode_id_type(schemas[0] if self.frame_shape else SCHEMA, has_integer_ids)
        self._dataset = ds.dataset(self.files, unified_schema, format=_CHECKSUM_FORMAT)

    def get_episode_ids(self) -> list[Any]:
        """Return the sorted ids of all episodes."""
        return pc.unique(self._dataset.to_table(["episode"])["episode"]).sort().to_pylist()

    def get_start_keys(self) -> dict[Any, tuple[str, int]]:
        """Map the id of each episode that records its task to (task, hash of the first observation)."""
        first_steps = (pc.field("step") == 0) & pc.field("task").is_valid()
        return {
            row["episode"]: (row["task"], hash(row["observation"]))
            for batch in self._dataset.to_batches(["episode", "task", "observation"], filter=first_steps)
            for row in batch.to_pylist()
        }

    def list_tasks(self) -> list[str]:
        """Return the distinct values of the `task` column."""
        if "task" not in self._dataset.schema.names:
            return []
        return pc.unique(self.read_columns(["task"])["task"]).drop_null().to_pylist()

    def read_columns(self, names: Sequence[str]) -> pa.Table:
        """Return the columns `names` of every row."""
        return self._dataset.to_table(list(names))

    def count_steps(self) -> int:
        """Return the number of rows in all files."""
        return int(self._dataset.count_rows())

    def select_episodes(self, episode_ids: Sequence[Any]) -> ds.Dataset:
        """Return a dataset of the rows of `episode_ids`.

        Only the files that contain them are opened, so reading the episodes one by one takes linear time.
        """
        indices = {index for episode_id in episode_ids for index in self._file_indices[episode_id]}
        fragments = [self._fragments[index] for index in sorted(indices)]
        subset = ds.FileSystemDataset(
            fragments, self._dataset.schema, _CHECKSUM_FORMAT, self._dataset.filesystem
        )
        return subset.filter(pc.field("episode").isin(episode_ids))

    @cached_property
    def _fragments(self) -> list[ds.Fragment]:
        return list(self._dataset.get_fragments())

    @cached_property
    def _file_indices(self) -> dict[Any, list[int]]:
        """The indices of the files that contain each episode, by episode id."""
        file_indices = defaultdict(list)
        for index, fragment in enumerate(self._fragments):
            column = fragment.to_table(self._dataset.schema, ["episode"])["episode"]
            for episode_id in pc.unique(column).to_pylist():
                file_indices[episode_id].append(index)
        return file_indices

    def iter_episode_rows(self, episode_ids: Sequence[Any] | None = None) -> Iterator[list[dict[str, Any]]]:
        """Yield the rows of each of `episode_ids` (default: all) in order, with one batch in memory."""
        if episode_ids is None:
            episode_ids = self.get_episode_ids()
        batch_size = 1 if self.frame_shape else _EPISODE_BATCH_SIZE
        for start in range(0, len(episode_ids), batch_size):
            batch_ids = episode_ids[start : start + batch_size]
            table = self.select_episodes(batch_ids).to_table()
            rows = table.sort_by([("episode", "ascending"), ("step", "ascending")]).to_pylist()
            episodes = {key: list(group) for key, group in groupby(rows, itemgetter("episode"))}
            yield from (episodes[episode_id] for episode_id in batch_ids)

    def read_episodes(self, episode_ids: Sequence[Any]) -> Iterator[Episode]:
        """Yield the transitions of each text episode in `episode_ids`."""
        return map(_build_episode, self.iter_episode_rows(episode_ids))

    def copy_episodes(self, episode_ids: Sequence[Any], output_directory: Path) -> None:
        """Write the rows of `episode_ids` to `output_directory`."""
        schema = self._dataset.schema.with_metadata(
            build_file_metadata(min(self.get_env_ids(), default=None))
        )
        with pq.ParquetWriter(get_part_path(output_directory, 0), schema, **_WRITE_OPTIONS) as writer:
            for batch in self.select_episodes(episode_ids).to_batches():
                writer.write_batch(batch, row_group_size=ROWS_PER_FILE)

    def get_env_ids(self) -> set[str]:
        """Return the environment ids in the files' metadata."""
        file_metadata = (pq.read_schema(file).metadata or {} for file in self.files)
        return {metadata[ENV_KEY].decode() for metadata in file_metadata if ENV_KEY in metadata}

    def validate(self) -> None:
        """Raise BadInput for a damaged file, a null in a required column, or a missing or duplicate step."""
        for path, fragment in zip(self.files, self._fragments, strict=True):
            try:
                for batch in fragment.to_batches(self._dataset.schema, batch_size=512, batch_readahead=1):
                    check_no_nulls(batch, path)
            except (OSError, pa.ArrowException) as error:
                raise BadInput(f"{path} is damaged, or holds a value out of range: {error}") from error
        statistics = [("step", name) for name in ("count", "count_distinct", "min", "max")]
        counts = self._dataset.to_table(["episode", "step"]).group_by("episode").aggregate(statistics)
        if not len(counts):
            raise BadInput(f"{self.path} holds no steps")
        for row in counts.to_pylist():
            if not row["step_count"] == row["step_count_distinct"] == row["step_max"] - row["step_min"] + 1:
                raise BadInput(
                    f"{self.path}: episode {row['episode']} has steps that are missing or repeated: "
                    f"expected one row for each step from {row['step_min']} to {row['step_max']}"
                )

    def summarize(self) -> dict[str, Any]:
        """Return the numbers of episodes and steps, and the mean length and return of an episode."""
        table = self._dataset.to_table(["episode", "reward"])
        episode_count = pc.count_distinct(table["episode"]).as_py()
        return {
            "episodes": episode_count,
            "steps": len(table),
            "mean_steps": len(table) / max(episode_count, 1),
            "mean_return": (pc.sum(table["reward"]).as_py() or 0) / max(episode_count, 1),
        }


def get_part_path(directory: Path, index: int) -> Path:
    """Return the path of the Parquet file with `index` in the dataset `directory`."""
    return directory / f"part-{index:08}.parquet"


def list_parquet_files(directory: Path) -> list[Path]:
    """Return the sorted Parquet files below `directory`, skipping names that start with `.` or `_`."""

    def is_hidden(parts: Iterable[str]) -> bool:
        return any(part.startswith((".", "_")) for part in parts)

    files = directory.rglob("*.parquet")
    return sorted(file for file in files if not is_hidden(file.relative_to(directory).parts))


def has_instruction_column(path: Path) -> bool:
    """Return whether a Parquet file at or below `path` has a separate `instruction` column."""
    files = [path] if path.is_file() else list_parquet_files(path)
    return any("instruction" in map(str.lower, pq.read_schema(file).names) for file in files)


def _build_episode(rows: list[dict[str, Any]]) -> Episode:
    next_observations = [row["observation"] for row in rows[1:]] + [rows[-1]["next_observation"]]
    return [
        Transition(
            row["observation"],
            row["action"],
            next_observation,
            is_expert_action=row["expert_action"] in (None, row["action"]),
            admissible_commands=row["admissible_commands"] or (),
        )
        for row, next_observation in zip(rows, next_observations, strict=True)
    ]
