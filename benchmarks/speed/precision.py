"""The default precision on a CPU without bf16 instructions. oneDNN is capped, in case this one has them."""

import os
from collections.abc import Iterator

from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, check_agreement, time_fastest_call


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # read once, so before torch is imported
    import torch

    from benchmarks.speed.replays import Replays, decide_episodes
    from wormi_ray.torch_utils.device import DeviceConfig

    check_agreement(
        DeviceConfig("cpu", "auto").dtype == torch.float32, "the default without bf16 instructions isn't fp32"
    )
    default, bf16 = (
        Replays(inputs.implanting_run, device="cpu", precision=precision) for precision in ("auto", "bf16")
    )
    episodes = default.record_episodes(1, inputs.select_size(4, 2))
    default_seconds, bf16_seconds = (
        time_fastest_call(lambda replays=replays: decide_episodes(replays.agent, episodes), 2)[0]
        / len(episodes[0])
        for replays in (default, bf16)
    )
    yield BenchmarkResult(
        "A decision without bf16 instructions, by default, which is fp32",
        "In bf16",
        default_seconds,
        bf16_seconds,
    )
