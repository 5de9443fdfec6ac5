"""The cost of a large library: memory per world model, and retrieval time."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import Any

import psutil

from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, check_agreement, time_call
from benchmarks.speed.replays import Replays, decide_episodes
from wormi_ray.cluster.tasks import release_memory
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.implanting.embedder import get_embedder
from wormi_ray.implanting.world_models.providers import LocalWorldModels
from wormi_ray.library.prototypes import Prototypes, compute_wasserstein
from wormi_ray.library.retriever import PrototypeRetriever
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.torch_utils.device import DeviceConfig

_EPISODES_PER_DOMAIN = 24
_MAX_SOURCE_EPISODES = 200


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    replays = Replays(inputs.implanting_run)
    yield _measure_memory(replays, inputs.select_size(40, 4))
    yield _measure_retrieval(replays, inputs.select_size(1000, 20), *inputs.select_size((4, 6), (2, 2)))


def _measure_memory(replays: Replays, extra_count: int) -> BenchmarkResult:
    device_config = DeviceConfig("cpu", replays.recipe.precision)
    world_model = next(iter(replays.run.get_world_models().values()))
    single_megabytes, total_megabytes = (
        _measure_megabytes(
            partial(LocalWorldModels, dict.fromkeys(map(str, range(count)), world_model), device_config)
        )
        for count in (1, 1 + extra_count)
    )
    base_megabytes = _measure_megabytes(partial(ModelRunner, world_model.manifest.base, device_config))
    return BenchmarkResult(
        "Memory for one more world model",
        "A copy of its base",
        (total_megabytes - single_megabytes) / extra_count,
        base_megabytes,
        "MB",
        max_ratio=0.05,
    )


def _measure_megabytes(load: Callable[[], Any]) -> float:
    release_memory()
    rss_before = psutil.Process().memory_info().rss
    loaded = load()
    release_memory()
    rss_growth = psutil.Process().memory_info().rss - rss_before
    del loaded
    return max(rss_growth, 1) / 1e6


def _measure_retrieval(
    replays: Replays, model_count: int, episode_count: int, step_count: int
) -> BenchmarkResult:
    config = replays.recipe.retrieval
    transcript = replays.environment.transcript
    library = _sample_domains(replays, model_count)
    recorded = replays.record_episodes(episode_count, step_count)
    retriever = PrototypeRetriever(library, config)
    seconds = []
    for index, step in enumerate(step for episode in recorded for step in episode):
        observations = step.request.observations
        state = get_embedder(config.embedder).embed_state(
            transcript, observations[0], observations[-1], config.instruction_share
        )
        duration, nearest = time_call(partial(retriever.find_nearest, state))
        seconds.append(duration)
        if not index % 4:
            query = state.reduce_k_center(config.prototypes)
            ranked = sorted(
                (compute_wasserstein(prototypes, query), name) for name, prototypes in library.items()
            )
            check_agreement(
                list(nearest) == [name for _, name in ranked[: config.k]], "brute force finds others"
            )
    decision_seconds, _ = time_call(
        lambda: [decide_episodes(replays.agent, [episode]) for episode in recorded]
    )
    workload = f"Retrieval among {model_count:,} world models"
    return BenchmarkResult(
        workload, "A decision", fmean(seconds), decision_seconds / len(seconds), max_ratio=0.1
    )


def _sample_domains(replays: Replays, count: int) -> dict[str, Prototypes]:
    """Build `count` prototype sets from a few episodes each. Many are similar: the hard case for pruning."""
    config = replays.recipe.retrieval
    transcript = replays.environment.transcript
    rng = random.Random(0)
    domains = []
    for name in replays.recipe.domains:
        dataset = EpisodeDataset(replays.run.episodes / name)
        episodes = dataset.read_episodes(
            dataset.get_episode_ids()[: min(_MAX_SOURCE_EPISODES, count + _EPISODES_PER_DOMAIN)]
        )
        domains.append(
            [
                [text for step in episode for text in transcript.objects(step.observation)]
                for episode in episodes
            ]
        )
    samples = (rng.sample(rng.choice(domains), _EPISODES_PER_DOMAIN) for _ in range(count))
    embedding_sets = (
        get_embedder(config.embedder).embed(text for objects in sample for text in objects)
        for sample in samples
    )
    return {
        str(index): embeddings.reduce_k_center(config.prototypes)
        for index, embeddings in enumerate(embedding_sets)
    }
