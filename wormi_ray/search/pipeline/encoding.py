"""Encoding of frames with Ray Data: shards are read and encoded in parallel, and streamed back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.shards import ShardBatches, map_shards
from wormi_ray.cluster.tasks import set_thread_count
from wormi_ray.data.actions import convert_from_arrow, convert_to_arrow
from wormi_ray.data.frame_dataset import FrameDataset, view_as_frames
from wormi_ray.knn.latents import Latents
from wormi_ray.search.encoders import Encoder, load_encoder
from wormi_ray.torch_utils.device import DeviceConfig

_MIN_FRAMES_PER_SHARD = 2048
_MAX_FRAMES_PER_SHARD = 16_384


@dataclass(frozen=True)
class EncodedShard:
    """The latents of some frames, with the episode id and step number of each."""

    episode: Sequence[Any]
    step: NDArray[np.integer]
    latents: Latents


def encode_episodes(
    episodes: FrameDataset,
    encoder_directory: Path,
    fingerprint: str,
    device_config: DeviceConfig,
    allocator: ResourceAllocator,
) -> Iterator[EncodedShard]:
    """Encode the frames of `episodes`. `fingerprint` is the encoder's key in each worker's cache."""
    step_count = episodes.count_steps()
    slot_count = allocator.count_task_slots()
    shards_per_worker = math.ceil(step_count / slot_count / _MAX_FRAMES_PER_SHARD)
    shard_size = max(step_count / slot_count / shards_per_worker, _MIN_FRAMES_PER_SHARD)
    encode = partial(_encode_shard, encoder_directory, fingerprint, device_config, episodes.shape)
    gpus = allocator.compute_task_resources(slot_count).gpus
    for table in map_shards(encode, episodes.files, ["episode", "step", "observation"], shard_size, gpus):
        arrays = [
            convert_from_arrow(table[name].combine_chunks())
            for name in ("mean", "std")
            if name in table.column_names
        ]
        yield EncodedShard(table["episode"].to_pylist(), table["step"].to_numpy(), Latents(*arrays))


@lru_cache(1)
def _get_encoder(directory: Path, fingerprint: str, device_config: DeviceConfig) -> Encoder:
    return load_encoder(directory, device_config.device)


def _encode_shard(
    directory: Path,
    fingerprint: str,
    device_config: DeviceConfig,
    frame_shape: Sequence[int],
    shard: ShardBatches,
) -> pa.Table:
    set_thread_count(1)
    tables = []
    for _, batch in shard:
        frames = view_as_frames(batch["observation"], frame_shape)
        latents = _get_encoder(directory, fingerprint, device_config).encode(frames)
        arrays = {name: convert_to_arrow(array) for name, array in vars(latents).items() if array is not None}
        tables.append(pa.table({"episode": batch["episode"], "step": batch["step"], **arrays}))
    return pa.concat_tables(tables, promote_options="permissive")
