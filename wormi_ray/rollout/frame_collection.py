"""Collects frame episodes with an environment's scripted expert plus noise, or with random actions."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from wormi_ray.data.actions import stack_actions
from wormi_ray.data.frame_dataset import FrameWriter
from wormi_ray.rollout.environment import EnvironmentFactory, reset_env
from wormi_ray.utils.progress import ProgressGenerator

_NOISE_REPEAT_PROBABILITY = 0.6
_STEP_BATCH_SIZE = 512


def _record_episode(env: Any, seed: int, noise: float, writer: FrameWriter) -> None:
    """Run the episode `seed` and write it to `writer`.

    With probability `noise`, a random action replaces the expert's. It repeats for a few steps, since a
    single step has little effect.
    """
    rng = np.random.default_rng([seed, 1])
    env.action_space.seed(seed)
    expert = env.get_wrapper_attr("expert_action") if env.has_wrapper_attr("expert_action") else None
    frame, _ = reset_env(env, seed)
    frames = [frame]
    steps = []
    noise_action = None
    is_done = False
    while not is_done:
        if noise_action is None or rng.random() > _NOISE_REPEAT_PROBABILITY:
            noise_action = env.action_space.sample() if not expert or rng.random() < noise else None
        expert_action = expert() if expert else noise_action
        action = expert_action if noise_action is None else noise_action
        frame, reward, terminated, truncated, _ = env.step(action)
        frames.append(frame)
        steps.append((action, expert_action, reward, terminated, truncated))
        is_done = terminated or truncated
        if is_done or len(steps) == _STEP_BATCH_SIZE:
            actions, expert_actions, rewards, terminations, truncations = zip(*steps, strict=True)
            all_actions = stack_actions([*actions, *expert_actions])  # one array gives both the same dtype
            writer.write(
                np.stack(frames if is_done else frames[:-1]),
                all_actions[: len(steps)],
                rewards,
                all_actions[len(steps) :],
                terminated=terminations,
                truncated=truncations,
            )
            frames = frames[-1:]
            steps = []


def collect_frame_shard(
    environment: EnvironmentFactory, seeds: Sequence[int], noise: float, get_shard_path: Callable[[int], Path]
) -> ProgressGenerator[None]:
    """Write the episode of each of `seeds` to `get_shard_path(seed)`. Progress is counted in episodes."""
    with environment.make() as env:
        for seed in seeds:
            with closing(FrameWriter(get_shard_path(seed), seed, environment.name)) as writer:
                _record_episode(env, seed, noise, writer)
            yield 1
