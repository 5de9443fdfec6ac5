"""PPO and BC against the planner on one track of the real game, each given the same wall time.

    python benchmarks/rllib_baselines.py [TRACK] [SECONDS]

All read the same encoder's latents. Recording the laps and building the memory, which is all that the planner
needs, is deducted from the time of the learners that use them. PPO on the real game is not charged for it.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig

from wormi_ray.cluster.connection import connect, silence_ray_data
from wormi_ray.config.loader import find_recipe, load_recipe
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.pipeline.collect import collect_episodes
from wormi_ray.pipeline.environments import get_checked_environment
from wormi_ray.pipeline.evaluate import evaluate_agent
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.pipeline.runner import run_recipe
from wormi_ray.rl import ImaginedEnv, RealEnv, write_transitions
from wormi_ray.rl.modules import CheckpointEnvironmentFactory

LAP_COUNT = 10
PPO_TRAINING = {"train_batch_size_per_learner": 1024, "minibatch_size": 256, "num_epochs": 6, "lr": 3e-4}
PPO_TRAINING |= {"gamma": 0.95, "lambda_": 0.9, "entropy_coeff": 0.01}


def build_ppo_config(env_class: type, env_config: dict[str, Any]) -> Any:
    config = PPOConfig().environment(env_class, env_config=env_config)
    return config.env_runners(num_env_runners=0).training(**PPO_TRAINING)


def build_bc_config(run: Path, track: str) -> Any:
    transitions_directory = run.with_name("transitions")
    write_transitions(run, track, transitions_directory)
    env = ImaginedEnv({"run": run, "world_model": track})
    config = BCConfig().environment(observation_space=env.observation_space, action_space=env.action_space)
    # Without the map options, RLlib's two workers reserve both CPUs, and reading never starts.
    options = {"materialize_mapped_data": True, "map_batches_kwargs": {"concurrency": 1, "num_cpus": 0}}
    config.offline_data(input_=[str(transitions_directory)], dataset_num_iters_per_learner=100, **options)
    return config.training(train_batch_size_per_learner=256, lr=3e-4)


def train_algorithm(build_config: Callable[[], Any], seconds: float, checkpoint: Path) -> int:
    """Train for `seconds`, including setup, save to `checkpoint`, and return the number of iterations."""
    deadline = time.monotonic() + seconds
    algorithm = build_config().build_algo()
    while time.monotonic() < deadline:
        algorithm.train()
    algorithm.save_to_path(checkpoint)
    algorithm.stop()
    return algorithm.iteration


def main(track: str = "lighthouse", seconds: str = "180") -> None:
    single_track = {"domains": {track: {"track": track}}, "retrieval.k": 1, "evaluation.splits": {}}
    no_baselines = {"planet.steps": 0, "prediction.episodes": 0, "comparison.planners": {}}
    recipe = load_recipe(find_recipe("supertuxkart"), single_track | no_baselines)
    with tempfile.TemporaryDirectory() as scratch_directory, connect():
        silence_ray_data()
        run = RunDirectory(Path(scratch_directory, "run"))
        start_time = time.monotonic()
        run_recipe(run, recipe)
        build_seconds = time.monotonic() - start_time
        factory = get_checked_environment(recipe, {"track": track})
        for name, overrides in {
            "planner": {},
            "planner without the reflex": {"planner.reflex": None},
        }.items():
            result = evaluate_agent(
                get_method(run, run.load_recipe(overrides)), name, factory, range(LAP_COUNT)
            )
            metrics = {
                "laps": round(result["success_rate"] * LAP_COUNT),
                "mean_return": result["mean_return"],
            }
            print(json.dumps({name: metrics | {"seconds": round(build_seconds)}}), flush=True)
        learners = {
            "BC": (partial(build_bc_config, run.directory, track), build_seconds),
            "PPO in imagination": (
                partial(build_ppo_config, ImaginedEnv, {"run": run.directory, "world_model": track}),
                build_seconds,
            ),
            "PPO": (partial(build_ppo_config, RealEnv, {"run": run.directory, "args": factory.args}), 0),
        }
        for name, (build_config, elapsed_seconds) in learners.items():
            checkpoint = Path(scratch_directory, name)
            iterations = train_algorithm(build_config, float(seconds) - elapsed_seconds, checkpoint)
            checkpoint_factory = CheckpointEnvironmentFactory(
                factory.id, factory.args, checkpoint, run.directory
            )
            laps_directory = Path(scratch_directory, f"laps of {name}")
            collect_episodes(checkpoint_factory, laps_directory, LAP_COUNT, seed=0, noise=0)
            finished_count = int(pd.read_parquet(laps_directory, columns=["terminated"]).terminated.sum())
            metrics = {
                "laps": finished_count,
                "mean_return": FrameDataset(laps_directory).summarize()["mean_return"],
            }
            print(
                json.dumps({name: metrics | {"seconds": float(seconds), "iterations": iterations}}),
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
