"""Serves one run's agent in one replica. The library on disk is checked for changes before each step."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from wormi_ray.cluster.actor_pool import start_world_model_actors
from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.serve import MAX_BATCH_SIZE, batch_calls, get_serving_metrics
from wormi_ray.cluster.tasks import release_memory
from wormi_ray.config.loader import load_recipe
from wormi_ray.pipeline.describe import describe_library
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.agent import Decision, DecisionRequest
from wormi_ray.serving.decision_queue import DecisionQueue, ServiceUnavailableError
from wormi_ray.serving.episode_matcher import EpisodeMatcher
from wormi_ray.storage.paths import fetch_to_local_path
from wormi_ray.utils.errors import BadInput

CACHED_EPISODE_COUNT = 2 * MAX_BATCH_SIZE


@cache
def _get_worker_thread(method: str) -> ThreadPoolExecutor:
    """Return the single thread that runs every agent of `method`.

    Agents of one method share tokenizers and caches. With a thread for each method, a planner never waits
    for a language model.
    """
    # A planner encodes one frame per request, for which extra intra-op threads would only busy-wait.
    thread_count = 1 if method == "search" else torch.get_num_threads()

    def initialize_thread() -> None:
        torch.get_num_threads()  # Forces torch's lazy initialization, which copies another thread's count.
        torch.set_num_threads(thread_count)

    return ThreadPoolExecutor(1, method, initialize_thread)


class AgentService:
    """Loads the agent of the run at `location`, and reloads it whenever the run's library changes.

    `overrides` are applied to the run's recipe, and `tenant_count` is passed to `ResourceAllocator`.
    """

    def __init__(self, name: str, location: str, overrides: dict[str, Any], tenant_count: int) -> None:
        self.name = name
        self.location = location
        self._overrides = overrides
        self._tenant_count = tenant_count
        self.run = RunDirectory(fetch_to_local_path(location))
        self._agent: Any = None
        self._queue = DecisionQueue()
        self.large_request_lock = asyncio.Lock()
        self._actor_stack = ExitStack()
        self._loaded_library = self._scan_library()
        self._load_agent()
        self._episode_matcher = EpisodeMatcher(4 * CACHED_EPISODE_COUNT)
        self._submit_request = batch_calls(self._submit_batch)

    async def decide(self, request: DecisionRequest) -> Decision:
        """Queue `request`, await its decision, and record the serving metrics."""
        start_time = time.perf_counter()
        tags = {"agent": self.name}
        if self.window is None:
            request = replace(request, episode=self._episode_matcher.match_episode(request))
        future: Future[Decision] = Future()
        try:
            await self._submit_request((future, request))
            decision = await asyncio.wrap_future(future)
        finally:
            future.cancel()  # If the client has disconnected, its request is dropped at the next step.
        metrics = get_serving_metrics()
        metrics.latency.observe(time.perf_counter() - start_time, tags)
        for world_model in decision.world_models:
            metrics.retrievals.inc(tags=tags | {"world_model": world_model.name})
        return decision

    async def call_agent[Result](self, function: Callable[[Any], Result]) -> Result:
        """Return `function(agent)` from the worker thread. Retry if it fails while the library changes."""
        worker_thread = _get_worker_thread(self.recipe.method)
        return await asyncio.wrap_future(worker_thread.submit(self._call_with_retry, function))

    async def describe_agent(self) -> dict[str, Any]:
        """Return the JSON description of the agent and its current library."""
        return await self.call_agent(lambda _: self._description)

    def _call_with_retry[Result](self, function: Callable[[Any], Result]) -> Result:
        while True:
            try:
                self._reload_if_stale()
                return function(self._agent)
            except OSError as error:  # The actors have died, so the next call starts new ones.
                self._agent = None
                raise ServiceUnavailableError(str(error)) from error
            except Exception:
                if self._scan_library() == self._loaded_library:
                    raise

    async def _submit_batch(self, batch: Sequence[tuple[Future[Decision], DecisionRequest]]) -> list[None]:
        """Add `batch` to the queue between two steps, where it joins the requests in progress."""

        def enqueue_batch() -> None:
            if not self._queue:  # A non-empty queue already has a step scheduled.
                worker_thread.submit(self._run_step)
            for future, request in batch:
                self._queue.add(future, request)

        worker_thread = _get_worker_thread(self.recipe.method)
        await asyncio.wrap_future(worker_thread.submit(enqueue_batch))
        return [None] * len(batch)

    def _run_step(self) -> None:
        """Run one step, and schedule the next behind any other calls queued for the worker thread."""
        try:
            self._call_with_retry(lambda agent: self._queue.step(agent, self._raise_unless_request_error))
        except Exception as error:
            self._queue.fail_all(error)
        if self._queue:
            _get_worker_thread(self.recipe.method).submit(self._run_step)

    def _raise_unless_request_error(self, error: Exception) -> None:
        """Raise `error` if dead actors or a change to the library may have caused it."""
        if isinstance(error, OSError) or self._scan_library() != self._loaded_library:
            raise error

    def _scan_library(self) -> set[tuple[str, int, int]]:
        """Return the name, inode and modification time of each world model's directory."""
        while True:
            try:
                entries = [entry for entry in os.scandir(self.run.library) if not entry.name.startswith(".")]
                return {(entry.name, entry.inode(), entry.stat().st_mtime_ns) for entry in entries}
            except FileNotFoundError as error:  # Scan again if a world model was removed concurrently.
                if not self.run.library.exists():
                    raise ServiceUnavailableError(f"the library of {self.name} no longer exists") from error

    def _reload_if_stale(self) -> None:
        if (library := self._scan_library()) != self._loaded_library or not self._agent:
            self._agent = None
            self._loaded_library = library
            self._queue.restart()
            self._actor_stack.close()
            release_memory()
            try:
                self._load_agent()
            except (BadInput, OSError) as error:
                message = str(error).replace(str(self.run.directory), self.name)
                raise ServiceUnavailableError(message) from error

    def _load_agent(self) -> None:
        # Bypass the run's recipe checks: after a removal, retrieval.k may exceed the library's size.
        self.recipe = load_recipe(self.run.recipe_file, self._overrides)
        method = get_method(self.run, self.recipe)
        allocator = ResourceAllocator(self.recipe.device, self.recipe.resources, self._tenant_count)
        self.device_config = method.get_device_config(allocator)
        executor = None
        if self.recipe.placement == "actors":
            loaders = method.get_loaders(self.device_config, CACHED_EPISODE_COUNT)
            executor = self._actor_stack.enter_context(start_world_model_actors(allocator, loaders))
            executor.call_models([(name, bool) for name in loaders])  # Load now, while the files exist.
        agent = method.load_agent(self.device_config, executor, CACHED_EPISODE_COUNT)
        self._description = {
            "name": self.name,
            "observes": self.recipe.observes,
            "env": self.recipe.env.id,
            "splits": list(self.recipe.evaluation.splits),
            "window": agent.window,
            "setup": method.describe_agent(),
            "world_models": describe_library(self.run.get_world_models()),
        }
        self._agent = agent
        self.window = agent.window
