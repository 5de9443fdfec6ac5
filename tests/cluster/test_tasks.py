"""Error handling and cancellation in `run_tasks`."""

import gc
import os
import time
from functools import partial
from urllib.error import HTTPError

import psutil
import pytest
import ray

from processes import wait_until
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.utils.errors import BadInput


def run_failing_jobs(directory, *delays):
    """Run two jobs that each write their PID to `directory`, wait for the other's, and fail after a delay."""

    def job(index):
        (directory / str(index)).write_text(str(os.getpid()))
        deadline = time.monotonic() + 60
        while sum(bool(file.read_text()) for file in directory.iterdir()) < 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(delays[index])
        raise BadInput("no such room")
        yield

    with pytest.raises(BadInput, match=r"^no such room$"):
        run_tasks("Failing", 2, [partial(job, index) for index in range(2)])


def test_run_tasks_raises_one_error_without_canceling_when_jobs_fail_together(cluster, monkeypatch, tmp_path):
    canceled_tasks = []
    logged_errors = []
    monkeypatch.setattr("wormi_ray.cluster.tasks._GRACE_SECONDS", 30)  # for a busy machine
    monkeypatch.setattr(ray, "cancel", lambda task, force: canceled_tasks.append(task))
    monkeypatch.setattr("ray._private.worker._unhandled_error_handler", logged_errors.append)
    run_failing_jobs(tmp_path, 0, 0.05)
    gc.collect()  # Ray logs an unfetched error soon after its last reference is dropped.
    time.sleep(1)
    assert not canceled_tasks
    assert not [error for error in logged_errors if "no such room" in str(error)]


def test_run_tasks_kills_running_jobs_when_one_fails(cluster, tmp_path):
    run_failing_jobs(tmp_path, 0, 600)
    worker_pid = int((tmp_path / "1").read_text())
    wait_until(lambda: not psutil.pid_exists(worker_pid), 30)


@pytest.mark.parametrize(
    "make_error",
    [partial(HTTPError, "url", 404, "Not Found", {}, None), partial(OSError, 28, "No space left", "weights")],
)
def test_run_tasks_preserves_os_error_message(cluster, make_error):
    def job():
        raise make_error()
        yield

    with pytest.raises(OSError) as error_info:
        run_tasks("Failing", 1, [job])
    assert (str(error_info.value), error_info.value.strerror) == (str(make_error()), make_error().strerror)
