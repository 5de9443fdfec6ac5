"""Speed of the fast engines against the reference engines, on the same games and expert commands."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, check_agreement, time_call
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.rollout.text_collection import collect_demonstration

_GAMES = {
    "ALFWorld": ({"games": "official", "split": "valid_unseen"}, range(0, 134, 17), 1000),
    "VirtualHome": ({"split": "unseen_scenes"}, range(170), 20),
}


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    for name, (args, seeds, target_speedup) in _GAMES.items():
        fast_environment = EnvironmentFactory(f"wormi_envs:wormi/{name}-v0", args | {"engine": "fast"})
        reference_environment = EnvironmentFactory(f"wormi_envs:wormi/{name}-v0", args | {"engine": "stock"})
        with fast_environment.make() as env:
            commands_by_seed = {
                seed: [row["action"] for row in collect_demonstration(env, seed, noise=0.1)]
                for seed in inputs.select_size(seeds, seeds[:1])
            }
        reset_seconds, step_seconds, results = _replay_episodes(fast_environment, commands_by_seed)
        reference_reset_seconds, reference_step_seconds, expected_results = _replay_episodes(
            reference_environment, commands_by_seed
        )
        check_agreement(results == expected_results, f"the engines of {name} differ")
        yield BenchmarkResult(
            f"A step of {name}",
            "The stock engine",
            step_seconds,
            reference_step_seconds,
            min_speedup=target_speedup,
        )
        yield BenchmarkResult(
            f"A reset of {name}", "The stock engine", reset_seconds, reference_reset_seconds, min_speedup=20
        )


def _replay_episodes(
    environment: EnvironmentFactory, commands_by_seed: dict[int, list[str]]
) -> tuple[float, float, list[Any]]:
    """Replay each seed's commands. Return the mean seconds per reset and per step, and all results."""
    total_reset_seconds = 0.0
    total_step_seconds = 0.0
    results = []
    with environment.make() as env:
        env.reset(seed=1)
        for seed, commands in commands_by_seed.items():
            reset_seconds, reset_result = time_call(partial(env.reset, seed=seed))
            step_seconds, step_results = time_call(partial(list, map(env.step, commands)))
            total_reset_seconds += reset_seconds
            total_step_seconds += step_seconds
            results += [
                (*rest, sorted(info["admissible_commands"])) for *rest, info in [reset_result, *step_results]
            ]
    return (
        total_reset_seconds / len(commands_by_seed),
        total_step_seconds / (len(results) - len(commands_by_seed)),
        results,
    )
