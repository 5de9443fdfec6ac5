"""Start-up and health-check timeouts for an overloaded machine, and progress lines for long waits.

Ray's and Serve's defaults are 5 to 60 seconds. A process that exits is still detected immediately.
"""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from wormi_ray.utils.progress import log_message

STARTUP_TIMEOUT_SECONDS = 600
HEALTH_CHECK_TIMEOUT_SECONDS = 120
_PROGRESS_INTERVAL_SECONDS = 15

RAY_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": str(STARTUP_TIMEOUT_SECONDS),
    "RAY_agent_register_timeout_ms": str(1000 * STARTUP_TIMEOUT_SECONDS),
    "RAY_worker_register_timeout_seconds": str(STARTUP_TIMEOUT_SECONDS),
    "RAY_health_check_timeout_ms": str(1000 * HEALTH_CHECK_TIMEOUT_SECONDS),
}
SERVE_TIMEOUTS = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": str(STARTUP_TIMEOUT_SECONDS),
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": str(HEALTH_CHECK_TIMEOUT_SECONDS),
}


def apply_user_overrides(defaults: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables in `defaults`, each with the user's value if it is set."""
    return {name: os.environ.get(name, default) for name, default in defaults.items()}


@contextmanager
def report_wait(subject: str) -> Iterator[None]:
    """Print a periodic line that names `subject` until the block ends. A short block prints nothing."""
    start_time = time.monotonic()
    finished = threading.Event()

    def print_progress() -> None:
        while not finished.wait(_PROGRESS_INTERVAL_SECONDS):
            log_message(f"Waiting for {subject} ({time.monotonic() - start_time:.0f} s)")

    threading.Thread(target=print_progress, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
