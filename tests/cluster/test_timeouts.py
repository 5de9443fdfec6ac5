"""Start-up on an overloaded machine, simulated by delaying or suspending one process."""

import queue
import threading

import psutil
import pytest
import urllib3
from fastapi import FastAPI

from processes import find_free_port
from wormi_ray.cluster import resources, serve, serve_mends, timeouts
from wormi_ray.config.resources import ResourceConfig
from wormi_ray.utils.errors import BadInput


def test_report_wait_prints_progress_while_the_block_runs(monkeypatch):
    lines = queue.Queue()
    monkeypatch.setattr(timeouts, "_PROGRESS_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(timeouts, "log_message", lines.put)
    with timeouts.report_wait("Ray"):
        assert [lines.get(timeout=60).partition(" (")[0] for _ in range(2)] == ["Waiting for Ray"] * 2


def test_apply_user_overrides_prefers_the_environment(monkeypatch):
    monkeypatch.setenv("FIRST_TIMEOUT_S", "7")
    variables = timeouts.apply_user_overrides({"FIRST_TIMEOUT_S": "600", "SECOND_TIMEOUT_S": "120"})
    assert variables == {"FIRST_TIMEOUT_S": "7", "SECOND_TIMEOUT_S": "120"}


def test_reserve_bundles_waits_past_timeout_when_the_raylet_is_slow(cluster, monkeypatch):
    monkeypatch.setattr(resources, "POLL_TIMEOUT_SECONDS", 1)
    allocator = resources.ResourceAllocator("cpu", ResourceConfig())
    (raylet,) = [child for child in psutil.Process().children() if child.name() == "raylet"]
    raylet.suspend()
    threading.Timer(1.5, raylet.resume).start()
    with allocator.reserve_bundles(1) as (group, _):
        assert resources.placement_group_table(group)["state"] == "CREATED"


def test_reserve_bundles_fails_when_resources_are_reserved(cluster, monkeypatch):
    monkeypatch.setattr(resources, "POLL_TIMEOUT_SECONDS", 1)
    allocator = resources.ResourceAllocator("cpu", ResourceConfig())
    with (
        allocator.reserve_bundles(1),
        pytest.raises(BadInput, match="can't be placed"),
        allocator.reserve_bundles(1),
    ):
        pass


@pytest.mark.slow
def test_deploy_application_serves_requests_when_the_proxy_starts_slowly(cluster, monkeypatch, capsys):
    callback_variable = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
    monkeypatch.setitem(serve_mends.CONTROLLER_VARIABLES, callback_variable, "processes.delay_serve_proxy")
    port = find_free_port()
    with serve.deploy_application(serve.bind_application(FastAPI, 1, 0), "127.0.0.1", port):
        retries = urllib3.Retry(20, status_forcelist=[404, 503], backoff_factor=0.1, backoff_max=5)
        response = urllib3.request(
            "GET", f"http://127.0.0.1:{port}/openapi.json", retries=retries, timeout=120
        )
    assert response.json()["info"]["title"] == "FastAPI"
    assert "Waiting for Serve's controller and proxy" in capsys.readouterr().err
