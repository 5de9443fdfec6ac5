"""The directories, sockets and ports of a local Ray node, which `ray.init` has no arguments for."""

import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._private import node
from ray._private.parameter import RayParams
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]

from wormi_ray.utils.errors import BadInput

_MAX_SOCKET_DIRECTORY_BYTES = 90  # A Unix socket's path has at most 107 bytes, including the file name.
_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)


def create_directories() -> tuple[str, str]:
    """Create a state directory under RAY_TMPDIR, and return it with the directory for Unix sockets.

    The two are the same unless the path is too long for a socket. The caller deletes both.
    """
    parent = Path(os.environ.get("RAY_TMPDIR") or "/tmp")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        state_directory = tempfile.mkdtemp(prefix="wormi-", dir=parent)
    except OSError as error:
        raise BadInput(f"RAY_TMPDIR must be a writable directory, but {parent} isn't: {error}") from error
    if len(os.fsencode(state_directory)) <= _MAX_SOCKET_DIRECTORY_BYTES:
        return state_directory, state_directory
    return state_directory, tempfile.mkdtemp(prefix="wormi-", dir="/tmp")


@contextmanager
def reserve_agent_ports() -> Iterator[dict[str, int]]:
    """Yield a loopback port for each server of Ray's agents, keyed by its name in `RayParams`.

    If the agents choose their own ports, the raylet aborts unless they start within a hard-coded 15 seconds.
    Inside the block Linux assigns the ports to no other socket, but a server with SO_REUSEADDR can bind one.
    """
    with ExitStack() as stack:
        reservations = {name: stack.enter_context(socket.socket()) for name in _AGENT_PORTS}
        for reservation in reservations.values():
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
        yield {name: reservation.getsockname()[1] for name, reservation in reservations.items()}


@contextmanager
def configure_node(socket_directory: str, agent_ports: Mapping[str, int]) -> Iterator[None]:
    """Make `ray.init` inside the block use `agent_ports`, and create its sockets in `socket_directory`."""

    class LocalNode(node.Node):
        def __init__(self, ray_params: RayParams, **options: Any) -> None:
            ray_params.update(
                raylet_socket_name=f"{socket_directory}/raylet",
                plasma_store_socket_name=f"{socket_directory}/plasma_store",
                **agent_ports,
            )
            super().__init__(ray_params, **options)

        def start_ray_processes(self) -> None:
            """Write the port file of the one agent port that Ray doesn't pass to the raylet."""
            port = agent_ports["dashboard_agent_listen_port"]
            persist_port(self._session_dir, self._node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
            super().start_ray_processes()

        def start_api_server(self, **options: Any) -> None:
            """Start nothing: with no dashboard, it only queries cloud metadata services."""

    with patch.object(node, "Node", LocalNode):
        yield
