"""Each benchmark's baseline returns the same results as the product. Nothing here is timed."""

from importlib import import_module

import pytest

from benchmarks.speed import decisions, gpu
from benchmarks.speed.decision_peers import SeparateModels
from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, ResultMismatchError
from wormi_ray.knn import index


@pytest.fixture
def inputs(implanting_run, search_run, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MAX_CACHE_RESIDENT_ELEMENTS", 0)
    monkeypatch.setattr(index, "MAX_EXACT_ELEMENTS", 2000 * 128)
    return BenchmarkInputs(implanting_run, search_run, tmp_path, tiny=True)


@pytest.mark.parametrize(
    ("group", "expected_row_count"), [("decisions", 7), ("library", 2), ("training", 1), ("searching", 6)]
)
def test_benchmark_baselines_return_same_results(inputs, group, expected_row_count):
    assert (
        len([row.format_cells() for row in import_module(f"benchmarks.speed.{group}").measure(inputs)])
        == expected_row_count
    )


def test_benchmark_fails_when_baseline_result_differs(inputs, monkeypatch):
    monkeypatch.setattr(SeparateModels, "decide", lambda *_: "go nowhere")
    with pytest.raises(ResultMismatchError, match="separate models"):
        list(decisions.measure(inputs))


def test_result_marks_missed_target():
    assert BenchmarkResult("a", "b", 0.002, 0.003, min_speedup=2).format_cells() == [
        "a",
        "b",
        "2 ms",
        "3 ms",
        "1.5×",
        "2×, **missed**",
    ]
    assert BenchmarkResult("a", "b", 12, 10, "MB", max_ratio=1.3).format_cells()[2:] == [
        "12 MB",
        "10 MB",
        "1.2 of it",
        "at most 1.3",
    ]


@pytest.mark.slow
def test_gpu_benchmark_runs_on_cpu_when_rehearsed(cluster, capsys):
    gpu.main(rehearse=True)
    assert capsys.readouterr().out.count("\n| ") == 12
