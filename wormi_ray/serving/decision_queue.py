"""The queue of requests that a served agent has accepted and not yet decided."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from wormi_ray.lm.limits import TokenLimits, read_cache_tokens
from wormi_ray.lm.scheduler import RequestCoroutine, Scheduler
from wormi_ray.rollout.agent import Decision, DecisionRequest

DEFAULT_CACHE_TOKENS = 16_384
MAX_QUEUED_LONG_REQUESTS = 32
"""The maximum number of waiting long requests. More would exhaust a replica's ongoing request slots."""


class ServiceUnavailableError(Exception):
    """A valid request cannot be served at present. It maps to HTTP status 503."""


class DecisionQueue:
    """Holds pending requests across reloads: when the library changes, they restart with the new agent.

    It isn't thread-safe, but any thread may cancel a future.
    """

    def __init__(self) -> None:
        self._requests: dict[Any, DecisionRequest] = {}
        self._scheduler: Scheduler | None = None
        self._scheduled: set[Any] = set()

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, future: Future[Decision], request: DecisionRequest) -> None:
        """Queue `request`, whose decision or exception `future` receives."""
        self._requests[future] = request

    def restart(self) -> None:
        """Drop all progress, and with it every reference to the agent."""
        self._scheduler = None
        self._scheduled.clear()

    @torch.inference_mode()
    def step(self, agent: Any, check_error: Callable[[Exception], None]) -> None:
        """Advance the requests by one step of `agent`'s scheduler, and resolve the finished ones' futures.

        `check_error` gets each request's exception first. If it raises, `restart` must be called.
        """
        if self._scheduler is None:
            self._scheduler = Scheduler(_apply_limits(agent))
        for future, request in list(self._requests.items()):
            if future.cancelled():
                self._resolve_future(future, None)
            elif future not in self._scheduled:
                self._scheduled.add(future)
                self._scheduler.add(future, _decide_in_steps(agent, request))
        for future, result in self._scheduler.step().items():
            if isinstance(result, Exception):
                check_error(result)
            self._resolve_future(future, result)
        for future in self._scheduler.list_queued_long()[MAX_QUEUED_LONG_REQUESTS:]:
            self._resolve_future(
                future,
                ServiceUnavailableError(f"{MAX_QUEUED_LONG_REQUESTS} long requests are already queued"),
            )

    def fail_all(self, error: Exception) -> None:
        """Resolve every unfinished request's future with `error`."""
        for future in list(self._requests):
            self._resolve_future(future, error)

    def _resolve_future(self, future: Any, result: Any) -> None:
        del self._requests[future]
        self._scheduled.discard(future)
        if self._scheduler is not None:
            self._scheduler.cancel(future)
        if future.set_running_or_notify_cancel():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)


def _apply_limits(agent: Any) -> TokenLimits:
    """Apply the server's limits to a text agent: a transcript must fit in the cache at any context length."""
    if agent.window is not None:
        return TokenLimits.for_device(torch.device("cpu"))  # Unused: a planner has no tokens.
    cache_tokens = read_cache_tokens(DEFAULT_CACHE_TOKENS)
    agent.limits = replace(agent.limits, cache_tokens=cache_tokens, transcript_tokens=cache_tokens)
    return agent.limits


def _decide_in_steps(agent: Any, request: DecisionRequest) -> RequestCoroutine[Decision]:
    if agent.window is None:
        return (yield from agent.decide_in_steps(request))
    return agent.decide([request])[0]
