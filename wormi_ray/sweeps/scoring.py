"""A trial's score, which ASHA, Optuna and the final ranking all maximize."""

import math
from collections.abc import Sequence
from typing import Any

from wormi_ray.evaluation.metrics import EpisodeResult, summarize_episodes
from wormi_ray.sweeps.trial_store import RoundMetrics, Trial


def score_round(metric: str, round_number: int, outcomes: Sequence[EpisodeResult]) -> dict[str, Any]:
    """Compute what a trial reports after round `round_number`, from all its `outcomes` so far.

    If `metric` needs a success signal and no episode had one, the score increases with the mean return and
    lies below every score of `metric`. The scores thus stay comparable in an environment that sets the
    signal only on a win, which no check before the trials could tell from one that has no signal.
    """
    metrics = summarize_episodes(outcomes)
    metrics["success_low"], metrics["success_high"] = metrics.pop("success_interval") or (None, None)
    metrics["return_low"], metrics["return_high"] = metrics.pop("return_interval") or (None, None)
    round_metrics = RoundMetrics(round=round_number, score=0, **metrics)
    if (value := get_metric(round_metrics, metric)) is not None:
        score = -value if metric == "mean_steps" else value
    else:
        lowest_score = -max(outcome.step_limit or 0 for outcome in outcomes) if metric == "mean_steps" else 0
        score = lowest_score - math.exp(-math.asinh(round_metrics.mean_return))
    return metrics | {"round": round_number, "score": score}


def get_metric(round_metrics: RoundMetrics, metric: str) -> float | None:
    """Return `metric` of `round_metrics`, or None if it needs a success signal and no episode had one."""
    if metric == "mean_steps" and round_metrics.success_rate is None:
        return None  # a short episode may be a quick failure
    return getattr(round_metrics, metric)


def select_metric(metric: str, trials: Sequence[Trial]) -> str:
    """Return the metric that ranks `trials`: `metric`, or "mean_return" if no scored trial has it."""
    values = [get_metric(trial.rounds[-1], metric) for trial in trials if trial.rounds]
    return "mean_return" if values and all(value is None for value in values) else metric
