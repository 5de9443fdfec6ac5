"""Load test: 16 clients on loopback for two minutes, during an implant, a removal and a killed replica.

    python benchmarks/serving_load.py RUN... [--seconds 120]

The server uses copies of the runs. The clients replay episodes recorded in this process, and each response
must match the in-process agent's decision for the library at that time.
"""

import itertools
import json
import math
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import requests
import typer

import wormi_ray
from wormi_ray.data.actions import convert_to_json
from wormi_ray.pipeline.environments import get_checked_environment
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.agent import Decision
from wormi_ray.rollout.remote_agent import build_request_body

CLIENT_COUNT = 16
EPISODE_COUNT = 8
MAX_STEPS = 40
IMPLANT_SECOND = 20
REMOVE_SECOND = 40
KILL_SECOND = 60
TOKEN = secrets.token_hex()
OVERRIDES = {"precision": "fp32"}
HEADERS = {"authorization": f"Bearer {TOKEN}"}


def summarize_decision(decision: Decision) -> list[Any]:
    return [convert_to_json(decision.action), [model.name for model in decision.world_models]]


def record_episodes(run: RunDirectory) -> tuple[list[list[Any]], bytes]:
    """Return episodes to replay, and an archive of the most retrieved world model to implant as a copy.

    Each step is (request body, expected decision without the implant, expected decision with it).
    """
    recipe = run.load_recipe()
    agent = wormi_ray.load(run.directory, OVERRIDES)
    retrieval_counts = Counter[str]()
    recorded_episodes = []
    split_args = recipe.get_split_args(next(iter(recipe.evaluation.splits)))
    with get_checked_environment(recipe, split_args).make() as env:
        for seed in range(EPISODE_COUNT):
            policy = agent.policy()
            observation, info = env.reset(seed=seed)
            done = False
            steps = []
            while not done and len(steps) < MAX_STEPS:
                request = policy.build_request(observation, info)
                decision = agent.decide([request])[0]
                if not request.plan:
                    steps.append((request, summarize_decision(decision)))
                retrieval_counts.update(model.name for model in decision.world_models)
                action = policy.commit_decision(request, decision)
                observation, _, terminated, truncated, info = env.step(action)
                done = terminated or truncated
            recorded_episodes.append(steps)
    duplicate = shutil.copytree(run.library / retrieval_counts.most_common(1)[0][0], run.library / "twin")
    agent = wormi_ray.load(run.directory, OVERRIDES)
    archive = shutil.make_archive(f"{run.directory}-twin", "tar", duplicate)
    episodes = [
        [
            (build_request_body(request), without_implant, summarize_decision(agent.decide([request])[0]))
            for request, without_implant in steps
        ]
        for steps in recorded_episodes
    ]
    shutil.rmtree(duplicate)
    return episodes, Path(archive).read_bytes()


def run_client(url: str, episodes: Iterator[list[Any]], deadline: float) -> list[dict[str, Any]]:
    """Replay `episodes` to `url` until `deadline`, retrying each 503. Return a record of each call."""
    calls = []
    session = requests.Session()
    for episode in episodes:
        headers = HEADERS | {"x-session-id": secrets.token_hex()}
        for body, *expected_decisions in episode:
            if (start_time := time.monotonic()) > deadline:
                return calls
            statuses = []
            while not statuses or (statuses[-1] == 503 and len(statuses) < 20):
                time.sleep(0.2 * len(statuses))
                response = session.post(url, json=body, headers=headers, timeout=120)
                statuses.append(response.status_code)
            actual = response.ok and [
                response.json()["action"],
                [model["name"] for model in response.json()["world_models"]],
            ]
            matches = [actual == expected for expected in expected_decisions]
            calls.append(
                {"start": start_time, "end": time.monotonic(), "statuses": statuses, "matches": matches}
            )
    return calls


def inspect_processes(server: psutil.Process) -> dict[psutil.Process, tuple[str, int]]:
    """Return the command line and proportional set size, in bytes, of `server` and each descendant."""
    processes = {}
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.Error):
            processes[process] = ("".join(process.cmdline()), process.memory_full_info().pss)
    return processes


def inject_events(
    server: psutil.Process, archives: dict[str, bytes], start_time: float, seconds: int
) -> tuple[dict[str, list[float]], dict[int, float]]:
    """Implant and remove `archives`, which are keyed by agent URL, and then kill a replica.

    Returns each agent's start and end times of both updates, and the server's memory in GB every 10 seconds.
    """
    update_times: dict[str, list[float]] = {url: [] for url in archives}
    memory_gb = {}
    for second in range(10, seconds + 1, 10):
        time.sleep(max(start_time + second - time.monotonic(), 0))
        processes = inspect_processes(server)
        memory_gb[second] = round(sum(size for _, size in processes.values()) / 1e9, 2)
        if second == KILL_SECOND:
            next(process for process, (title, _) in processes.items() if "ServeReplica" in title).kill()
        if second in (IMPLANT_SECOND, REMOVE_SECOND):
            for url, archive in archives.items():
                method, data = ("PUT", archive) if second == IMPLANT_SECOND else ("DELETE", None)
                update_times[url].append(time.monotonic())
                response = requests.request(method, f"{url}/world-models/twin", data=data, headers=HEADERS)
                response.raise_for_status()
                update_times[url].append(time.monotonic())
    return update_times, memory_gb


def summarize_calls(calls: list[dict[str, Any]], update_times: list[float]) -> dict[str, Any]:
    """Compute one agent's statistics. A call that overlaps an update may match either library."""
    implant_start, implant_end, remove_start, remove_end = update_times

    def is_correct(call: dict[str, Any]) -> bool:
        may_lack_implant = call["start"] < implant_end or call["end"] > remove_start
        may_have_implant = call["end"] > implant_start and call["start"] < remove_end
        return (may_lack_implant and call["matches"][0]) or (may_have_implant and call["matches"][1])

    return {
        "answers": len(calls),
        "wrong": sum(not is_correct(call) for call in calls),
        "showing_the_implant": sum(call["matches"] == [False, True] for call in calls),
        "statuses": Counter(status for call in calls for status in call["statuses"]),
        "median_ms": round(1000 * median(call["end"] - call["start"] for call in calls)),
        "longest_s": math.ceil(max(call["end"] - call["start"] for call in calls)),
    }


def main(run_directories: list[str], seconds: int = 120) -> None:
    with ExitStack() as stack:
        scratch_directory = stack.enter_context(tempfile.TemporaryDirectory())
        ignore = shutil.ignore_patterns("episodes")
        runs = [
            RunDirectory(shutil.copytree(path, Path(scratch_directory, Path(path).name), ignore=ignore))
            for path in run_directories
        ]
        recordings = [record_episodes(run) for run in runs]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [Path(sys.executable).with_name("wormi"), "serve", *(run.directory for run in runs)]
        command += ["--port", str(port), "--replicas", "2", "--set", "precision=fp32", "--json"]
        server = stack.enter_context(
            psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"WORMI_TOKEN": TOKEN})
        )
        stack.callback(server.terminate)
        base_url = json.loads(server.stdout.readline())["url"]
        urls = [f"{base_url}/v1/agents/{run.directory.name}" for run in runs]
        start_time = time.monotonic()
        pool = stack.enter_context(ThreadPoolExecutor(CLIENT_COUNT))
        futures = {url: [] for url in urls}
        for client_index in range(CLIENT_COUNT):
            first_episode, run_index = divmod(client_index, len(runs))
            episodes = itertools.islice(itertools.cycle(recordings[run_index][0]), first_episode, None)
            url = urls[run_index]
            futures[url].append(pool.submit(run_client, f"{url}/act", episodes, start_time + seconds))
        archives = {url: archive for url, (_, archive) in zip(urls, recordings, strict=True)}
        update_times, memory_gb = inject_events(server, archives, start_time, seconds)
        results = {
            run.directory.name: summarize_calls(
                [call for future in futures[url] for call in future.result()], update_times[url]
            )
            for run, url in zip(runs, urls, strict=True)
        }
    print(json.dumps(results | {"gigabytes_by_second": memory_gb}, indent=1))
    sys.exit(any(result["wrong"] for result in results.values()))


if __name__ == "__main__":
    typer.run(main)
