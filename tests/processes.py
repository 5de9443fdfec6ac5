"""Servers and clusters in subprocesses, on free loopback ports."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

BIN_DIRECTORY = Path(sys.executable).parent
PROXY_VARIABLES = [
    name
    for scheme in ("http", "https", "all", "grpc")
    for name in (f"{scheme}_proxy", f"{scheme}_proxy".upper())
]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get_subprocess_environment(**extra_variables):
    """Return `os.environ` with `extra_variables`, and without those of the tests' Ray cluster."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "WORMI_"))}
    variables["RAY_worker_niceness"] = "0"
    return (
        variables
        | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{variables['PATH']}"}
        | {name: str(value) for name, value in extra_variables.items()}
    )


@contextmanager
def start_process(*command, **options):
    """Yield the process of `command`. On exit, terminate it and kill its descendants."""
    process = psutil.Popen(list(map(str, command)), text=True, stdout=subprocess.PIPE, **options)
    try:
        yield process
    finally:
        process_tree = []
        with suppress(psutil.NoSuchProcess):
            process_tree = [process, *process.children(recursive=True)]
            process.terminate()
            psutil.wait_procs([process], timeout=30)
        for member in process_tree:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(predicate, timeout_seconds=120):
    """Poll `predicate` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(0.05)
    return result


@contextmanager
def run_recording_server():
    """Yield a loopback server's URL and the request lines it receives. It answers GET with `{}`.

    It can stand in for a proxy: a request sent through a proxy is a CONNECT, or has an absolute URL.
    """
    request_lines = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

        def log_request(self, *_):
            request_lines.append(self.requestline)

        def log_error(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", request_lines
        finally:
            server.shutdown()


def delay_serve_proxy():
    """Block a starting Serve proxy for longer than Serve's three default readiness checks of 5 seconds."""
    time.sleep(20)
    return []
