"""Each method's latency and memory per decision (table A.8)."""

import gc
import time
from collections.abc import Iterator
from typing import Any

import torch

from wormi_ray.cluster.tasks import release_memory
from wormi_ray.experiments.cells import Estimate, TableCell, estimate_mean
from wormi_ray.experiments.implanting.common import BASELINES, build_method_variant
from wormi_ray.experiments.variants import ExperimentContext
from wormi_ray.implanting.embedder import get_embedder
from wormi_ray.pipeline.environments import get_checked_environment
from wormi_ray.pipeline.method import Method
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.rollout.text_collection import collect_demonstration
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator

_EPISODE_COUNT = 20
_PUBLISHED_BASELINES = {
    "ZSP": (298, 21877),
    "LLM+FT": (298, 21877),
    "LLM-Planner": (401, 21877),
    "SayCanPay": (609, 46230),
}
_COMPOSED_ROWS = {
    "WorMI, K = 2, N = 4": ({"retrieval.k": 2, "retrieval.n": 4}, (339, 30020)),
    "WorMI, K = 2, N = 6": ({"retrieval.k": 2}, (348, 33445)),
    "WorMI, K = 3, N = 6": ({}, (385, 33445)),
    "WorMI-P, K = 3, N = 6": ({"retrieval.prototypes": 10**6}, (811, None)),
}


def measure_resource_usage(context: ExperimentContext) -> Iterator[TableCell]:
    """Each method decides at every step of the same 20 scripted episodes of VirtualHome's unseen tasks, one
    at a time. Memory is the tensors held at the end, caches too. The paper's figures are of an 11B reasoner
    on a GPU.
    """
    variant = context.build_variant("virtualhome-cpu")
    episode_count = len(context.limit_for_scale(range(_EPISODE_COUNT)))
    rows: dict[str, Any] = {
        row: (build_method_variant(variant, row), _PUBLISHED_BASELINES[row])
        for row in context.limit_for_scale(list(BASELINES))
    }
    rows |= {
        row: (variant.derive_variant(overrides), published_values)
        for row, (overrides, published_values) in context.limit_for_scale(list(_COMPOSED_ROWS.items()))
    }
    for row, (row_variant, (published_milliseconds, published_mebibytes)) in rows.items():
        latencies, allocated_mebibytes = row_variant.run_measurement(
            f"Timing {row}", episode_count, _cost, episode_count
        )
        estimates = {
            "ms": estimate_mean(latencies, published_milliseconds),
            "MiB": Estimate(value=allocated_mebibytes, published=published_mebibytes),
        }
        yield TableCell(
            table="Time and memory", row=row, column="a decision", figures=estimates, samples=len(latencies)
        )


def _cost(
    method: Method, device_config: DeviceConfig, episode_count: int
) -> ProgressGenerator[tuple[list[float], float]]:
    """Return the milliseconds of each decision and the MiB of live tensors. Its name is a cache key."""
    get_embedder.cache_clear()  # exclude an embedder that an earlier job loaded in this worker
    agent = method.load_agent(device_config)
    latencies = []
    with get_checked_environment(method.recipe, method.recipe.get_split_args("unseen_tasks")).make() as env:
        for seed in range(episode_count):
            steps = collect_demonstration(env, seed, noise=0)
            for index, step in enumerate(steps):
                observations = [previous["observation"] for previous in steps[: index + 1]]
                request = DecisionRequest(
                    observations,
                    [previous["action"] for previous in steps[:index]],
                    step["admissible_commands"],
                    episode=seed,
                )
                start_time = time.perf_counter()
                agent.decide([request])
                latencies.append(1000 * (time.perf_counter() - start_time))
            yield 1
    return latencies, _measure_tensor_mebibytes()


def _measure_tensor_mebibytes() -> float:
    release_memory()
    storages = (
        tensor.untyped_storage() for tensor in gc.get_objects() if issubclass(type(tensor), torch.Tensor)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 2**20
