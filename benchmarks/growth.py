"""Measure how the duration of each command grows with ten times the data."""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.pipeline.run_directory import RunDirectory

STEPS_PER_EPISODE = {"text": 10, "frames": 100}
BASE_STEP_COUNTS = {"text": 20_000, "frames": 4_000}


def write_source(modality: str, run: RunDirectory, step_count: int, directory: Path) -> Path:
    """Write `step_count` steps, resampled from the episodes of `run`, in an importable format."""
    rng = np.random.default_rng(0)
    episode_length = STEPS_PER_EPISODE[modality]
    source_directory = next(run.episodes.iterdir())
    if modality == "text":
        rows = pd.read_parquet(source_directory, columns=["observation", "action"]).sample(
            step_count, replace=True, random_state=rng
        )
        rows.assign(episode=np.arange(step_count) // episode_length).to_csv(
            directory / "steps.csv", index=False
        )
        return directory / "steps.csv"
    episodes = FrameDataset(source_directory)
    frames = episodes.sample_frames(1000, rng)
    actions = episodes.load_sorted_steps().action
    (directory / "drives").mkdir()
    for index in range(step_count // episode_length):
        np.savez(
            directory / "drives" / f"{index}.npz",
            obs=rng.choice(frames, episode_length),
            action=rng.choice(actions, episode_length),
        )
    return directory / "drives"


def time_command(*command: object) -> float:
    start_time = time.perf_counter()
    subprocess.run(["wormi", *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start_time


def time_commands(modality: str, run: RunDirectory, step_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_copy = shutil.copytree(run.directory, directory / "run")
        episodes = directory / "episodes"
        return {
            "import": time_command(
                "import", write_source(modality, run, step_count, directory), "--out", episodes
            ),
            "export": time_command("export", episodes, "--out", directory / "demos-v0"),
            "implant": time_command("implant", run_copy, episodes, "--name", "new"),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for modality in BASE_STEP_COUNTS:
        parser.add_argument(modality, type=RunDirectory)
    for modality, run in vars(parser.parse_args()).items():
        step_count = BASE_STEP_COUNTS[modality]
        base_seconds = time_commands(modality, run, step_count)
        tenfold_seconds = time_commands(modality, run, 10 * step_count)
        for command, seconds in base_seconds.items():
            print(
                f"| `{command}`, {step_count:,} steps of {modality} "
                f"| {seconds:.1f} s | {tenfold_seconds[command]:.1f} s |",
                flush=True,
            )
