"""Runs sweep trials on Ray Tune. A trial only coordinates: it submits its work as ordinary Ray tasks."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol
from unittest.mock import patch

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

TrialParameters = dict[str, Any]
RoundResult = dict[str, Any]
"""The metrics that a trial reports after one round. The sweep maximizes `score`."""

_TUNE_VARIABLES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler ends the sweep on Ctrl-C as if it were complete.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "64",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class TrialSource(Protocol):
    """Proposes trials and persists their results. Tune's state is never read, because a kill can lose it."""

    def propose_trial(self) -> TrialParameters | None:
        """Return the parameters of the next trial, or None if there are no more."""
        ...

    def finish_trial(self, values: TrialParameters, rounds: Sequence[RoundResult], /) -> None:
        """Store the results of all `rounds` of the trial with the parameters `values`."""
        ...


class _Searcher(Searcher):
    """Adapts a `TrialSource` to Tune's searcher interface."""

    def __init__(self, trial_source: TrialSource, max_concurrency: int) -> None:
        super().__init__("score", "max")
        self._trial_source = trial_source
        self._max_concurrency = max_concurrency
        self._running_trials: dict[str, TrialParameters] = {}
        self._round_results: dict[str, dict[int, RoundResult]] = defaultdict(dict)

    def suggest(self, trial_id: str) -> Any:
        if len(self._running_trials) >= self._max_concurrency:
            return None
        if (parameters := self._trial_source.propose_trial()) is None:
            return Searcher.FINISHED
        self._running_trials[trial_id] = parameters
        return parameters

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._round_results[trial_id][result["round"]] = result

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        parameters = self._running_trials.pop(trial_id)
        if result and not error:
            self.on_trial_result(trial_id, result)
            self._trial_source.finish_trial(parameters, list(self._round_results.pop(trial_id).values()))

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Heartbeat(tune.Callback):
    """Calls `on_heartbeat` after each step of Tune's event loop."""

    def __init__(self, on_heartbeat: Callable[[], None]) -> None:
        self._on_heartbeat = on_heartbeat

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._on_heartbeat()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def create_asha_scheduler(
    round_count: int, reduction_factor: float, previous_trials: Sequence[Sequence[RoundResult]]
) -> ASHAScheduler:
    """Create an ASHA scheduler for `round_count` rounds that promotes 1 / `reduction_factor` of the trials.

    `previous_trials` are replayed, so that a resumed sweep stops as many trials as an uninterrupted one.
    """
    scheduler: Any = ASHAScheduler("round", "score", "max", round_count, reduction_factor=reduction_factor)
    for index, results in enumerate(previous_trials):
        trial = SimpleNamespace(trial_id=f"previous-{index}")
        scheduler.on_trial_add(None, trial)
        for result in results:
            scheduler.on_trial_result(None, trial, result)
    return scheduler


@contextmanager
def _unwrap_tune_errors() -> Iterator[None]:
    """Re-raise an OSError from the trial source, such as a full disk, which Tune wraps in a TuneError."""
    try:
        yield
    except tune.TuneError as error:
        cause = error.__context__
        while cause and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or error from None


def run_trials(
    run_trial: Callable[[TrialParameters], Iterator[RoundResult]],
    trial_source: TrialSource,
    max_concurrency: int,
    scheduler: ASHAScheduler | None,
    log_directory: Path,
    on_heartbeat: Callable[[], None],
) -> list[Exception]:
    """Call `run_trial` for each proposal of `trial_source`, and return the failed trials' exceptions.

    At most `max_concurrency` trials run at a time, and `scheduler` may stop them early. Tune writes its logs
    under `log_directory`, and calls `on_heartbeat` periodically on the driver.
    """

    def wormi_trial(parameters: TrialParameters) -> None:  # Tune shows this name in its logs.
        with closing(run_trial(parameters)) as results:  # type: ignore[type-var]
            for result in results:
                tune.report(result)

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with patch.dict(os.environ, _TUNE_VARIABLES), _unwrap_tune_errors():
        tuner = tune.Tuner(
            # Reserve no CPU: a trial that held the one that its tasks wait for would deadlock.
            tune.with_resources(wormi_trial, tune.PlacementGroupFactory([{"memory": 2**20}])),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(trial_source, max_concurrency),
                scheduler=scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=time.strftime("%Y%m%d-%H%M%S"),
                storage_path=str(log_directory),
                verbose=0,
                callbacks=[_Heartbeat(on_heartbeat)],
            ),
        )
        return tuner.fit().errors
