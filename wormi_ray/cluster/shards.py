"""Maps a function over Parquet files with Ray Data, in shards of whole row groups.

`read_parquet` would start actors just to read the footers, which takes seconds, and would assign all of a
small dataset to one worker.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import ray

from wormi_ray.cluster.connection import silence_ray_data
from wormi_ray.cluster.tasks import translate_ray_errors

ShardBatches = Iterator[tuple[Path, pa.RecordBatch]]
"""The record batches of one shard, each with its source file."""
_READ_BATCH_SIZE = 512


def map_shards(
    process_shard: Callable[[ShardBatches], pa.Table],
    files: Sequence[Path],
    columns: list[str],
    rows_per_shard: float,
    gpus: float = 0,
) -> Iterator[pa.Table]:
    """Apply `process_shard` to `columns` of `files`, and yield the non-empty results in row order.

    A shard has about `rows_per_shard` rows, and its task reserves `gpus` GPUs.
    """
    row_groups_by_shard: dict[int, dict[Path, list[int]]] = defaultdict(lambda: defaultdict(list))
    row_offset = 0
    for file in files:
        footer = pq.read_metadata(file)
        for row_group in range(footer.num_row_groups):
            if row_count := footer.row_group(row_group).num_rows:
                row_groups_by_shard[int(row_offset / rows_per_shard)][file.resolve()].append(row_group)
                row_offset += row_count
    shards = [dict(shard) for shard in row_groups_by_shard.values()]

    def read_batches(shard_indices: Sequence[int]) -> ShardBatches:
        for file, row_groups in (item for index in shard_indices for item in shards[index].items()):
            with pq.ParquetFile(file, page_checksum_verification=True) as reader:
                for batch in reader.iter_batches(_READ_BATCH_SIZE, row_groups, columns, use_threads=False):
                    yield file, batch

    def process_block(block: Any) -> pa.Table:
        return process_shard(read_batches(block["id"]))

    silence_ray_data()
    index_dataset = ray.data.range(len(shards), override_num_blocks=len(shards))
    index_dataset.context.execution_options.preserve_order = True
    results: Any = index_dataset.map_batches(process_block, batch_size=1, num_gpus=gpus or None)
    with translate_ray_errors():
        yield from filter(len, results.iter_batches(batch_size=None, batch_format="pyarrow"))
