"""Runs an ASGI application on Ray Serve as one deployment. Each extra deployment adds 19 ms to a request."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import ray
from ray import serve
from ray.exceptions import ActorDiedError
from ray.serve import metrics
from ray.serve.config import ControllerOptions

from wormi_ray.cluster import haproxy, serve_mends
from wormi_ray.cluster.connection import count_usable_cpus
from wormi_ray.cluster.resources import MAX_THREADS
from wormi_ray.cluster.tasks import set_thread_count
from wormi_ray.cluster.timeouts import (
    HEALTH_CHECK_TIMEOUT_SECONDS,
    SERVE_TIMEOUTS,
    STARTUP_TIMEOUT_SECONDS,
    apply_user_overrides,
    report_wait,
)
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import open_progress_bar

APPLICATION_NAME = "wormi"
DEPLOYMENT_NAME = "agents"
MAX_BATCH_SIZE = 16
MAX_ONGOING_REQUESTS = 64
MAX_QUEUED_REQUESTS = 64
_STICKY_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_LATENCY_BUCKETS_SECONDS = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30]


@serve.ingress()
class _Replica:
    """Builds the ASGI application inside a replica, after setting the replica's thread count."""

    def __init__(self, build_app: Callable[[], Any], replica_count: int) -> None:
        serve_mends.patch_replica_grpc_address()
        reserved_cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        default_thread_count = min(count_usable_cpus() // replica_count, MAX_THREADS)
        set_thread_count(max(int(reserved_cpus or default_thread_count), 1))
        self._app = build_app()

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def bind_application(build_app: Callable[[], Any], replica_count: int, gpus: float) -> serve.Application:
    """Return a Serve application whose `replica_count` replicas each call `build_app` and reserve `gpus`.

    A replica reserves no CPU, so that any number of replicas can start.
    """
    deployment: Any = serve.deployment(
        name=DEPLOYMENT_NAME,
        num_replicas=replica_count,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        max_queued_requests=MAX_QUEUED_REQUESTS,
        max_constructor_retry_count=3,
        health_check_timeout_s=HEALTH_CHECK_TIMEOUT_SECONDS,
        request_router_config={} if haproxy.is_enabled() else {"request_router_class": _STICKY_ROUTER},
        logging_config={"enable_access_log": False},
    )
    return deployment(_Replica).bind(build_app, replica_count)


@contextmanager
def deploy_application(application: serve.Application, host: str, port: int) -> Iterator[None]:
    """Serve `application` on `host` and `port`. Enter once it is ready, and shut Serve down on exit."""
    serve_status = serve.status()
    if serve_status.applications or serve_status.proxies:  # A running Serve would ignore `host` and `port`.
        raise BadInput("Serve already runs on this cluster: use `serve deploy`, or `serve shutdown` first")
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
    try:
        with (
            report_wait("Serve's controller and proxy"),
            # Serve has no setting for how long its client waits for the proxies.
            patch("ray.serve._private.api.HTTP_PROXY_TIMEOUT", STARTUP_TIMEOUT_SECONDS),
            patch("ray.serve._private.client.HTTP_PROXY_TIMEOUT", STARTUP_TIMEOUT_SECONDS),
        ):
            _start_proxies(host, port)
            target = serve.RunTarget(application, APPLICATION_NAME)
            serve.run_many([target], wait_for_applications_running=False)
        with open_progress_bar("Starting the replicas", 1) as advance:
            while (state := serve.status().applications[APPLICATION_NAME]).status != "RUNNING":
                if state.status == "DEPLOY_FAILED":
                    raise _parse_deployment_error(state.deployments[DEPLOYMENT_NAME].message)
                advance(0)
                time.sleep(0.3)
            if haproxy.is_managed():
                haproxy.wait_for_replicas(host, port)
            advance(1)
        yield
    finally:
        serve.shutdown()


def _start_proxies(host: str, port: int) -> None:
    setup_hook = haproxy.CONTROLLER_VARIABLES if haproxy.is_managed() else serve_mends.CONTROLLER_VARIABLES
    variables = setup_hook | apply_user_overrides(SERVE_TIMEOUTS)
    try:
        serve.start(
            http_options={"host": "127.0.0.1" if haproxy.is_managed() else host, "port": port},
            controller_options=ControllerOptions(runtime_env={"env_vars": variables}),
        )
    except ActorDiedError as error:
        raise OSError(f"Serve exited while starting on {host} port {port}: {error}") from error


def _parse_deployment_error(traceback: str) -> Exception:
    _, separator, cause = traceback.strip().rpartition(f"{BadInput.__name__}: ")
    return BadInput(cause) if separator else OSError(f"the replicas failed to start: {traceback}")


def get_metrics_url() -> str:
    """Return the URL of this node's Prometheus metrics."""
    node_id = ray.get_runtime_context().get_node_id()
    local_node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    return f"http://{local_node['NodeManagerAddress']}:{local_node['MetricsExportPort']}/metrics"


def batch_calls(handle_batch: Callable[[list[Any]], Awaitable[list[Any]]]) -> Callable[[Any], Awaitable[Any]]:
    """Return a function of one item, which groups concurrent calls into one call of `handle_batch`.

    Items that arrive while a batch runs form the next batch, so a single request never waits.
    """

    @serve.batch(max_batch_size=MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def decide(items: list[Any]) -> list[Any]:  # Serve's metrics are labeled with this name.
        return await handle_batch(items)

    return decide


class ServingMetrics:
    """The Prometheus metrics that a replica exports."""

    def __init__(self) -> None:
        self.latency = metrics.Histogram(
            "wormi_decision_seconds", "From a request to its decision.", _LATENCY_BUCKETS_SECONDS, ("agent",)
        )
        tags: Any = ("agent", "world_model")
        self.retrievals = metrics.Counter("wormi_retrievals", "Decisions that retrieved a world model.", tags)


get_serving_metrics = cache(ServingMetrics)
