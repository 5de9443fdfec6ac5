"""Patches for two behaviors that Serve has no setting for.

They use Serve's private API, so Ray's minor version is pinned.
"""

from typing import Any

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray.exceptions import RayActorError

CONTROLLER_VARIABLES = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.answer_503_for_a_lost_replica"}
"""Environment variables for Serve's controller. The proxies inherit them."""
LOST_REPLICA_MESSAGE = "The replica was lost. Retry the request."


def answer_503_for_a_lost_replica() -> None:
    """Make the proxy return 503, not 500, for requests whose replica died: another can serve a retry."""
    from ray.serve._private import proxy
    from ray.serve._private.proxy_request_response import ResponseStatus

    get_original_status = proxy.get_http_response_status

    def get_status(error: BaseException, *args: Any) -> Any:
        if isinstance(error, RayActorError):
            return ResponseStatus(code=503, is_error=True, message=LOST_REPLICA_MESSAGE)
        return get_original_status(error, *args)

    vars(proxy)["get_http_response_status"] = get_status


def patch_replica_grpc_address() -> None:
    """Bind a replica's gRPC port to its node's address. Serve binds every interface, even on a local Ray."""
    from ray._common.network_utils import build_address
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    address = build_address(ray.util.get_node_ip_address(), 0)
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)
