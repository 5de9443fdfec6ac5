"""Local Ray startup. Each script runs in a subprocess with an empty home and, if possible, no network."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from processes import is_alive
from wormi_ray.cluster.connection import count_usable_cpus
from wormi_ray.cluster.local_node import create_directories
from wormi_ray.utils.errors import BadInput

NO_NETWORK = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PREAMBLE = """
import os, signal, sys, time
import ray
from wormi_ray.cluster.connection import connect, silence_ray_data
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit an ignored one.
"""


class ScriptRunner:
    """Runs scripts with no Ray environment variables, configuration or state."""

    def __init__(self, directory: Path):
        self.directory = directory
        self.home = directory / "home"
        self.state_directory = directory / "tmp"
        self.home.mkdir()
        self.state_directory.mkdir()
        self.processes = []

    def start_script(self, script, tracer=()):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        can_isolate = shutil.which("unshare") and subprocess.call([*NO_NETWORK, "true"]) == 0
        isolation = NO_NETWORK if can_isolate else []
        process = subprocess.Popen(
            [*isolation, *tracer, sys.executable, "-c", PREAMBLE + textwrap.dedent(script)],
            env={**inherited, "HOME": str(self.home), "RAY_TMPDIR": str(self.state_directory)},
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.processes.append(process)
        return process

    def run_script(self, script, tracer=()):
        process = self.start_script(script, tracer)
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        return output, errors


@pytest.fixture
def runner(tmp_path):
    runner = ScriptRunner(tmp_path)
    yield runner
    for process in runner.processes:
        process.kill()


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_connect_stays_on_loopback_without_output_or_leftover_files(runner):
    trace_file = runner.directory / "trace"
    syscalls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    output, errors = runner.run_script(
        """
        import json

        def get_home():
            print("noise")
            return os.environ["HOME"]

        environment, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
        with connect(num_gpus=1):
            home = ray.get(ray.remote(num_gpus=0.5)(get_home).remote())
            silence_ray_data()
            dataset = ray.data.range(3).map_batches(lambda batch: {"x": 2 * batch["id"] + 2})
            doubled = sorted(row["x"] for row in dataset.take_all())
        assert not ray.is_initialized()
        assert dict(os.environ) == environment
        assert signal.getsignal(signal.SIGTERM) == handler
        print(json.dumps({"home": home, "doubled": doubled}))
        """,
        tracer=["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", syscalls, "-o", trace_file],
    )
    assert json.loads(output) == {"home": str(runner.home), "doubled": [2, 4, 6]}
    assert [line for line in errors.splitlines() if not line.startswith("Waiting for Ray")] == []
    assert list(runner.home.iterdir()) == []
    assert list(runner.state_directory.iterdir()) == []
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace_file.read_text()))
    assert addresses, "strace saw no address at all"
    assert [address for address in addresses if not is_loopback(address)] == []


def test_connect_reuses_running_ray_without_stopping_it(runner):
    output, errors = runner.run_script(
        """
        import subprocess

        JOIN_SCRIPT = '''
        import ray
        from wormi_ray.cluster.connection import connect
        with connect(num_gpus=7):
            assert ray.cluster_resources()["GPU"] == 2
        assert not ray.is_initialized()
        '''
        with connect(num_gpus=2):
            with connect(num_gpus=7):
                assert ray.cluster_resources()["GPU"] == 2
            cluster = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
            subprocess.run([sys.executable, "-c", JOIN_SCRIPT], env=cluster, check=True)
            assert ray.get(ray.remote(lambda: "alive").remote()) == "alive"

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # as taskset and Slurm do
        with connect():  # A second start in one process has a new token.
            assert ray.cluster_resources()["CPU"] == 1
            try:
                ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote())
            except ray.exceptions.WorkerCrashedError:
                time.sleep(1)  # Ray's notice comes from another thread.
        """
    )
    assert output == ""
    assert "worker died" in errors


@pytest.mark.parametrize(("quota", "cpus"), [(None, 8), (3.5, 3), (0.5, 1), (32, 8)])
def test_count_usable_cpus_respects_container_quota(monkeypatch, quota, cpus):
    monkeypatch.setattr("multiprocessing.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr("ray._private.utils._get_docker_cpus", lambda: quota)
    assert count_usable_cpus() == cpus


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_connect_leaves_no_process_when_interrupted(runner, interruption):
    driver = runner.start_script(
        """
        @ray.remote
        class UnresponsiveActor:
            def __init__(self):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)

            def wait(self, seconds):
                time.sleep(seconds)

        with connect():
            actor = UnresponsiveActor.remote()
            ray.get(actor.wait.remote(0))
            print("ready", flush=True)
            ray.get(actor.wait.remote(120))
        """
    )
    assert driver.stdout.readline() == "ready\n", driver.stderr.read()
    processes = psutil.Process(driver.pid).children(recursive=True)
    assert len(processes) >= 3

    driver.send_signal(interruption)
    assert driver.wait(timeout=60) != 0
    assert [process for process in processes if is_alive(process)] == []
    assert list(runner.state_directory.iterdir()) == []


def test_idle_worker_survives_when_a_task_reserves_every_cpu(runner):
    output, _ = runner.run_script("""
        @ray.remote
        def get_pid(seconds):
            time.sleep(seconds)
            return os.getpid()

        with connect(num_cpus=2):
            while len(workers := set(ray.get([get_pid.remote(0.5), get_pid.remote(0.5)]))) < 2:
                pass
            ray.get(get_pid.options(num_cpus=2).remote(3))
            print(sum(os.path.exists(f"/proc/{pid}") for pid in workers))
    """)
    assert output.split() == ["2"]


BLOCK_AGENTS_SCRIPT = """
import os, sys, time
if any(argument.endswith(("dashboard/agent.py", "agent/main.py")) for argument in sys.orig_argv):
    while not os.path.exists(os.environ["RELEASE_FILE"]):
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def adverse_start(tmp_path_factory):
    """Start Ray once with a proxy, long temporary paths, and agents that block until a task has run."""
    runner = ScriptRunner(tmp_path_factory.mktemp("adverse"))
    runner.state_directory = runner.state_directory / ("long path é " * 10) / "missing"
    (runner.directory / "sitecustomize.py").write_text(BLOCK_AGENTS_SCRIPT)
    output, errors = runner.run_script("""
        import json, pathlib, urllib3
        from processes import PROXY_VARIABLES, wait_until, run_recording_server

        def download(url):
            import huggingface_hub
            return huggingface_hub.get_session().get(url).status_code

        def read_metrics(port):
            retries = urllib3.Retry(1000, backoff_factor=0.1, backoff_max=0.2)
            return urllib3.request("GET", f"http://127.0.0.1:{port}/metrics", retries=retries).data

        release_file = pathlib.Path("release").absolute()
        long_directory = pathlib.Path("t" * 120).absolute()
        long_directory.mkdir()
        os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
        os.environ.update(RELEASE_FILE=str(release_file), TMPDIR=str(long_directory), HF_HUB_OFFLINE="0")
        os.environ.update(RAY_AUTH_SKIP_METRICS="1", RAY_metrics_report_interval_ms="500")
        with run_recording_server() as (url, request_lines):
            os.environ.update(dict.fromkeys(PROXY_VARIABLES, url), no_proxy="", NO_PROXY="")
            with connect(num_cpus=1):
                niceness = ray.get(ray.remote(lambda: os.nice(0)).remote())
                release_file.touch()
                assert ray.get(ray.remote(download).remote(f"{url}/model")) == 200
                (node,) = ray.nodes()
                metrics_port = node["MetricsExportPort"]
                wait_until(lambda: request_lines[1:] or b"ray_tasks" in read_metrics(metrics_port))
        print(json.dumps({"niceness": niceness, "node": node, "url": url, "request_lines": request_lines}))
    """)
    return SimpleNamespace(**json.loads(output), errors=errors, state_directory=runner.state_directory)


def test_connect_runs_tasks_at_the_callers_niceness_when_agents_are_slow(adverse_start):
    assert adverse_start.niceness == os.nice(0)


def test_connect_sends_only_downloads_to_the_proxy(adverse_start):
    assert adverse_start.request_lines == [f"GET {adverse_start.url}/model HTTP/1.1"]
    assert re.sub(r"Waiting for Ray.*\n", "", adverse_start.errors) == ""


def test_connect_deletes_its_directories_when_ray_tmpdir_is_long(adverse_start):
    assert not Path(adverse_start.node["RayletSocketName"]).parent.exists()
    assert list(adverse_start.state_directory.iterdir()) == []


def test_create_directories_names_ray_tmpdir_when_it_is_a_file(monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", __file__)
    with pytest.raises(BadInput, match="RAY_TMPDIR must be a writable directory"):
        create_directories()
