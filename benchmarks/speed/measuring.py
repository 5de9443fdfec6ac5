"""The inputs, results and timing helpers that the benchmarks share."""

import socket
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

WORMI_EXECUTABLE = Path(sys.executable).with_name("wormi")
TABLE_HEADER = "| work | beside | ours | theirs | ratio | target |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class BenchmarkInputs:
    """The runs, scratch directory and problem size that every benchmark receives."""

    implanting_run: Path
    """A finished implanting run, whose reasoner is its adapters' base, joined at the last layer."""
    search_run: Path
    """A finished search run, with PlaNet."""
    scratch_directory: Path
    tiny: bool = False
    """Use sizes at which the results are checked, but the times are not meaningful."""

    def select_size[Result](self, full: Result, tiny: Result) -> Result:
        """Return `tiny` if the benchmark runs at tiny sizes, and otherwise `full`."""
        return tiny if self.tiny else full


@dataclass(frozen=True)
class BenchmarkResult:
    """One table row: a workload's measured cost and its baseline's, in `unit`."""

    workload: str
    baseline_name: str
    measured_value: float
    baseline_value: float
    unit: str = "s"
    min_speedup: float | None = None
    """The target as a lower bound on `baseline_value / measured_value`."""
    max_ratio: float | None = None
    """The target as an upper bound on `measured_value / baseline_value`."""

    def format_cells(self) -> list[str]:
        if self.max_ratio:
            ratio = f"{self.measured_value / self.baseline_value:.3g} of it"
            target = f"at most {self.max_ratio:g}"
            meets_target = self.measured_value / self.baseline_value <= self.max_ratio
        else:
            ratio = f"{_format_number(self.baseline_value / self.measured_value)}×"
            target = f"{self.min_speedup:,g}×" if self.min_speedup else ""
            meets_target = self.baseline_value / self.measured_value >= (self.min_speedup or 0)
        amounts = [_format_amount(value, self.unit) for value in (self.measured_value, self.baseline_value)]
        return [
            self.workload,
            self.baseline_name,
            *amounts,
            ratio,
            target if meets_target else f"{target}, **missed**",
        ]


def print_rows(results: Iterable[BenchmarkResult]) -> None:
    for result in results:
        print(f"| {' | '.join(result.format_cells())} |", flush=True)


def print_group(name: str, inputs: BenchmarkInputs) -> None:
    """Run the benchmark module `name`, and print its results as Markdown table rows."""
    print_rows(import_module(f"benchmarks.speed.{name}").measure(inputs))


class ResultMismatchError(Exception):
    """The baseline's results differ, so its time is not comparable."""


def check_agreement(condition: Any, message: str) -> None:
    """Raise `ResultMismatchError` with `message` unless `condition` is true."""
    if not condition:
        raise ResultMismatchError(message)


def time_call[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Call `function`. Return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def time_fastest_call[Result](function: Callable[[], Result], repeat_count: int = 3) -> tuple[float, Result]:
    """Call `function` `repeat_count` times. Return the seconds and result of the fastest call."""
    return min((time_call(function) for _ in range(repeat_count)), key=lambda pair: pair[0])


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _format_amount(value: float, unit: str) -> str:
    if unit == "s" and value < 1:
        unit = "ms" if value >= 1e-3 else "µs"
        value *= 1e3 if unit == "ms" else 1e6
    return f"{_format_number(value)} {unit}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
