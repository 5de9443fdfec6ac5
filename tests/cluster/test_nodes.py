"""Ray Jobs and `serve run` on two nodes with one CPU each. The tests run in order; the last kills a node."""

import json
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests
import yaml

from processes import BIN_DIRECTORY, find_free_port, get_subprocess_environment, start_process, wait_until
from wormi_ray.data.frame_dataset import FrameWriter

TOKEN = secrets.token_hex()
ROOT = Path(__file__).parents[2]
CLUSTER_SCRIPT = """
import signal, sys
from ray.cluster_utils import Cluster

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
cluster = Cluster()
options = {"num_cpus": 1, "object_store_memory": 2**28, "dashboard_agent_listen_port": 0}
config = {"health_check_period_ms": 1000, "task_events_report_interval_ms": 200}
cluster.add_node(**options, include_dashboard=True, dashboard_port=int(sys.argv[1]), _system_config=config)
worker = cluster.add_node(**options)
print(cluster.address, flush=True)
input()
cluster.remove_node(worker, allow_graceful=False)
signal.pause()
"""


@pytest.fixture(scope="module")
def nodes():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        home = Path(directory)
        port = find_free_port()
        # These stop Ray from querying cloud metadata services and from sending a usage report.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        offline_variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_USAGE_STATS_ENABLED": 0}
        env = get_subprocess_environment(
            HOME=home,
            RAY_TMPDIR=home,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=TOKEN,
            RAY_USAGE_STATS_REPORT_URL="disabled",
            **offline_variables,
        )
        with start_process(
            sys.executable, "-c", CLUSTER_SCRIPT, port, env=env, cwd=home, stdin=subprocess.PIPE
        ) as process:
            env["RAY_ADDRESS"] = process.stdout.readline().strip()
            dashboard_url = f"http://127.0.0.1:{port}"

            def call_api(path, method="GET", **params):
                headers = {"authorization": f"Bearer {TOKEN}"}
                return requests.request(method, f"{dashboard_url}/api/{path}", params=params, headers=headers)

            def list_state(kind):
                response = call_api(f"v0/{kind}", limit=10_000)
                return response.json()["data"]["result"]["result"]

            def run_job_cli(*arguments, cwd=None):
                command = [
                    BIN_DIRECTORY / "ray",
                    "job",
                    arguments[0],
                    "--address",
                    dashboard_url,
                    *arguments[1:],
                ]
                client_env = {name: value for name, value in env.items() if name != "RAY_ADDRESS"}
                return subprocess.run(
                    command, env=client_env, cwd=cwd, text=True, capture_output=True, timeout=300
                )

            yield SimpleNamespace(
                home=home,
                env=env,
                process=process,
                list_state=list_state,
                run_job_cli=run_job_cli,
                call_api=call_api,
            )


def test_job_uses_both_nodes_and_persists_its_run(nodes, search_recipe, search_run, tmp_path):
    shutil.copy(search_recipe, tmp_path)
    command = ("wormi", "run", "trails.yaml", "--set", "comparison.planners={}", "--set", "placement=actors")
    result = nodes.run_job_cli("submit", "--working-dir", ".", "--", *command, cwd=tmp_path)
    run = nodes.home / "wormi" / "runs" / "trails"
    assert result.returncode == 0 and f"Report: {run}/report.html" in result.stdout, result.stdout
    metrics, expected = (
        json.loads((path / "metrics.json").read_text())["forest"] for path in (run, search_run)
    )
    assert metrics | {"protocol": None} == expected | {"protocol": None}
    (tmp_path / "long").mkdir()  # enough frames for a shard on each node
    for episode in range(32):
        with closing(FrameWriter(tmp_path / "long" / f"{episode}.parquet", episode, None)) as writer:
            writer.write(
                np.full((1000, 64, 64, 3), episode, np.uint8), np.zeros(1000, np.int64), np.zeros(1000)
            )
    implant_command = (
        "wormi",
        "implant",
        shutil.copytree(run, nodes.home / "copy"),
        "long",
        "--name",
        "long",
    )
    assert (
        nodes.run_job_cli("submit", "--working-dir", ".", "--", *implant_command, cwd=tmp_path).returncode
        == 0
    )
    tasks = nodes.list_state("tasks")
    for task_name in ("Collecting", "MapBatches", "Training PlaNet", "_WorldModelActor.call_model"):
        assert len({task["node_id"] for task in tasks if task_name in task["name"]}) == 2, task_name


@pytest.mark.slow
def test_sweep_job_resumes_when_killed(nodes, tmp_path):
    sweep = {
        "recipe": "runs/trails",
        "set": {"placement": "fused"},
        "space": {"planner.k": [4, 8, 16, 32, 64, 128]},
        "validation": {"splits": {"moor": {"trail": "moor"}}, "episodes": 8},
    }
    (tmp_path / "k.yaml").write_text(yaml.safe_dump(sweep))
    command = ("--working-dir", ".", "--", "wormi", "sweep", "k.yaml")
    trials_directory = nodes.home / "wormi/runs/k/trials"
    nodes.run_job_cli("submit", "--no-wait", "--submission-id", "first", *command, cwd=tmp_path)
    wait_until(lambda: list(trials_directory.glob("*.json")))
    (driver,) = [child for child in nodes.process.children(True) if child.name() == "wormi"]
    driver.kill()
    finished_job = wait_until(lambda: (job := nodes.call_api("jobs/first").json())["end_time"] and job)
    mtimes = {file: file.stat().st_mtime_ns for file in trials_directory.glob("*.json")}
    assert finished_job["status"] == "FAILED" and len(mtimes) < 6
    result = nodes.run_job_cli("submit", *command, cwd=tmp_path)
    assert result.returncode == 0 and len(re.findall(r"Trial \d/6", result.stdout)) == 6 - len(mtimes), (
        result.stdout
    )
    assert all(file.stat().st_mtime_ns == mtime for file, mtime in mtimes.items())
    assert any(task["name"] == "Playing moor" for task in nodes.list_state("tasks"))


@pytest.mark.slow
def test_serve_run_deploys_shipped_config_with_actors(nodes, implanting_run, tmp_path):
    config = yaml.safe_load((ROOT / "serve_apps" / "household.yaml").read_text())
    port = find_free_port()
    run = shutil.copytree(implanting_run, nodes.home / "runs" / "quickstart")
    config["http_options"]["port"] = port
    config["proxy_location"] = "HeadOnly"
    config["applications"][0]["args"]["set"] = {"placement": "actors"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    url = f"http://127.0.0.1:{port}/v1/agents/quickstart"
    body = {"observations": ["farm. fetch hay"]}

    def request_action():
        with suppress(requests.ConnectionError):
            return requests.post(f"{url}/act", json=body)

    with start_process(BIN_DIRECTORY / "serve", "run", tmp_path / "config.yaml", env=nodes.env):
        try:
            assert wait_until(request_action).json()["action"] == "go barn"
            assert requests.delete(f"{url}/world-models/farm").status_code == 403
            subprocess.run([BIN_DIRECTORY / "wormi", "remove", run, "farm"], check=True)
            assert {model["name"] for model in request_action().json()["world_models"]} == {"port", "mine"}
        finally:
            nodes.call_api("serve/applications/", "DELETE")
    wait_until(lambda: all(group["state"] == "REMOVED" for group in nodes.list_state("placement_groups")))


@pytest.mark.slow
def test_evaluation_is_unchanged_when_an_actor_and_a_node_die(nodes, run_cli, search_run):
    def get_actor_pids():
        live_actors = [actor for actor in nodes.list_state("actors") if actor["state"] == "ALIVE"]
        return {actor["pid"] for actor in live_actors if actor["class_name"] == "_WorldModelActor"}

    command = ("evaluate", search_run, "--episodes", 100, "--set", "retrieval.k=2", "--json")
    actor_command = (BIN_DIRECTORY / "wormi", *command, "--set", "placement=actors")
    initial_task_count = len(nodes.list_state("tasks"))
    with start_process(*actor_command, env=nodes.env, stderr=subprocess.PIPE) as process:
        wait_until(
            lambda: len(get_actor_pids()) == 2 and len(nodes.list_state("tasks")) > initial_task_count + 100
        )
        psutil.Process(killed_pid := min(get_actor_pids())).kill()
        wait_until(lambda: len(get_actor_pids() - {killed_pid}) == 2)
        print(file=nodes.process.stdin, flush=True)
        output, errors = process.communicate(timeout=300)
    assert "A node was lost" in errors, errors
    assert json.loads(output) | {"protocol": None} == run_cli(*command).json() | {"protocol": None}
