"""Runs jobs as concurrent Ray tasks, and streams their progress to the driver."""

import ctypes
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import (
    NodeDiedError,
    ObjectStoreFullError,
    OutOfDiskError,
    OutOfMemoryError,
    RayTaskError,
    WorkerCrashedError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from wormi_ray.cluster.resources import POLL_TIMEOUT_SECONDS, ResourceRequest, list_live_nodes
from wormi_ray.rollout.timeout import SimulatorError
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator, open_progress_bar

_GRACE_SECONDS = 1


class NodeLostError(OSError):
    """The remaining nodes cannot satisfy a pending resource request, for which Ray would wait forever."""


@dataclass(frozen=True)
class TaskFailure:
    """The result of a task whose simulator or worker failed."""

    cause: str | None
    """The simulator's error message, or None if the worker died."""


def set_thread_count(thread_count: int) -> None:
    """Set the number of PyTorch intra-op threads to `thread_count`."""
    import torch  # Imported lazily, because workers that only collect episodes don't need it.

    torch.set_num_threads(thread_count)


def release_memory() -> None:
    """Run the garbage collector and return free heap pages to the OS.

    Forward hooks create reference cycles and glibc retains freed pages, so a worker's resident memory
    otherwise grows with each model load.
    """
    gc.unfreeze()  # Serve freezes every object that a replica created at startup.
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _run_job(job: Callable[[], ProgressGenerator[Any]], thread_count: int | None) -> Iterator[Any]:
    """Yield the progress increments of `job`, then its result in a 1-tuple to distinguish it from them."""
    if thread_count:
        set_thread_count(thread_count)
    try:
        result = yield from job()
    except SimulatorError as error:
        result = TaskFailure(str(error))
    except (BadInput, OSError) as error:
        result = _copy_error(error)  # If it were raised, Ray would log a traceback for all but the first job.
    if thread_count:
        release_memory()
    yield (result,)


def _copy_error(error: BadInput | OSError) -> BadInput | OSError:
    """Drop the traceback, which references the job's models, and the subclass, which may not unpickle."""
    if isinstance(error, BadInput):
        return BadInput(str(error))
    return OSError(error.errno, error.strerror, error.filename) if error.strerror else OSError(str(error))


def run_tasks[Result](
    title: str,
    total_steps: int,
    jobs: Sequence[Callable[[], ProgressGenerator[Result]]],
    resources: ResourceRequest | None = None,
    bundle: PlacementGroupSchedulingStrategy | None = None,
    retry: bool = True,
) -> list[Result]:
    """Run each of `jobs` as a Ray task, and return the results in order.

    `title` names the tasks and a progress bar of `total_steps`. Each task reserves `resources`, in `bundle`
    if one is given; without `resources`, it has one CPU and must run no model. If a worker dies, Ray reruns
    its job, unless `retry` is False: the result is then a `TaskFailure`.
    """
    request = resources or ResourceRequest()
    # Ray terminates a worker that held a GPU, which frees its memory, only if num_gpus is declared here
    # and not in options().
    task: Any = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus)(_run_job)
    task = task.options(
        name=title, scheduling_strategy=bundle or "DEFAULT", **{} if retry else {"max_retries": 0}
    )
    thread_count = resources.thread_count if resources else None
    index_by_stream = {task.remote(job, thread_count): index for index, job in enumerate(jobs)}
    results: dict[int, Result] = {}
    try:
        with open_progress_bar(title, total_steps) as advance, translate_ray_errors():
            while index_by_stream:
                advance(0)
                ready_streams: list[Any] = ray.wait(list(index_by_stream), timeout=POLL_TIMEOUT_SECONDS)[0]
                if not ready_streams:
                    check_placeable(title, request, bundle)
                for stream in ready_streams:
                    match _read_next_item(stream, retry):
                        case (BadInput() | OSError() as error,):
                            raise error
                        case (result,):
                            results[index_by_stream.pop(stream)] = result
                        case step_count:
                            advance(step_count)
    finally:
        _cancel_tasks(list(index_by_stream))
    return [results[index] for index in range(len(jobs))]


def _cancel_tasks(streams: Sequence[Any]) -> None:
    """Cancel the tasks of `streams` that are still running after a grace period.

    Ray can abort the driver if a task is canceled just as it ends, and jobs tend to fail simultaneously.
    """
    pending_refs = [stream.completed() for stream in streams]
    try:
        if pending_refs:
            pending_refs = ray.wait(pending_refs, num_returns=len(pending_refs), timeout=_GRACE_SECONDS)[1]
    finally:  # A second Ctrl-C only shortens the grace period.
        for pending_ref in pending_refs:
            ray.cancel(pending_ref, force=True)


def _read_next_item(stream: Any, retry: bool) -> Any:
    try:
        return ray.get(next(stream))
    except NodeDiedError, WorkerCrashedError:
        if retry:
            raise
        return (TaskFailure(None),)


def check_placeable(
    title: str, resources: ResourceRequest, bundle: PlacementGroupSchedulingStrategy | None
) -> None:
    """Raise NodeLostError, naming `title`, if no live node fits `resources` or `bundle` has lost a node."""
    is_intact = not bundle or ray.util.placement_group_table(bundle.placement_group)["state"] == "CREATED"
    if not (is_intact and resources.fits_any_node(list_live_nodes())):
        raise NodeLostError(f"{title} lost a node that it needs for {resources}: run the command again")


def check_shared_paths(*paths: Path) -> None:
    """Raise BadInput unless `paths` exist on every node with a CPU. Workers access a run's files directly."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    local_node_id = ray.get_runtime_context().get_node_id()
    find_missing_path: Any = ray.remote(num_cpus=0)(
        lambda: next((path for path in paths if not path.exists()), None)
    )
    node_by_ref = {
        find_missing_path.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], True)
        ).remote(): node
        for node in nodes
        if node["NodeID"] != local_node_id
    }
    for result_ref, node in node_by_ref.items():
        if missing_path := ray.get(result_ref):
            raise BadInput(
                f"{missing_path} does not exist on node {node['NodeManagerAddress']}: store runs, episodes "
                "and WORMI_CACHE on a file system that every node mounts"
            )


@contextmanager
def translate_ray_errors() -> Iterator[None]:
    """Re-raise worker failures that the user can fix as BadInput or OSError, which print as one line."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, BadInput | OSError):
            raise error.cause from None
        raise
    except OutOfMemoryError as error:
        raise OSError("a worker ran out of memory: use a smaller model or batch_size") from error
    except (ObjectStoreFullError, OutOfDiskError) as error:
        raise OSError("Ray's temporary directory is on a full disk: set RAY_TMPDIR to another") from error
    except WorkerCrashedError as error:
        raise OSError("a worker crashed on every retry: set RAY_LOG_TO_DRIVER=1 to see its output") from error
