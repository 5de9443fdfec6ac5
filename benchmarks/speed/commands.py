"""The wall time of complete commands, including start-up."""

import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks.speed.measuring import (
    WORMI_EXECUTABLE,
    BenchmarkInputs,
    BenchmarkResult,
    check_agreement,
    time_call,
    time_fastest_call,
)

_WITHOUT_TORCH_AND_RAY = (
    "import sys; sys.modules.update(torch=None, ray=None); from wormi_ray.cli import main; main()"
)
_SPACE = {
    "retrieval.k": [1, 2, 3],
    "retrieval.n": [3, 4],
    "composer.alpha": {"low": 1e-5, "high": 1e-4, "log": True},
    "composer.beta": {"low": 0.1, "high": 1.0},
}


def run_cli(*arguments: object) -> Any:
    return json.loads(subprocess.check_output([WORMI_EXECUTABLE, *map(str, arguments), "--json"]))


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    import_seconds, _ = time_fastest_call(
        partial(subprocess.check_call, [sys.executable, "-c", "import torch, ray"])
    )
    light_commands = {
        "`wormi --help`": (["--help"], 0),
        "`wormi show RUN`": (["show", inputs.implanting_run], 0),
        "A bad recipe": (["run", "quickstart", "--set", "retrieval.kk=1"], 2),
    }
    for workload, (arguments, expected_status) in light_commands.items():
        command = [sys.executable, "-c", _WITHOUT_TORCH_AND_RAY, *arguments]
        seconds, process = time_fastest_call(partial(subprocess.run, command, capture_output=True, text=True))
        check_agreement(process.returncode == expected_status, process.stderr)
        yield BenchmarkResult(
            f"{workload}, with neither torch nor Ray", "Importing those two", seconds, import_seconds
        )
    if not inputs.tiny:
        yield from _measure_quickstart_and_sweep(inputs.scratch_directory)


def _measure_quickstart_and_sweep(scratch_directory: Path, trial_count: int = 4) -> Iterator[BenchmarkResult]:
    run_seconds, metrics = time_call(
        partial(run_cli, "run", "quickstart", "--out", scratch_directory / "quickstart")
    )
    (split_metrics,) = metrics.values()
    yield BenchmarkResult(
        f"`wormi run quickstart`, which won {split_metrics['success_rate']:.1%}",
        "Six minutes",
        run_seconds,
        360,
        max_ratio=1,
    )
    validation = {
        "splits": {"validation": {"split": "validation"}},
        "episodes": split_metrics["episodes"],
        "batch_size": 30,
    }
    sweep = {
        "recipe": str(scratch_directory / "quickstart"),
        "space": _SPACE,
        "algorithm": "random",
        "trials": trial_count,
    }
    (scratch_directory / "sweep.yaml").write_text(yaml.safe_dump(sweep | {"validation": validation}))
    seconds, _ = time_call(
        partial(run_cli, "sweep", scratch_directory / "sweep.yaml", "--out", scratch_directory / "sweep")
    )
    workload = f"A Tune trial over K, N, α and β, on as many games: `wormi sweep` ÷ {trial_count} trials"
    yield BenchmarkResult(workload, "That run", seconds / trial_count, run_seconds, max_ratio=0.15)
