"""Scripted demonstrations of Gymnasium's CarRacing.

`python racing.py EPISODES STEPS` writes one .npz file per episode, of at most STEPS steps, to `drives/`.
"""

import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

COAST, RIGHT, LEFT, GAS, BRAKE = range(5)
FIRST_SEED = 1000  # The seed determines the track, and evaluation seeds start at 0.


def select_expert_action(race: Any) -> int:
    """Return the expert's action, from the track and the car's position, which the agent can't observe."""
    car = race.car.hull
    centerline = np.array(race.track)[:, 2:]
    nearest = np.linalg.norm(centerline - car.position, axis=1).argmin()
    right, forward = car.GetLocalPoint(tuple(centerline[(nearest + 4) % len(centerline)]))
    bearing = np.arctan2(right, forward)
    if abs(bearing) > 0.12 and car.linearVelocity.length > 10:
        return RIGHT if bearing > 0 else LEFT
    return GAS if car.linearVelocity.length < 35 else COAST


def record_episode(env: gym.Env, seed: int) -> dict[str, list[Any]]:
    """Record the episode of `seed`, with random steering noise so that it demonstrates recovery."""
    rng = np.random.default_rng(seed)
    done = False
    episode: dict[str, list[Any]] = {
        "observation": [env.reset(seed=seed)[0]],
        "action": [],
        "expert_action": [],
        "reward": [],
    }
    while not done:
        step = len(episode["action"])
        expert_action = select_expert_action(env.unwrapped)
        if step % 4 == 0:
            noise_action = rng.choice([LEFT, RIGHT]) if rng.random() < 0.08 else None
        action = expert_action if noise_action is None else noise_action
        frame, reward, terminated, truncated, _ = env.step(action)
        for column, value in zip(episode.values(), (frame, action, expert_action, reward), strict=True):
            column.append(value)
        done = terminated or truncated
    return episode


if __name__ == "__main__":
    episode_count, max_steps = map(int, sys.argv[1:])
    Path("drives").mkdir(exist_ok=True)
    with gym.make("CarRacing-v3", continuous=False, max_episode_steps=max_steps) as env:
        for seed in range(FIRST_SEED, FIRST_SEED + episode_count):
            np.savez_compressed(f"drives/{seed}.npz", **record_episode(env, seed))
