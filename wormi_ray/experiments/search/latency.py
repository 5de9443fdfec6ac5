"""The latency of each predictor and planner, excluding frame encoding.

The names `imagining` and `planning` are cache keys of `RunVariant.run_measurement`.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from wormi_ray.data.actions import conform_actions
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.knn.latents import Latents
from wormi_ray.search.agent import MemoryWorldModel
from wormi_ray.search.config import PlannerConfig
from wormi_ray.search.encoders import load_encoder
from wormi_ray.search.pipeline.method import SearchMethod
from wormi_ray.search.prediction_metrics import sample_sequences
from wormi_ray.search.predictors.nearest_neighbor import CONTEXT_FRAME_COUNT
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator

Latencies = dict[str, list[float]]
"""For each predictor or planner, the milliseconds taken at each start."""


def imagining(
    method: SearchMethod, device_config: DeviceConfig, domain: str, horizon: int
) -> ProgressGenerator[Latencies]:
    """Time each predictor's prediction of `horizon` steps in `domain`."""

    def generate_calls(
        model: MemoryWorldModel, context_latents: Latents, past_actions: Any, future_actions: Any
    ) -> Iterator[tuple[str, Callable[[], Any]]]:
        for name, kind in {"search": "filter", "rollout": "rollout", "l2": "l2", "kl": "kl"}.items():
            config = method.recipe.search.model_copy(update={"kind": kind})
            yield (
                name,
                partial(model.predict_latents, context_latents, future_actions[:horizon], horizon, config),
            )
        if model.planet:
            yield (
                "planet",
                partial(
                    model.planet.predict_latents,
                    context_latents[None],
                    past_actions[None],
                    future_actions[None, :horizon],
                ),
            )

    return _time_calls(method, device_config, domain, generate_calls)


def planning(
    method: SearchMethod, device_config: DeviceConfig, domain: str, planners: Mapping[str, PlannerConfig]
) -> ProgressGenerator[Latencies]:
    """Time one plan of each of `planners` in `domain`."""

    def generate_calls(
        model: MemoryWorldModel, context_latents: Latents, past_actions: Any, _: Any
    ) -> Iterator[tuple[str, Callable[[], Any]]]:
        for name, config in planners.items():
            yield name, partial(model.plan_actions, context_latents, list(past_actions), config)

    return _time_calls(method, device_config, domain, generate_calls)


def _time_calls(
    method: SearchMethod,
    device_config: DeviceConfig,
    domain: str,
    generate_calls: Callable[..., Iterator[tuple[str, Any]]],
) -> ProgressGenerator[Latencies]:
    model = method.get_loaders(device_config, 1)[domain]()
    encoder = load_encoder(method.run.encoder)
    episodes = FrameDataset(method.run.held_out / domain)
    config = method.recipe.prediction
    latencies = Latencies()
    calls_by_start = []
    for sample in sample_sequences(episodes, config.horizon, config.starts, method.recipe.seed):
        actions = conform_actions(sample.actions, model.memory.action, len(sample.actions))
        calls_by_start.append(
            dict(
                generate_calls(
                    model,
                    encoder.encode(sample.frames[:CONTEXT_FRAME_COUNT]),
                    actions[: CONTEXT_FRAME_COUNT - 1],
                    actions[CONTEXT_FRAME_COUNT - 1 :],
                )
            )
        )
    for name, call in (item for calls in calls_by_start for item in calls.items()):
        if name.lower() != "planet":
            call()  # warm-up: an index is built on first use
    for calls in calls_by_start:
        for name, call in calls.items():
            start_time = time.perf_counter()
            call()
            latencies.setdefault(name, []).append(1000 * (time.perf_counter() - start_time))
        yield 1
    return latencies
