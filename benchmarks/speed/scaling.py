"""How collection and encoding scale from one worker to two, and memory building to ten times the frames."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, check_agreement, time_call
from wormi_ray.cluster.connection import connect
from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.pipeline.collect import collect_episodes
from wormi_ray.pipeline.datasets import EpisodesMetadata, WorldModelDataset
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.search import Memory
from wormi_ray.search.pipeline.encoding import encode_episodes
from wormi_ray.search.pipeline.world_models import MemoryBuilder
from wormi_ray.torch_utils.device import DeviceConfig

_ENVIRONMENT = EnvironmentFactory("wormi_envs:wormi/Atari-v0", {"game": "seaquest"})


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    run = RunDirectory(inputs.search_run)
    episode_count = inputs.select_size(200, 10)
    seconds = {}
    checksums = []
    for worker_count in (1, 2):
        directory = inputs.scratch_directory / f"on-{worker_count}"
        warm_up_directory = inputs.scratch_directory / f"warm-up-{worker_count}"
        with connect(num_cpus=worker_count, num_gpus=0):
            _collect_and_encode(run, warm_up_directory, episode_count // 10)
            *seconds[worker_count], checksum = _collect_and_encode(run, directory, episode_count)
            checksums.append(checksum)
            if worker_count == 2:
                scratch_run = RunDirectory(inputs.scratch_directory / "run")
                build_results = list(
                    _measure_memory_building(run, [warm_up_directory, directory], scratch_run)
                )
    check_agreement(np.allclose(*checksums, rtol=1e-4), "the latents differ between 1 and 2 workers")
    frame_count = FrameDataset(directory).count_steps()
    for stage, serial_seconds, parallel_seconds in zip(
        ("Collecting", "Encoding"), *seconds.values(), strict=True
    ):
        title = f"{stage} {frame_count:,} frames on 2 workers"
        yield BenchmarkResult(title, "1 worker", parallel_seconds, serial_seconds, min_speedup=1.7)
    yield from build_results


def _collect_and_encode(run: RunDirectory, directory: Path, episode_count: int) -> tuple[float, float, Any]:
    """Return the seconds to collect, the seconds to encode, and the sum of the absolute latents."""
    collect_seconds, _ = time_call(
        partial(collect_episodes, _ENVIRONMENT, directory, episode_count, None, None)
    )
    allocator = ResourceAllocator("cpu", run.load_recipe().resources)
    shards = encode_episodes(FrameDataset(directory), run.encoder, "", DeviceConfig("cpu"), allocator)
    encode_seconds, checksum = time_call(
        lambda: sum(np.abs(shard.latents.mean).sum(0, dtype=float) for shard in shards)
    )
    return collect_seconds, encode_seconds, checksum


def _measure_memory_building(
    run: RunDirectory, directories: list[Path], scratch_run: RunDirectory
) -> Iterator[BenchmarkResult]:
    shutil.copytree(run.encoder, scratch_run.encoder)
    recipe = run.load_recipe()
    builder = MemoryBuilder(
        scratch_run, recipe, ResourceAllocator("cpu", recipe.resources), DeviceConfig("cpu")
    )
    measurements = []
    for directory in directories:
        dataset = WorldModelDataset(directory, EpisodesMetadata(), implanted=False)
        seconds, peak_mb = _measure_time_and_peak_memory(
            partial(builder.build_memory, directory.name, dataset)
        )
        memory = Memory.open(scratch_run.get_world_model(directory.name).memory_directory)
        measurements.append((seconds, peak_mb, memory))
    small_seconds, small_peak_mb, small = measurements[0]
    large_seconds, large_peak_mb, large = measurements[1]
    title = f"Building a memory of {len(large):,} frames"
    max_ratio = round(1.1 * len(large) / len(small), 1)
    yield BenchmarkResult(title, f"One of {len(small):,}", large_seconds, small_seconds, max_ratio=max_ratio)
    index_growth_mb = (large.latents.mean.nbytes - small.latents.mean.nbytes) / 1e6
    yield BenchmarkResult(
        f"{title}: peak memory",
        "That one's, and the larger index",
        large_peak_mb,
        small_peak_mb + index_growth_mb,
        "MB",
        max_ratio=1,
    )


def _measure_time_and_peak_memory(function: Callable[[], Any]) -> tuple[float, float]:
    """Return seconds, and the peak megabytes of this process and its children, excluding mapped files."""
    parent = psutil.Process()
    peak_bytes = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(time_call, function)
        while wait([future], 0.2).not_done:
            total_bytes = 0
            for process in [parent, *parent.children(True)]:
                with suppress(psutil.Error):
                    usage = process.memory_info()
                    total_bytes += usage.rss - usage.shared
            peak_bytes = max(peak_bytes, total_bytes)
    return future.result()[0], peak_bytes / 1e6
