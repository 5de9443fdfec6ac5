"""The store of finished trials, which also proposes the next ones."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from pydantic import BaseModel

from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.sweeps.config import MAX_TRIALS, ParameterSpace, SweepConfig
from wormi_ray.utils.errors import BadInput

TrialValues = dict[str, Any]
_MAX_REJECTED_SAMPLES = 200


class RoundMetrics(BaseModel):
    """A trial's metrics over all the episodes up to the end of a round."""

    round: int
    score: float
    episodes: int
    success_rate: float | None
    """None if no episode had a success signal."""
    success_low: float | None
    success_high: float | None
    subgoal_rate: float | None
    mean_steps: float
    mean_return: float
    return_low: float | None = None
    return_high: float | None = None


class Trial(VersionedMetadata):
    """A finished trial: its values, and its metrics after each round."""

    values: TrialValues
    rounds: list[RoundMetrics] = []
    error: str | None = None
    """The error that prevented training or evaluation, such as a NaN loss."""
    explicit_success: bool = False
    """False in files whose success may have been inferred from termination with a positive return."""

    @property
    def rank(self) -> tuple[float, ...]:
        """The sort key: round count, so no stopped trial is best, then score, then fewer mean steps.

        The steps break a tie only if there is a success rate.
        """
        if not self.rounds:
            return (0,)
        last_round = self.rounds[-1]
        return (
            len(self.rounds),
            last_round.score,
            -math.inf if last_round.success_rate is None else -last_round.mean_steps,
        )


class TrialStore:
    """The trials of `sweep`, stored as one JSON file each. Only values that pass `is_valid` are proposed."""

    def __init__(
        self,
        sweep: SweepConfig,
        directory: Path,
        seed: int,
        is_valid: Callable[[TrialValues], bool],
        require_explicit_success: bool = False,
    ) -> None:
        """Load the trials in `directory`.

        With `require_explicit_success`, a trial whose success may have been inferred counts as missing.
        """
        self._sweep = sweep
        self._directory = directory
        self._is_valid = is_valid
        stored_trials = [Trial.load(file) for file in sorted(directory.glob("[!.]*.json"))]
        self.trials = [
            trial for trial in stored_trials if trial.explicit_success or not require_explicit_success
        ]
        self._claimed_fingerprints = {trial.fingerprint for trial in self.trials}
        self._optuna_trials: dict[str, optuna.Trial] = {}
        self.on_finish: Callable[[Trial], None] = lambda trial: None
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._distributions = {key: _create_distribution(parameter) for key, parameter in sweep.space.items()}
        self._study = optuna.create_study(direction="maximize", sampler=self._create_sampler(seed))
        for trial in (trial for trial in self.trials if trial.rounds):
            params = {key: self._encode_value(key, value) for key, value in trial.values.items()}
            arguments: Any = {
                "params": params,
                "distributions": self._distributions,
                "value": trial.rounds[-1].score,
            }
            self._study.add_trial(optuna.trial.create_trial(**arguments))
        # Grid and random trials are planned in advance, so a resumed sweep runs the same ones.
        self._planned_values = None if sweep.algorithm == "optuna" else self._plan_trials()
        self.total = sweep.trials if self._planned_values is None else len(self._planned_values)

    def propose_trial(self) -> TrialValues | None:
        """Return the values of the next trial, or None if no trial remains."""
        if len(self._claimed_fingerprints) >= self.total:
            return None
        candidates = self._sample_values() if self._planned_values is None else self._planned_values
        values = next(
            (
                candidate
                for candidate in candidates
                if compute_fingerprint(candidate) not in self._claimed_fingerprints
            ),
            None,
        )
        if values is None:
            self.total = len(self._claimed_fingerprints)  # the space is exhausted
        else:
            self._claimed_fingerprints.add(compute_fingerprint(values))
        return values

    def finish_trial(self, values: TrialValues, rounds: Sequence[Mapping[str, Any]]) -> None:
        """Save the trial with `values` and its reported `rounds`, and pass its score to Optuna."""
        error = rounds[-1].get("error")
        round_metrics = [] if error else [RoundMetrics.model_validate(result) for result in rounds]
        trial = Trial(
            fingerprint=compute_fingerprint(values),
            values=values,
            rounds=round_metrics,
            error=error,
            explicit_success=True,
        )
        trial.save(self._directory / f"{trial.fingerprint}.json")
        self.trials.append(trial)
        if (optuna_trial := self._optuna_trials.pop(trial.fingerprint, None)) and round_metrics:
            self._study.tell(optuna_trial, round_metrics[-1].score)
        self.on_finish(trial)

    def _create_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        if self._sweep.algorithm == "optuna":
            startup_trial_count = max(self._sweep.trials // 3, 2)
            return optuna.samplers.TPESampler(
                seed=seed + len(self.trials), n_startup_trials=min(startup_trial_count, 10)
            )
        return optuna.samplers.RandomSampler(seed)

    def _plan_trials(self) -> list[TrialValues]:
        if self._sweep.algorithm == "random":
            return list(itertools.islice(self._sample_values(), self._sweep.trials))
        value_lists = [parameter.examples for parameter in self._sweep.space.values()]
        if (point_count := math.prod(map(len, value_lists))) > MAX_TRIALS:
            raise BadInput(
                f"space has {point_count} grid points, more than {MAX_TRIALS}: set algorithm to random"
            )
        grid = (dict(zip(self._sweep.space, point, strict=True)) for point in itertools.product(*value_lists))
        return list(
            {compute_fingerprint(values): values for values in grid if self._is_valid(values)}.values()
        )

    def _sample_values(self) -> Iterator[TrialValues]:
        """Yield new, valid values until `_MAX_REJECTED_SAMPLES` consecutive samples are rejected."""
        seen_fingerprints = set(self._claimed_fingerprints if self._sweep.algorithm == "optuna" else ())
        rejected_count = 0
        while rejected_count < _MAX_REJECTED_SAMPLES:
            optuna_trial = self._study.ask(self._distributions)
            values = {key: self._decode_value(key, sampled) for key, sampled in optuna_trial.params.items()}
            if compute_fingerprint(values) in seen_fingerprints or not self._is_valid(values):
                self._study.tell(optuna_trial, state=optuna.trial.TrialState.PRUNED)
                rejected_count += 1
                continue
            seen_fingerprints.add(compute_fingerprint(values))
            self._optuna_trials[compute_fingerprint(values)] = optuna_trial
            rejected_count = 0
            yield values

    def _decode_value(self, key: str, sampled: Any) -> Any:
        choices = self._sweep.space[key].values
        return choices[sampled] if choices else sampled

    def _encode_value(self, key: str, value: Any) -> Any:
        choices = self._sweep.space[key].values
        return choices.index(value) if choices else value


def _create_distribution(parameter: ParameterSpace) -> optuna.distributions.BaseDistribution:
    """Create the distribution of `parameter`. A list is sampled by index: Optuna takes no list or dict."""
    if parameter.values:
        return optuna.distributions.CategoricalDistribution(range(len(parameter.values)))
    low, high = parameter.examples
    is_integer = isinstance(low, int) and isinstance(high, int)
    distribution_class = (
        optuna.distributions.IntDistribution if is_integer else optuna.distributions.FloatDistribution
    )
    return distribution_class(low, high, log=parameter.log)
