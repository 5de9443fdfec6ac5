"""The latency of one composed decision."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from benchmarks.speed.decision_peers import MixedBatches, ReasonerAlone, SeparateModels
from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, check_agreement, time_call
from benchmarks.speed.replays import (
    ReplayEpisode,
    Replays,
    decide_episodes,
    get_commands,
    make_uncached_requests,
)
from wormi_ray.implanting.composer.model import Composer
from wormi_ray.torch_utils.device import DeviceConfig


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    replays = Replays(inputs.implanting_run, precision="fp32")
    episodes = replays.record_episodes(inputs.select_size(16, 3), inputs.select_size(6, 2))
    yield from compare_with_generate(replays, episodes)
    yield from compare_with_no_cache(replays, episodes)
    yield _compare_late_with_early(replays, inputs.select_size(4, 1))


def compare_with_generate(replays: Replays, episodes: Sequence[ReplayEpisode]) -> Iterator[BenchmarkResult]:
    """Compare with PEFT's cached `generate`, and with the reasoner alone."""
    composer, directories, device_config = _load_components(replays)
    mixed_batches = MixedBatches(composer, directories, device_config)
    reasoner_alone = ReasonerAlone(composer.metadata.reasoner_source, device_config)

    def generate(batch: Sequence[ReplayEpisode]) -> list[list[str]]:
        mixed_batches.start_episodes(len(batch))
        return [mixed_batches.decide([step.prompt for step in steps]) for steps in zip(*batch, strict=True)]

    def follow(batch: Sequence[ReplayEpisode]) -> None:
        reasoner_alone.start_episodes(len(batch))
        for steps in zip(*batch, strict=True):
            reasoner_alone.follow_commands([step.prompt for step in steps], [step.command for step in steps])

    for label, batches in {
        "1 episode": [[episode] for episode in episodes[:4]],
        f"{len(episodes)} at once": [episodes],
    }.items():
        seconds_per_decision, peft_seconds, reasoner_seconds = (
            _time_per_decision(decide, batches, follows_commands=decide is follow)
            for decide in (partial(decide_episodes, replays.agent), generate, follow)
        )
        workload = f"A composed decision, {label}"
        yield BenchmarkResult(
            workload,
            "PEFT's mixed batches, with cached, constrained `generate`",
            seconds_per_decision,
            peft_seconds,
            min_speedup=2,
        )
        yield BenchmarkResult(
            workload, "Our reasoner alone", seconds_per_decision, reasoner_seconds, max_ratio=1.3
        )


def compare_with_no_cache(replays: Replays, episodes: Sequence[ReplayEpisode]) -> Iterator[BenchmarkResult]:
    """Compare with separate uncached models, on one decision per episode, at varying steps.

    The baseline is not batched, which would only add padding.
    """
    prefixes = [episode[: index % len(episode) + 1] for index, episode in enumerate(episodes)]
    separate_models = SeparateModels(*_load_components(replays))
    expected = [episode[-1].command for episode in prefixes]
    separate_models.decide(prefixes[0][0].prompt)
    baseline_seconds, chosen = time_call(
        lambda: [separate_models.decide(episode[-1].prompt) for episode in prefixes]
    )
    check_agreement(chosen == expected, "the separate models chose other commands")
    for label, batch_size in {"1 episode": 1, f"{len(prefixes)} at once": len(prefixes)}.items():
        requests = make_uncached_requests(prefixes)
        replays.agent.decide([episode[-2] for episode in requests if len(episode) > 1])
        batches = [
            [episode[-1] for episode in requests[start : start + batch_size]]
            for start in range(0, len(prefixes), batch_size)
        ]
        total_seconds = sum(time_call(partial(replays.agent.decide, batch))[0] for batch in batches)
        baseline_name = "K + 1 separate models with no cache, an episode at a time"
        yield BenchmarkResult(
            f"A composed decision, {label}",
            baseline_name,
            total_seconds / len(prefixes),
            baseline_seconds / len(prefixes),
            min_speedup=20,
        )


def _compare_late_with_early(replays: Replays, episode_count: int) -> BenchmarkResult:
    seconds = [
        [
            time_call(partial(replays.agent.decide, [request]))[0]
            for request in replays.record_random_requests(seed, 48)
        ]
        for seed in range(episode_count)
    ]
    early, late = (
        fmean(duration for durations in seconds for duration in durations[step - 4 : step + 3])
        for step in (5, 45)
    )
    return BenchmarkResult("A decision around step 45", "One around step 5", late, early, max_ratio=1.3)


def _load_components(replays: Replays) -> tuple[Composer, dict[str, Any], DeviceConfig]:
    device_config = DeviceConfig(replays.recipe.device, replays.recipe.precision)
    directories = {
        name: world_model.directory for name, world_model in replays.run.get_world_models().items()
    }
    return Composer.load(replays.run.composer).to(device_config.device), directories, device_config


def _time_per_decision(
    decide: Callable[[Sequence[ReplayEpisode]], Any],
    batches: Sequence[Sequence[ReplayEpisode]],
    follows_commands: bool,
) -> float:
    decide([batches[0][0][:2]])
    seconds, chosen = time_call(lambda: [decide(batch) for batch in batches])
    check_agreement(
        follows_commands or chosen == [get_commands(batch) for batch in batches],
        f"{decide} chose other commands",
    )
    return seconds / sum(len(episode) for batch in batches for episode in batch)
