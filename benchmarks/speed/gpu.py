"""python -m benchmarks.speed.gpu [--rehearse]

Both methods on CUDA against their CPU results, then speed at the paper's sizes. It needs no network, a card
of 80 GB, and 40 GB of temporary disk. `--rehearse` goes through it on the CPU, with small models.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
import typer

import wormi_ray
from benchmarks.speed import decisions
from benchmarks.speed.measuring import (
    TABLE_HEADER,
    BenchmarkResult,
    check_agreement,
    print_rows,
    time_call,
    time_fastest_call,
)
from benchmarks.speed.random_models import write_model
from benchmarks.speed.replays import Replays, decide_episodes, get_commands
from benchmarks.speed.searching import generate_latents
from wormi_ray.cluster.connection import connect
from wormi_ray.cluster.tasks import release_memory
from wormi_ray.config.loader import SHIPPED_RECIPES, load_recipe
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.implanting.config import TrainingConfig
from wormi_ray.implanting.data.splits import split_episodes
from wormi_ray.implanting.world_models.trainer import WorldModelTrainer
from wormi_ray.pipeline.evaluate import evaluate_agent
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.pipeline.runner import run_recipe
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.search import Memory
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import log_message, run_generator

_ENV_FACTORY = EnvironmentFactory("wormi_envs:wormi/ALFWorld-v0")
_TASKS = ["pick", "pick_two", "clean", "heat", "cool", "look"]


@dataclass(frozen=True)
class BenchmarkContext:
    """Builds the models and runs of the benchmarks on `device`. On the CPU they are small."""

    scratch_directory: Path
    device: str

    def select_size(self, full: Any, rehearsal: Any) -> Any:
        return full if self.device == "cuda" else rehearsal

    def prepare_model(self, config_name: str) -> str:
        if not (directory := self.scratch_directory / config_name).exists():
            with _ENV_FACTORY.make() as env:
                texts = [env.reset(seed=seed)[0] for seed in range(200)]
            write_model(directory, config_name, texts, self.device)
        return str(directory)

    def build_run(self, name: str, recipe: str, settings: dict[str, Any]) -> RunDirectory:
        defaults = {"device": self.device, "precision": "fp32", "evaluation.episodes": 1}
        run_recipe(
            run := RunDirectory(self.scratch_directory / name),
            load_recipe(SHIPPED_RECIPES[recipe], defaults | settings),
        )
        return run

    def build_implanting_run(
        self, name: str, base: str, reasoner: str, overrides: dict[str, Any]
    ) -> RunDirectory:
        settings = {
            "domains": {task: {"tasks": task} for task in _TASKS[: self.select_size(6, 3)]},
            "demonstrations.episodes": 16,
            "world_models.base": self.prepare_model(base),
            "world_models.primer.steps": 0,
            "world_models.training": {"steps": 2, "learning_rate": 1e-3},
            "retrieval": {"embedder": self.prepare_model("embedder"), "k": self.select_size(3, 2)},
            "composer.reasoner": self.prepare_model(reasoner),
        }
        return self.build_run(name, "quickstart", settings | overrides)


def compare_implanting_with_cpu(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    run = context.build_implanting_run("implanting", "small", "small", {})
    episodes = split_episodes(run.episodes / "pick", 0, 0)[0].load_episodes(_ENV_FACTORY.transcript)
    (seconds, loss_history), (baseline_seconds, expected) = (
        time_call(
            partial(
                run_generator,
                WorldModelTrainer(run.load_recipe().world_models, DeviceConfig(device, "fp32"), None, 0).fit(
                    episodes, ["go"], TrainingConfig(steps=8)
                ),
            )
        )
        for device in (context.device, "cpu")
    )
    losses = [[step["behaviour"] for step in history] for history in (loss_history, expected)]
    check_agreement(np.allclose(*losses, rtol=0.02), f"the losses differ: {losses}")
    yield BenchmarkResult("Training a small model", "The CPU", seconds, baseline_seconds)
    on_device, on_cpu = (Replays(run.directory, device=device) for device in (context.device, "cpu"))
    recorded = on_cpu.record_episodes(4, 6)
    (seconds, chosen), (baseline_seconds, _) = (
        time_call(partial(decide_episodes, replays.agent, recorded)) for replays in (on_device, on_cpu)
    )
    check_agreement(chosen == get_commands(recorded), "the commands differ from the CPU's")
    yield BenchmarkResult("24 of its decisions", "The CPU", seconds, baseline_seconds)


def compare_search_with_cpu(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    settings = {
        "demonstrations.episodes": 1,
        "encoder": {
            "kind": "vae",
            "width": 16,
            "frames": 128,
            "epochs": context.select_size(50, 1),
            "learning_rate": 1e-3,
        },
        "planet.steps": 2,
        "prediction": {"episodes": 1, "starts": 2},
        "evaluation.splits": {},
    }
    run = context.build_run("search", "atari", settings)
    frames = FrameDataset(run.held_out / "seaquest").sample_frames(64, np.random.default_rng(0))
    encoders = [
        wormi_ray.load(run.directory, {"device": device}).encoder for device in (context.device, "cpu")
    ]
    (seconds, latents), (baseline_seconds, expected) = (
        time_fastest_call(partial(encoder.encode, frames)) for encoder in encoders
    )
    check_agreement(
        np.allclose(latents.mean, expected.mean, atol=0.02 * np.abs(expected.mean).max()),
        "the latents differ",
    )
    yield BenchmarkResult("Encoding 64 frames with the VAE", "The CPU", seconds, baseline_seconds)
    memories = [
        Memory.open(run.get_world_model("seaquest").memory_directory, on_gpu) for on_gpu in (True, False)
    ]
    for method in ("l2", "kl", "rollout"):
        neighbors = [memory.nearest(expected.mean, expected.std, 5, method) for memory in memories]
        check_agreement(np.array_equal(*neighbors), f"{method} finds other rows than on the CPU")


def compare_decisions_with_baselines(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Run the decision benchmarks in fp32, so that the chosen commands can be compared."""
    config_name = context.select_size("1B", "small")
    replays = Replays(context.build_implanting_run("adapters", config_name, config_name, {}).directory)
    episodes = replays.record_episodes(*context.select_size((16, 6), (2, 2)))
    yield from decisions.compare_with_generate(replays, episodes)
    yield from decisions.compare_with_no_cache(replays, episodes)


def compare_placements_at_paper_size(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    settings = {"world_models.kind": "whole", "precision": context.select_size("bf16", "fp32")}
    run = context.build_implanting_run(
        "whole", *context.select_size(("1B", "3B"), ("small", "small")), settings
    )
    seconds = []
    for placement in ("actors", "fused"):
        method = get_method(run, run.load_recipe({"placement": placement}))
        elapsed, metrics = time_call(
            partial(evaluate_agent, method, placement, _ENV_FACTORY, range(context.select_size(16, 1)))
        )
        seconds.append(elapsed / metrics["episodes"] / metrics["mean_steps"])
    workload = "A decision of whole world models under a larger reasoner, as actors on one card, with loading"
    yield BenchmarkResult(workload, "`fused`", *seconds)


def compare_faiss_with_matmul(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    if context.device == "cuda" and not faiss.get_num_gpus():
        log_message(
            "FAISS has no GPU support here, so it searches on the CPU. Replace faiss-cpu with faiss-gpu"
        )
    row_count = context.select_size(500_000, 2000)
    mean = generate_latents(row_count + 1000, 512)
    Memory.from_arrays(mean[:row_count]).save(context.scratch_directory / "memory")
    memory = Memory.open(context.scratch_directory / "memory", True)
    stored = torch.tensor(mean[: row_count - 1], device=context.device)
    memory.exact = True
    squared_norms = stored.square().sum(1)

    def search_by_matmul(queries: Any) -> Any:
        scores = torch.addmm(squared_norms, stored.new_tensor(queries), stored.T, alpha=-2)
        return scores.topk(10, largest=False).indices.cpu().numpy()

    for count in (1, 1000):
        queries = mean[row_count : row_count + count]
        seconds, neighbors = time_fastest_call(partial(memory.nearest, queries, k=10))
        baseline_seconds, expected = time_fastest_call(partial(search_by_matmul, queries))
        check_agreement(
            (neighbors[:, :, None] == expected[:, None]).any(2).mean() > 0.99, "the product finds other rows"
        )
        yield BenchmarkResult(
            f"The 10 nearest of {row_count:,} rows of 512, for {count:,}",
            "A torch product, not exact",
            seconds,
            baseline_seconds,
        )


def main(rehearse: bool = False) -> None:
    if not (rehearse or torch.cuda.is_available()):
        raise typer.BadParameter("torch finds no CUDA device. --rehearse runs on the CPU")
    print(TABLE_HEADER)
    with tempfile.TemporaryDirectory() as scratch_directory, connect():
        for benchmark in (
            compare_implanting_with_cpu,
            compare_search_with_cpu,
            compare_placements_at_paper_size,
            compare_decisions_with_baselines,
            compare_faiss_with_matmul,
        ):
            print_rows(benchmark(BenchmarkContext(Path(scratch_directory), "cpu" if rehearse else "cuda")))
            release_memory()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    typer.run(main)
