"""The wall time of one evaluation through each interface."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.speed.commands import run_cli
from benchmarks.speed.measuring import (
    WORMI_EXECUTABLE,
    BenchmarkInputs,
    BenchmarkResult,
    check_agreement,
    find_free_port,
    time_call,
)
from benchmarks.speed.serving import start_wormi_server

_EVALUATION_SCRIPT = """
import json, sys, wormi_ray
from wormi_ray.evaluation.metrics import summarize_episodes
from wormi_ray.evaluation.evaluator import evaluate_episodes
from wormi_ray.utils.progress import run_generator
from wormi_ray.pipeline.run_directory import RunDirectory

recipe = RunDirectory(sys.argv[1]).load_recipe()
from wormi_ray.pipeline.environments import get_checked_environment
env_factory = get_checked_environment(recipe, recipe.get_split_args(next(iter(recipe.evaluation.splits))))
agent = wormi_ray.load(sys.argv[1])
seeds = range(int(sys.argv[2]))
outcomes = run_generator(evaluate_episodes(agent, env_factory, seeds, recipe.evaluation.batch_size))
print(json.dumps(summarize_episodes(outcomes)))
"""


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    run = inputs.implanting_run
    episode_counts = inputs.select_size((2, 48), (2,))

    def time_evaluations(evaluate: Callable[[int], Any]) -> list[tuple[float, Any]]:
        return [time_call(partial(evaluate, episode_count)) for episode_count in episode_counts]

    def build_arguments(episode_count: int) -> list[str]:
        return ["evaluate", str(run), "--episodes", str(episode_count), "--seed", "0"]

    script_results = time_evaluations(
        lambda episode_count: json.loads(
            subprocess.check_output([sys.executable, "-c", _EVALUATION_SCRIPT, run, str(episode_count)])
        )
    )
    results_by_interface = {
        "`wormi evaluate`": time_evaluations(lambda episode_count: run_cli(*build_arguments(episode_count)))
    }
    with start_wormi_server(run) as url:
        results_by_interface["`wormi evaluate --url`"] = time_evaluations(
            lambda episode_count: run_cli(*build_arguments(episode_count), "--url", url)
        )
    with _start_cluster() as submit:
        results_by_interface["`ray job submit`"] = time_evaluations(
            lambda episode_count: submit(build_arguments(episode_count))
        )
    for interface, results in results_by_interface.items():
        for episode_count, (seconds, metrics), (script_seconds, expected_metrics) in zip(
            episode_counts, results, script_results, strict=True
        ):
            check_agreement(
                metrics["mean_steps"] == expected_metrics["mean_steps"], f"{interface} played other games"
            )
            yield BenchmarkResult(
                f"{episode_count} games by {interface}",
                "A Python script, with no Ray",
                seconds,
                script_seconds,
            )


@contextmanager
def _start_cluster() -> Iterator[Callable[[list[str]], Any]]:
    """Run `ray start` on loopback only. Yield a function that submits a `wormi` command as a job."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # prevents cloud metadata queries
        Path(home, ".cache").symlink_to(Path.home() / ".cache")  # the models and the games
        ray = WORMI_EXECUTABLE.with_name("ray")
        port = find_free_port()
        env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "PYTHONUNBUFFERED": "1",
        }

        def submit(arguments: list[str]) -> Any:
            command = [
                ray,
                "job",
                "submit",
                "--address",
                f"http://127.0.0.1:{port}",
                "--",
                WORMI_EXECUTABLE,
                *arguments,
            ]
            output = subprocess.check_output([*command, "--json"], env=env, text=True)
            return json.loads(next(line for line in output.splitlines() if line.startswith("{")))

        options = [f"--port={find_free_port()}", f"--dashboard-port={port}", f"--object-store-memory={2**29}"]
        command = [ray, "start", "--head", "--block", *options]
        with psutil.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as head:
            try:
                check_agreement(any("runtime started" in line for line in head.stdout), "Ray didn't start")
                yield submit
            finally:
                head.terminate()
