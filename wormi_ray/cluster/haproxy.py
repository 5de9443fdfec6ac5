"""Enables Serve's HAProxy on a local cluster, because its Python proxy uses more CPU than a planner.

Serve's default HAProxy configuration opens two ports on every interface and returns 500 for a lost replica.
Changing that requires Serve's private API, so Ray's minor version is pinned.
"""

import os
import re
import resource
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import urllib3
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

from wormi_ray.cluster.serve_mends import LOST_REPLICA_MESSAGE, answer_503_for_a_lost_replica
from wormi_ray.cluster.timeouts import HEALTH_CHECK_TIMEOUT_SECONDS, STARTUP_TIMEOUT_SECONDS, report_wait

CONTROLLER_VARIABLES = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.patch_config_template"}
_ENABLE_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"
_HOST_VARIABLE = "WORMI_SERVE_HOST"
_POLL_INTERVAL_SECONDS = 0.3
_STATE_DIRECTORY_VARIABLE = "RAY_SERVE_HAPROXY_SERVER_STATE_BASE"


def is_enabled() -> bool:
    """Return whether Serve uses HAProxy, whether `enable_haproxy` or the user enabled it."""
    return os.environ.get(_ENABLE_VARIABLE) == "1"


def is_managed() -> bool:
    """Return whether `enable_haproxy` configured HAProxy."""
    return _HOST_VARIABLE in os.environ


@contextmanager
def enable_haproxy(host: str) -> Iterator[None]:
    """Enable HAProxy for a Ray started in the block. Only HAProxy listens on `host`; the rest is loopback."""
    # Use /tmp, because a Unix socket's path must be short and Serve appends the node ID to it.
    with tempfile.TemporaryDirectory(prefix="wormi-", dir="/tmp") as directory, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        header = f"HTTP/1.1 503 Service Unavailable\r\nContent-Length: {len(LOST_REPLICA_MESSAGE)}"
        Path(directory, "lost.http").write_bytes(f"{header}\r\n\r\n{LOST_REPLICA_MESSAGE}".encode())
        variables = {
            _ENABLE_VARIABLE: "1",
            _HOST_VARIABLE: host,
            _STATE_DIRECTORY_VARIABLE: directory,
            "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": f"{directory}/haproxy.cfg",
            "RAY_SERVE_HAPROXY_SOCKET_PATH": f"{directory}/admin.sock",
            "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": f"{directory}/state",
            "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "hdr(x-session-id)",  # Round-robin without the header.
            "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",  # Uploads survive another replica's restart.
            "RAY_SERVE_HAPROXY_MAXCONN": str(min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 4, 2048)),
            "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
            "RAY_SERVE_HAPROXY_NBTHREAD": "1",
            "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": str(STARTUP_TIMEOUT_SECONDS),
            "RAY_SERVE_HAPROXY_TUNE_BUFSIZE": str(2**18),  # A planner's request fits in one buffer.
            "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(probe.getsockname()[1]),
            "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
            "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # The agents have dedicated threads.
        }
        probe.close()
        with patch.dict(os.environ, variables):
            yield


def wait_for_replicas(host: str, port: int) -> None:
    """Poll `host` and `port` until HAProxy routes to the replicas, which is shortly after they start."""
    retries = urllib3.Retry(
        int(STARTUP_TIMEOUT_SECONDS / _POLL_INTERVAL_SECONDS),
        read=3,
        status_forcelist=[404, 503],
        backoff_factor=0.1,
        backoff_max=_POLL_INTERVAL_SECONDS,
    )
    pool = urllib3.HTTPConnectionPool(host, port, timeout=HEALTH_CHECK_TIMEOUT_SECONDS)
    try:
        with pool, report_wait("HAProxy to reach the replicas"):
            pool.request("GET", "/healthz", retries=retries)
    except urllib3.exceptions.HTTPError as error:
        raise OSError(f"the replicas started, but HAProxy cannot reach them: {error}") from error


def patch_config_template() -> None:
    """Patch Serve's HAProxy configuration template. Ray calls this as a worker setup hook."""
    from ray.serve._private import haproxy

    answer_503_for_a_lost_replica()  # For the Python proxy, which is HAProxy's fallback.
    template = haproxy.HAPROXY_CONFIG_TEMPLATE
    for pattern, replacement in {
        r"frontend prometheus\n(?: .*\n)+": "",
        r"listen stats\n(?: .*\n)+": "",
        r" *log \{\{ config.log_target .*\n": "",
        # If a replica dies on a reused connection, HAProxy disconnects the client without a response.
        # Having the replica close the connection would truncate an error sent before the body is read.
        r"http-reuse always": r"\g<0>\n    default-server pool-max-conn 0\n    option forwardfor",
        # By default a replica leaves the pool when it takes over 5 seconds to pass two health checks.
        r"option log-health-checks": rf"\g<0>\n    timeout check {HEALTH_CHECK_TIMEOUT_SECONDS}s",
        # Without this header, a replica copies each body in a separate task before the size limit applies.
        r"frontend http_frontend": r"\g<0>\n    http-request set-header x-request-disconnect-disabled ?1",
        r"\{\{ config.frontend_host \}\}": os.environ[_HOST_VARIABLE],
        r"\{\{ config.error_file_path \}\}": f"{os.environ[_STATE_DIRECTORY_VARIABLE]}/lost.http",
    }.items():
        template, match_count = re.subn(pattern, replacement, template)
        assert match_count, f"Serve's HAProxy configuration no longer has {pattern}"
    vars(haproxy).update(HAPROXY_CONFIG_TEMPLATE=template, haproxy_metrics_auth_required=lambda: False)
