"""The `actors` placement, which runs each world model in a separate Ray actor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from wormi_ray.cluster.resources import POLL_TIMEOUT_SECONDS, ResourceAllocator, ResourceRequest
from wormi_ray.cluster.tasks import check_placeable, set_thread_count, translate_ray_errors
from wormi_ray.library.executor import ModelLoaders


class _WorldModelActor:
    """Hosts one world model. Its only state is caches, so Ray may restart it and retry a call."""

    def __init__(self, load_model: Callable[[], Any], thread_count: int) -> None:
        set_thread_count(thread_count)
        self._load_model = load_model
        self._model: Any = None

    def call_model[Result](self, function: Callable[[Any], Result]) -> Result:
        # Load lazily: an exception in the constructor would reach the caller only as a dead actor.
        if self._model is None:
            self._model = self._load_model()
        return function(self._model)


@dataclass(frozen=True)
class ActorExecutor:
    """A `ModelExecutor` whose world models run in Ray actors."""

    handles: Mapping[str, Any]
    resources: ResourceRequest
    """The size of each placement group bundle."""
    agent_bundle: PlacementGroupSchedulingStrategy
    """The bundle reserved for the rest of the agent."""

    def call_models[Result](self, calls: Sequence[tuple[str, Callable[[Any], Result]]]) -> list[Result]:
        """Run each (world model name, function) pair of `calls` concurrently. Return the results in order."""
        result_refs = [self.handles[name].call_model.remote(function) for name, function in calls]
        while True:
            try:
                with translate_ray_errors():
                    return ray.get(result_refs, timeout=POLL_TIMEOUT_SECONDS)
            except GetTimeoutError:
                check_placeable("A world model", self.resources, self.agent_bundle)
            except RayActorError as error:
                raise OSError(f"a world model's actor exceeded its restart limit: {error}") from error


@contextmanager
def start_world_model_actors(allocator: ResourceAllocator, loaders: ModelLoaders) -> Iterator[ActorExecutor]:
    """Start one actor for each of `loaders` and yield their executor. The actors are killed on exit."""
    with allocator.reserve_bundles(len(loaders)) as (group, resources):
        # Retry a call until its actor is marked dead, because Ray detects a lost node only after a delay.
        options: Any = {"max_restarts": 3, "max_task_retries": -1}
        actor_class = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus, **options)(
            _WorldModelActor
        )
        handles: dict[str, Any] = {
            name: actor_class.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index)
            ).remote(load_model, resources.thread_count)
            for bundle_index, (name, load_model) in enumerate(loaders.items())
        }
        try:
            yield ActorExecutor(handles, resources, PlacementGroupSchedulingStrategy(group, len(loaders)))
        finally:
            for handle in handles.values():
                ray.kill(handle)
