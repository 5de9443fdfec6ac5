"""Allocates CPUs and GPUs to tasks and actors. A request that cannot fit fails and is never left pending."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from wormi_ray.cluster.connection import connect
from wormi_ray.cluster.timeouts import report_wait
from wormi_ray.config.resources import ResourceConfig
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message

POLL_TIMEOUT_SECONDS = 5
"""How long to block on Ray before checking that the pending work can still be scheduled."""
MAX_THREADS = 8
_FIRST_WORKER_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class ResourceRequest:
    """An amount of CPUs and GPUs, possibly fractional. It also describes the capacity of a node."""

    cpus: float = 1
    gpus: float = 0

    @property
    def thread_count(self) -> int:
        return max(int(self.cpus), 1)

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU and {self.gpus:g} GPU"

    def fits_any_node(self, nodes: Sequence[ResourceRequest]) -> bool:
        """Return whether at least one of `nodes` has the capacity for this request."""
        return any(node.cpus >= self.cpus and node.gpus >= self.gpus for node in nodes)


def list_live_nodes() -> list[ResourceRequest]:
    """Return the capacity of each live node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [ResourceRequest(node.get("CPU", 0), node.get("GPU", 0)) for node in nodes]


def _wait_for_first_worker() -> None:
    """Wait for a node with a CPU. On Kubernetes the head often has none, and starts before the workers."""
    for second in range(_FIRST_WORKER_TIMEOUT_SECONDS):
        if any(node.cpus for node in list_live_nodes()):
            return
        if not second % 30:
            log_message("Waiting for a node with a CPU")
        time.sleep(1)


def _wait_until_placed(group: PlacementGroup) -> bool:
    """Return whether `group` was placed. Wait past the timeout only while Ray has not rejected it."""
    with report_wait("Ray to reserve the actors' resources"):
        while not group.wait(POLL_TIMEOUT_SECONDS):
            state = placement_group_table(group)["stats"]["scheduling_state"]
            if state not in ("QUEUED", "SCHEDULING_STARTED", "FINISHED"):
                return False
    return True


class ResourceAllocator:
    """Sizes the resource requests of tasks and actors from the cluster's live nodes.

    `device` is "cpu", "cuda" or "auto". By default, actors use at most 1 / `tenant_count` of the cluster.
    """

    def __init__(self, device: str, config: ResourceConfig, tenant_count: int = 1) -> None:
        self._config = config
        self._tenant_count = tenant_count
        _wait_for_first_worker()
        self.on_gpu = device == "cuda" or (device == "auto" and any(node.gpus for node in list_live_nodes()))
        self.refresh_nodes()

    def refresh_nodes(self) -> None:
        """Update `total` from the live nodes. Raises BadInput if no node can run a task."""
        self._nodes = list_live_nodes()
        self.total = ResourceRequest(
            sum(node.cpus for node in self._nodes), sum(node.gpus for node in self._nodes)
        )
        request = ResourceRequest(1, self._config.task_gpus if self.on_gpu else 0)
        if not request.fits_any_node(self._nodes):
            raise BadInput(f"a task requests {request} on one node, but the whole cluster has {self.total}")

    def compute_task_resources(self, task_count: int) -> ResourceRequest:
        """Return the resources for each of `task_count` concurrent tasks that run models."""
        if self.on_gpu:
            return ResourceRequest(1, self._config.task_gpus)
        max_node_cpus = max(node.cpus for node in self._nodes)
        return ResourceRequest(max(min(self.total.cpus // task_count, max_node_cpus, MAX_THREADS), 1))

    def count_task_slots(self) -> int:
        """Return the maximum number of model tasks that can run concurrently."""
        gpu_slots = self.total.gpus / self._config.task_gpus if self.on_gpu else math.inf
        return int(min(self.total.cpus, gpu_slots))

    def compute_actor_resources(self, actor_count: int) -> ResourceRequest:
        """Return the resources for each of `actor_count` actors: as configured, or else an equal fraction."""
        usable_cpus = sum(node.cpus for node in self._nodes if node.gpus or not self.on_gpu)
        gpus = (self._config.actor_gpus or self.compute_gpu_fraction(actor_count)) if self.on_gpu else 0
        cpus = self._config.actor_cpus or self._compute_fraction(usable_cpus, actor_count)
        return ResourceRequest(cpus, gpus)

    def compute_gpu_fraction(self, actor_count: int = 1) -> float:
        """Return the fraction of one GPU for each of `actor_count` actors, or 0 on CPU."""
        return self._compute_fraction(self.total.gpus, actor_count) if self.on_gpu else 0

    def _compute_fraction(self, device_count: float, actor_count: int) -> float:
        """Return the largest 1/n that fits, because a fractional request cannot span two devices."""
        actors_per_device = math.ceil(actor_count * self._tenant_count / device_count)
        return math.floor(10_000 / actors_per_device) / 10_000  # Ray's resolution is 0.0001.

    @contextmanager
    def reserve_bundles(self, world_model_count: int) -> Iterator[tuple[PlacementGroup, ResourceRequest]]:
        """Yield a placement group of `world_model_count` + 1 equal bundles, and the size of one bundle.

        The last bundle is for the rest of the agent. Raises BadInput if the group cannot be placed.
        """
        bundle_count = world_model_count + 1
        resources = self.compute_actor_resources(bundle_count)
        description = (
            f"placement=actors requests {bundle_count} × ({resources}), "
            f"for {world_model_count} world models and the agent"
        )
        if (
            resources.cpus * bundle_count > self.total.cpus + 1e-9
            or resources.gpus * bundle_count > self.total.gpus + 1e-9
        ):
            raise BadInput(f"{description}, but the cluster has {self.total}")
        bundle = {"CPU": resources.cpus} | ({"GPU": resources.gpus} if resources.gpus else {})
        group = placement_group([bundle] * bundle_count, strategy="SPREAD")
        try:
            if not _wait_until_placed(group):
                available = ray.available_resources()
                raise BadInput(
                    f"{description}, which can't be placed: the cluster has {self.total}, "
                    f"with {ResourceRequest(available.get('CPU', 0), available.get('GPU', 0))} free"
                )
            yield group, resources
        finally:
            remove_placement_group(group)


@contextmanager
def open_allocator(device: str, config: ResourceConfig) -> Iterator[ResourceAllocator]:
    """Connect to Ray for the duration of the block, and yield an allocator for `device` and `config`."""
    with connect():
        allocator = ResourceAllocator(device, config)
        log_message(f"Ray has {allocator.total}")
        yield allocator
