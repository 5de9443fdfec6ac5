"""The speed of searching a memory, and of planning in one."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import faiss
import numpy as np
import torch
from torch.distributions import Normal, kl_divergence

from benchmarks.speed.measuring import (
    BenchmarkInputs,
    BenchmarkResult,
    check_agreement,
    time_call,
    time_fastest_call,
)
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.search import Memory
from wormi_ray.search.baselines.planet import PlaNet
from wormi_ray.search.config import CemConfig, PlannerConfig
from wormi_ray.search.planners.voting import plan_actions

_EPISODE_LENGTH = 500
_BATCH_SIZE = 1000
_SINGLE_QUERY_COUNT = 40
_HORIZON = 20


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    for row_count in inputs.select_size([10_000, 100_000], [2000]):
        yield from _measure_replay_kl(row_count, has_targets=row_count == 100_000)
    yield from _measure_approximate_search(*inputs.select_size((500_000, 512), (10_000, 32)))
    cem = inputs.select_size(CemConfig(), CemConfig(candidates=4, elites=2))
    yield from _measure_planning(RunDirectory(inputs.search_run), cem)


def generate_latents(row_count: int, latent_dim: int) -> Any:
    """Generate [row_count, latent_dim]: 8-dimensional random walks mapped by a random network, with noise."""
    sample = partial(torch.randn, generator=torch.Generator().manual_seed(row_count))
    states = [sample(row_count // _EPISODE_LENGTH, 8)]
    for _ in range(_EPISODE_LENGTH - 1):
        states.append(0.98 * states[-1] + 0.2 * sample(states[0].shape))
    hidden = (torch.stack(states, 1).flatten(end_dim=1) @ sample(8, 64) / 2).tanh()
    return sample(row_count, latent_dim).addmm_(hidden, sample(64, latent_dim) / 8, beta=0.1).numpy()


def _measure_replay_kl(row_count: int, has_targets: bool) -> Iterator[BenchmarkResult]:
    mean = generate_latents(row_count + _BATCH_SIZE, 128)
    rng = np.random.default_rng(0)
    std = (1e-3 * rng.lognormal(0, 0.3, 128) * rng.lognormal(0, 0.3, mean.shape)).astype(np.float32)
    memory = Memory.from_arrays(mean[:row_count], std[:row_count])
    stored = Normal(torch.tensor(mean[: row_count - 1]), torch.tensor(std[: row_count - 1]))
    stride = _BATCH_SIZE // _SINGLE_QUERY_COUNT
    queries = list(zip(mean[row_count::stride], std[row_count::stride], strict=True))

    def search_with_torch(query: Any) -> int:
        return int(kl_divergence(stored, Normal(*map(torch.tensor, query))).sum(1).argmin())

    def search_memory(query: Any) -> int:
        return memory.nearest(query[0], query[1], 1, "kl").item()

    baseline_seconds, expected_rows = _time_median_call(search_with_torch, queries)
    _time_median_call(search_memory, queries)  # builds the indexes
    single_seconds, single_rows = _time_median_call(search_memory, queries)
    batch_seconds, batch_rows = time_fastest_call(
        partial(memory.nearest, mean[row_count:], std[row_count:], 1, "kl")
    )
    check_agreement(
        single_rows == expected_rows == batch_rows[::stride, 0].tolist(), "Replay-KL found other rows"
    )
    title = f"Exact Replay-KL, {row_count:,} rows of 128"
    baseline_name = "`torch.distributions`, a query at a time"
    yield BenchmarkResult(
        f"{title}, one query",
        baseline_name,
        single_seconds,
        baseline_seconds,
        min_speedup=80 if has_targets else None,
    )
    yield BenchmarkResult(
        f"{title}, each of {_BATCH_SIZE:,}",
        baseline_name,
        batch_seconds / _BATCH_SIZE,
        baseline_seconds,
        min_speedup=1000 if has_targets else None,
    )


def _measure_approximate_search(row_count: int, latent_dim: int) -> Iterator[BenchmarkResult]:
    mean = generate_latents(row_count + 20 * _EPISODE_LENGTH, latent_dim)
    memory = Memory.from_arrays(mean[:row_count])
    queries = mean[row_count::10].copy()
    flat_index = faiss.IndexFlatL2(latent_dim)
    flat_index.add(mean[: row_count - 1])
    build_seconds, _ = time_call(partial(memory.nearest, queries[0]))
    baseline_seconds, (_, expected_rows) = time_fastest_call(partial(flat_index.search, queries, 10))
    batch_seconds, rows = time_fastest_call(partial(memory.nearest, queries, k=10))
    recall = (rows[:, :, None] == expected_rows[:, None]).any(2).mean()
    check_agreement(recall >= 0.95, f"recall is {recall}, expected at least 0.95")
    title = f"The 10 nearest of {row_count:,} rows of {latent_dim}"
    single_seconds = [
        _time_median_call(search, queries[:: len(queries) // _SINGLE_QUERY_COUNT, None])[0]
        for search in (partial(memory.nearest, k=10), partial(flat_index.search, k=10))
    ]
    yield BenchmarkResult(
        f"{title}, one query: {recall:.1%} recall, indexed in {build_seconds:.0f} s",
        "FAISS flat",
        *single_seconds,
        min_speedup=10,
    )
    yield BenchmarkResult(
        f"{title}, each of {len(queries):,}",
        "FAISS flat",
        batch_seconds / len(queries),
        baseline_seconds / len(queries),
        min_speedup=10,
    )


def _measure_planning(run: RunDirectory, cem: CemConfig) -> Iterator[BenchmarkResult]:
    """Time the open-loop planner and PlaNet. Their plans differ, so only the lengths are compared."""
    memories = {name: Memory.open(model.memory_directory) for name, model in run.get_world_models().items()}
    name = min(memories, key=lambda name: abs(len(memories[name]) - 10_000))
    memory = memories[name]
    config = PlannerConfig(kind="open_loop", k=10, horizon=_HORIZON)
    planet = PlaNet.load(run.planets / name, memory, "cpu")
    no_actions = memory.action[:0]
    contexts = [
        memory.latents[[row]] for row in np.linspace(0, len(memory) - 2, _SINGLE_QUERY_COUNT, dtype=int)
    ]
    search_seconds, plans = _time_median_call(
        lambda context: plan_actions(memory, context, no_actions, config), contexts
    )
    cem_seconds, cem_plans = _time_median_call(
        lambda context: planet.plan_actions(context, no_actions, _HORIZON, cem), contexts[:3]
    )
    rollout_seconds, _ = _time_median_call(
        lambda context: planet.predict_latents(
            context[None], no_actions[None], memory.action[None, :_HORIZON]
        ),
        contexts,
    )
    lengths = {len(plan) for plan in plans + cem_plans}
    check_agreement(lengths == {_HORIZON}, f"plan lengths are {lengths}, expected {_HORIZON}")
    title = f"A {_HORIZON}-step plan in {len(memory):,} rows"
    baseline_name = f"Our PlaNet's CEM, {cem.candidates:,} candidates × {cem.iterations}"
    yield BenchmarkResult(title, baseline_name, search_seconds, cem_seconds, min_speedup=100)
    yield BenchmarkResult(title, "One rollout of that PlaNet", search_seconds, rollout_seconds)


def _time_median_call(function: Callable[[Any], Any], arguments: Any) -> tuple[float, list[Any]]:
    seconds, results = zip(*(time_call(partial(function, argument)) for argument in arguments), strict=True)
    return median(seconds), list(results)
