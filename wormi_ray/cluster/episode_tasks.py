"""Runs episodes as Ray tasks. A simulator that crashes or hangs fails only its current episode."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from wormi_ray.cluster.resources import ResourceRequest
from wormi_ray.cluster.tasks import TaskFailure, run_tasks
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator, log_message

_TIMEOUT_VARIABLE = "WORMI_SIMULATOR_SECONDS"
_MAX_RETRY_GROUPS = 16


def run_episode_tasks[Result](
    title: str,
    job: Callable[[EnvironmentFactory, Sequence[int]], ProgressGenerator[Result]],
    env_factory: EnvironmentFactory,
    seed_groups: Sequence[Sequence[int]],
    resources: ResourceRequest | None = None,
    bundle: PlacementGroupSchedulingStrategy | None = None,
) -> tuple[list[Result], dict[int, str]]:
    """Run `job` in one task for each of `seed_groups`. Return the results, and each failed seed's cause.

    A dead worker cannot report which seed killed it, so a failed group is split and retried. A seed counts
    as failed once it fails alone on a retry. `title`, `resources` and `bundle` are passed to `run_tasks`.
    """
    timeout_seconds = _read_timeout_seconds()
    env_factory = replace(env_factory, timeout_seconds=timeout_seconds)
    episode_count = sum(map(len, seed_groups))
    results: list[Result] = []
    failed_seeds: dict[int, str] = {}
    is_retry = False
    while seed_groups:
        jobs = [partial(job, env_factory, group) for group in seed_groups]
        outputs = run_tasks(title, sum(map(len, seed_groups)), jobs, resources, bundle, retry=False)
        failed_groups = []
        for group, output in zip(seed_groups, outputs, strict=True):
            if not isinstance(output, TaskFailure):
                results.append(output)
                continue
            cause = (
                output.cause
                or f"it crashed, or did not respond within {timeout_seconds} s ({_TIMEOUT_VARIABLE})"
            )
            if is_retry and len(group) == 1:
                failed_seeds[group[0]] = cause
                log_message(f"{env_factory.id} failed in the episode with seed {group[0]}: {cause}")
            else:
                failed_groups.append(group)
        failure_count = len(failed_seeds) + len(failed_groups)
        if is_retry and (len(failed_seeds) == episode_count or failure_count > max(3, episode_count // 10)):
            raise OSError(
                f"{env_factory.id} failed in at least {failure_count} of {episode_count} episodes: {cause}"
            )
        if failed_groups:
            retry_count = sum(map(len, failed_groups))
            log_message(f"{env_factory.id} failed: {cause}. Retrying {retry_count} episodes separately")
        seed_groups = [
            subgroup
            for group in failed_groups
            for subgroup in split_seeds(group, math.ceil(len(group) / _MAX_RETRY_GROUPS))
        ]
        is_retry = True
    return results, failed_seeds


def split_seeds(seeds: Sequence[int], group_size: int) -> list[Sequence[int]]:
    """Split `seeds` into consecutive groups of at most `group_size`."""
    return [seeds[start : start + group_size] for start in range(0, len(seeds), group_size)]


def _read_timeout_seconds() -> int:
    seconds = os.environ.get(_TIMEOUT_VARIABLE) or "60"
    if not (seconds.isdecimal() and 0 < int(seconds) < 2**31):
        raise BadInput(f"{_TIMEOUT_VARIABLE} must be a positive integer below 2**31, not {seconds!r}")
    return int(seconds)
