"""Continuous batching: many requests advance together, in steps of bounded size.

A request is a coroutine. It yields one of three things:

- an int, the cost of the preprocessing that it has just done, in units of one tokenized character;
- an `Admission`, before it allocates memory in proportion to its transcript;
- a `Call`, to be batched with other requests' calls of the same function, and is sent the result.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from wormi_ray.lm.limits import TokenLimits

TIME_SLICE = 2**18
"""The preprocessing cost after which a request is preempted: a few tenths of a second."""


class Admission(NamedTuple):
    """A request's transcript tokens, and how many of them are not cached."""

    token_count: int
    uncached_count: int


class Call(NamedTuple):
    """`function` maps a list of arguments to as many results, and does a bounded amount of work."""

    function: Callable[[list[Any]], Sequence[Any]]
    argument: Any


type RequestCoroutine[Result] = Generator[int | Admission | Call, Any, Result]


@dataclass(eq=False)
class _Job:
    """The scheduling state of one request."""

    key: Hashable
    coroutine: RequestCoroutine[Any]
    blocked_on: Admission | Call | None = None
    preemption_count: int = 0
    """Consecutive time slices that it has used up."""
    token_count: int = 0
    """0 until it is admitted."""
    is_long: bool = False


class Scheduler:
    """Runs requests so that none waits for a longer one to finish its prefill. It isn't thread-safe."""

    def __init__(self, limits: TokenLimits) -> None:
        self._limits = limits
        self._jobs: dict[Hashable, _Job] = {}
        self._finished: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, key: Hashable, coroutine: RequestCoroutine[Any]) -> None:
        """Queue a request, whose result `step` returns under `key`."""
        self._jobs[key] = _Job(key, coroutine)

    def cancel(self, key: Hashable) -> None:
        """Drop a request and free its memory, unless it has finished."""
        if job := self._jobs.pop(key, None):
            job.coroutine.close()

    def list_queued_long(self) -> list[Hashable]:
        """Return the keys of the long requests that wait for admission, oldest first."""
        return [
            key for key, job in self._jobs.items() if job.is_long and isinstance(job.blocked_on, Admission)
        ]

    def step(self) -> dict[Hashable, Any]:
        """Run each pending function once, and return each finished request's result or exception."""
        self._preprocess()
        self._admit()
        called: set[Any] = set()
        while batches := {key: jobs for key, jobs in self._group_calls().items() if key not in called}:
            function, jobs = next(iter(batches.items()))
            called.add(function)
            self._run_batch(function, jobs)
        finished = self._finished
        self._finished = {}
        return finished

    def _preprocess(self) -> None:
        """Start the new requests, and give a time slice to the preempted one that has had the fewest."""
        runnable = [job for job in self._jobs.values() if job.blocked_on is None]
        preempted = sorted(
            (job for job in runnable if job.preemption_count), key=lambda job: job.preemption_count
        )
        for job in [job for job in runnable if not job.preemption_count] + preempted[:1]:
            self._resume(job)

    def _admit(self) -> None:
        """Admit one long request at a time, and short ones in order while the running ones fit the cache."""
        running = [job for job in self._jobs.values() if job.token_count]
        token_count = sum(job.token_count for job in running)
        running_kinds = {job.is_long for job in running}
        is_full = False
        for job in list(self._jobs.values()):
            if not isinstance(admission := job.blocked_on, Admission):
                continue
            if job.is_long in running_kinds:
                is_full |= not job.is_long and token_count + admission.token_count > self._limits.cache_tokens
                if job.is_long or is_full:
                    continue
            job.token_count = admission.token_count
            token_count += admission.token_count
            running_kinds.add(job.is_long)
            self._resume(job)

    def _group_calls(self) -> dict[Any, list[tuple[_Job, Any]]]:
        batches = defaultdict(list)
        for job in self._jobs.values():
            if isinstance(job.blocked_on, Call):
                batches[job.blocked_on.function].append((job, job.blocked_on.argument))
        return batches

    def _run_batch(self, function: Any, calls: Sequence[tuple[_Job, Any]]) -> None:
        """Run `calls` together. If that fails, run each alone, so that only the faulty request fails."""
        try:
            results = function([argument for _, argument in calls])
        except Exception as error:
            if len(calls) == 1:
                self._finish(calls[0][0], error)
                return
        else:
            for (job, _), result in zip(calls, results, strict=True):
                self._resume(job, result)
            return
        for call in calls:
            self._run_batch(function, [call])

    def _resume(self, job: _Job, value: Any = None) -> None:
        """Send `value` to `job`, and run it until it blocks, finishes or uses up a time slice."""
        cost = 0
        try:
            while isinstance(yielded := job.coroutine.send(value), int):
                value = None
                if (cost := cost + yielded) >= TIME_SLICE:
                    job.blocked_on = None
                    job.preemption_count += 1
                    return
        except StopIteration as stop:
            self._finish(job, stop.value)
        except Exception as error:
            self._finish(job, error)
        else:
            job.blocked_on = yielded
            job.preemption_count = 0
            if isinstance(yielded, Admission):
                job.is_long = yielded.uncached_count > self._limits.cache_tokens // 8

    def _finish(self, job: _Job, result: Any) -> None:
        self.cancel(job.key)
        self._finished[job.key] = result


def run_to_completion[Result](
    requests: Sequence[RequestCoroutine[Result]], limits: TokenLimits
) -> list[Result]:
    """Return the results of `requests` in order, or raise the first exception that occurs."""
    scheduler = Scheduler(limits)
    for index, coroutine in enumerate(requests):
        scheduler.add(index, coroutine)
    results: dict[Hashable, Result] = {}
    try:
        while scheduler:
            for key, result in scheduler.step().items():
                if isinstance(result, Exception):
                    raise result
                results[key] = result
    finally:
        for coroutine in requests:
            coroutine.close()
    return [results[index] for index in range(len(requests))]
