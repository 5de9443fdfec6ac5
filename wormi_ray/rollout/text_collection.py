"""Collects text demonstrations from a scripted expert, with noise actions to demonstrate recovery."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wormi_ray.data.dataset import write_rows
from wormi_ray.rollout.environment import EnvironmentFactory, reset_env
from wormi_ray.utils.progress import ProgressGenerator

_NOISE_REPEAT_PROBABILITY = 0.4


def _sample_noise_action(
    admissible_commands: Sequence[str], previous_commands: Collection[str], rng: np.random.Generator
) -> str:
    """Sample an admissible command. Half repeat a previous one, since cloned policies tend to loop."""
    repeats = [command for command in admissible_commands if command in previous_commands]
    choices = repeats if repeats and rng.random() < 0.5 else admissible_commands
    return choices[int(rng.integers(len(choices)))]


def collect_demonstration(env: Any, seed: int, noise: float) -> list[dict[str, Any]]:
    """Return the rows of the episode `seed`. `noise` is the probability of a noise action at a step."""
    rng = np.random.default_rng(seed)
    rows: list[dict[str, Any]] = []
    observation, info = reset_env(env, seed)
    task = info.get("task_id")
    terminated = False
    truncated = False
    while not (terminated or truncated):
        admissible_commands = info.get("admissible_commands", [])
        expert_action = env.get_wrapper_attr("expert_action")()
        action = expert_action
        is_off_policy = bool(rows) and rows[-1]["action"] != rows[-1]["expert_action"]
        if admissible_commands and rng.random() < (_NOISE_REPEAT_PROBABILITY if is_off_policy else noise):
            action = _sample_noise_action(admissible_commands, {row["action"] for row in rows}, rng)
        next_observation, reward, terminated, truncated, info = env.step(action)
        row = {
            "episode": seed,
            "task": task,
            "step": len(rows),
            "observation": observation,
            "action": action,
            "reward": reward,
            "next_observation": next_observation,
            "terminated": terminated,
            "truncated": truncated,
            "expert_action": expert_action,
            "admissible_commands": admissible_commands,
            "won": info.get("won") if terminated or truncated else None,
        }
        rows.append(row)
        observation = next_observation
    # A noise action may be irreversible, and the steps after it are useless for training.
    if noise and not info.get("won", True):
        return collect_demonstration(env, seed, noise=0)
    return rows


def collect_text_shard(
    environment: EnvironmentFactory, seeds: Sequence[int], noise: float, get_shard_path: Callable[[int], Path]
) -> ProgressGenerator[None]:
    """Write the episodes of `seeds` to `get_shard_path(seeds[0])`. Progress is counted in episodes."""
    with environment.make() as env:
        write_rows(
            get_shard_path(seeds[0]),
            [row for seed in seeds for row in collect_demonstration(env, seed, noise)],
            environment.name,
        )
    yield len(seeds)
