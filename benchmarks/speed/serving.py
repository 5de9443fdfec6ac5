"""Planner throughput over HTTP on loopback. Each client sends the frames of a held-out lap."""

import asyncio
import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
from ray import serve

import wormi_ray
from benchmarks.speed.measuring import (
    WORMI_EXECUTABLE,
    BenchmarkInputs,
    BenchmarkResult,
    check_agreement,
    find_free_port,
)
from wormi_ray.cluster.connection import connect
from wormi_ray.data.actions import convert_to_json
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.data.image_codec import encode_png
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.serving.auth import is_loopback

CLIENT_COUNT = 16
_WARMUP_STEPS = 5


class Lap:
    """One client's pre-encoded frames, and the in-process agent's action at each step."""

    def __init__(self, frames: Any, actions: Any, agent: Any) -> None:
        self._encoded_frames = [json.dumps(encode_png(frame)).encode() for frame in frames]
        self._actions = convert_to_json(actions)
        self._window = agent.window
        requests = [
            DecisionRequest(frames[step : step + agent.window], self._actions[step : step + agent.window - 1])
            for step in range(len(frames) - agent.window + 1)
        ]
        self.expected_actions = [convert_to_json(decision.action) for decision in agent.decide(requests)]

    def build_body(self, step: int) -> bytes:
        """Build the request for `step` from pre-encoded frames, because clients share the server's cores."""
        actions = json.dumps(self._actions[step : step + self._window - 1]).encode()
        frames = b",".join(self._encoded_frames[step : step + self._window])
        return b'{"actions": %b, "frames": [%b]}' % (actions, frames)


@serve.deployment
class DefaultDeployment:
    """The baseline: the same planner in a Serve deployment with default settings."""

    def __init__(self, run: Path) -> None:
        self._agent = wormi_ray.load(run)

    async def __call__(self, request: Any) -> dict[str, Any]:
        from wormi_ray.serving.schemas import FrameAct

        body = FrameAct.model_validate_json(await request.body())
        decision = self._agent.decide([DecisionRequest(body.decode_frames(), body.actions)])[0]
        return {
            "action": convert_to_json(decision.action),
            "world_models": [vars(model) for model in decision.world_models],
        }


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    """Compare the time per request of `wormi serve` with that of a default Serve deployment."""
    run = inputs.search_run
    laps = load_held_out_laps(run, inputs.select_size(200, 10))
    replicas = min(len(os.sched_getaffinity(0)), 4)
    with start_wormi_server(run) as url:
        concurrent_seconds, single_seconds = _time_requests(f"{url}/v1/agents/{run.name}/act", laps)
    with connect():
        port = find_free_port()
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        baselines = []
        for deployment in (DefaultDeployment, DefaultDeployment.options(name="more", num_replicas=replicas)):
            serve.run(deployment.bind(run))
            baselines.append(_time_requests(f"http://127.0.0.1:{port}/", laps))
            serve.delete("default")
        serve.shutdown()
    yield BenchmarkResult(
        f"A request to `wormi serve`'s planner, with {len(laps) - 1} clients and its {replicas} replicas",
        "The same planner in a default Serve deployment",
        concurrent_seconds,
        baselines[0][0],
        min_speedup=5,
    )
    yield BenchmarkResult(
        "The same", f"That deployment with {replicas} replicas", concurrent_seconds, baselines[1][0]
    )
    yield BenchmarkResult(
        "The same, with 1 client", "The default deployment", single_seconds, baselines[0][1]
    )


def load_held_out_laps(run_directory: Path, step_count: int) -> list[Lap]:
    """Load `step_count` steps for each concurrent client, and for the single-client measurement."""
    agent = wormi_ray.load(run_directory)
    segments = []
    length = step_count + agent.window - 1
    for track in sorted(RunDirectory(run_directory).held_out.iterdir()):
        dataset = FrameDataset(track)
        steps = dataset.load_sorted_steps()
        for index, rows in enumerate(np.arange(len(steps.step) // length * length).reshape(-1, length)):
            segments.append((index, dataset, steps, rows))
    selected_segments = sorted(segments, key=lambda segment: segment[0])[: CLIENT_COUNT + 1]
    return [
        Lap(dataset.read_frames(steps, rows), steps.action[rows], agent)
        for _, dataset, steps, rows in selected_segments
    ]


@contextmanager
def start_wormi_server(run: Path) -> Iterator[str]:
    """Start `wormi serve` for `run` and yield its URL. On exit, check that it listens only on loopback."""
    command = [WORMI_EXECUTABLE, "serve", run, "--port", str(find_free_port()), "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
            external_addresses = [
                connection.laddr
                for child in server.children(True)
                for connection in child.net_connections()
                if connection.status == "LISTEN" and not is_loopback(connection.laddr.ip)
            ]
            check_agreement(not external_addresses, f"expected only loopback ports, got {external_addresses}")
        finally:
            server.terminate()


def _time_requests(url: str, laps: Sequence[Lap]) -> list[float]:
    """Return the seconds per request with concurrent clients, and then with a single client."""

    async def run_client(session: aiohttp.ClientSession, index: int, steps: slice) -> int:
        headers = {"content-type": "application/json", "x-session-id": str(index)}
        expected_steps = list(enumerate(laps[index].expected_actions))[steps]
        for step, expected_action in expected_steps:
            async with session.post(url, data=laps[index].build_body(step), headers=headers) as response:
                is_correct = response.status == 200 and (await response.json())["action"] == expected_action
                check_agreement(is_correct, f"{url} did not return the expected action")
        return len(expected_steps)

    async def time_clients(client_indices: range) -> float:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(
                *(run_client(session, index, slice(_WARMUP_STEPS)) for index in client_indices)
            )
            start_time = time.perf_counter()
            request_counts = await asyncio.gather(
                *(run_client(session, index, slice(_WARMUP_STEPS, None)) for index in client_indices)
            )
            return (time.perf_counter() - start_time) / sum(request_counts)

    return [asyncio.run(time_clients(indices)) for indices in (range(1, len(laps)), range(1))]
