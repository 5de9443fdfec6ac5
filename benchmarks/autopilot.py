"""Lap lengths in steps of the scripted expert, without noise, on every supported race track.

python benchmarks/autopilot.py [--laps 2]
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import gymnasium as gym
import typer

from wormi_envs.supertuxkart import SuperTuxKartEnv
from wormi_envs.supertuxkart.engine import get_engine
from wormi_ray.cli import output


def run_lap(track: str, seed: int) -> str:
    env = gym.make("wormi/SuperTuxKart-v0", track=track, disable_env_checker=True)
    step_count = 0
    finished = False
    truncated = False
    env.reset(seed=seed)
    while not (finished or truncated):
        _, _, finished, truncated, _ = env.step(env.get_wrapper_attr("expert_action")())
        step_count += 1
    return str(step_count) if finished else "unfinished"


def measure_track(laps: int, track: str) -> list[str]:
    # The expert needs no frames, which take most of the time.
    with patch.object(SuperTuxKartEnv, "_get_frame"):
        return [track, *(run_lap(track, seed) for seed in range(laps))]


def main(laps: int = 2) -> None:
    # The engine can crash after loading many tracks.
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        rows = list(pool.map(partial(measure_track, laps), get_engine("ld", 64).tracks))
    output.print_table(["track", *(f"seed {seed}" for seed in range(laps))], rows)


if __name__ == "__main__":
    typer.run(main)
