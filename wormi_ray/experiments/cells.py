"""Table cells: measured values, their confidence intervals and the published values."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np
from pydantic import BaseModel
from scipy import stats

from wormi_ray.evaluation.intervals import compute_student_interval, compute_wilson_interval
from wormi_ray.evaluation.metrics import EpisodeResult, count_distinct_games, summarize_episodes


class Estimate(BaseModel):
    """A measured value, with its confidence interval and the paper's value."""

    value: float
    interval: tuple[float, float] | None = None
    """The 95% confidence interval."""
    published: float | None = None


class TableCell(BaseModel):
    """One cell of a table: named estimates from `samples` samples."""

    table: str
    row: str
    column: str
    figures: dict[str, Estimate]
    """Estimates by metric name. A Markdown table shows only the first one's interval."""
    samples: int
    by_seed: list[float] = []
    lost_episodes: int = 0
    """The number of episodes that a simulator fault aborted."""


def group_cells(cells: Sequence[TableCell], key: Callable[[TableCell], str]) -> dict[str, list[TableCell]]:
    """Group `cells` by `key`, in order of first occurrence."""
    groups: dict[str, list[TableCell]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return groups


def list_metric_names(cells: Sequence[TableCell]) -> list[str]:
    """List the distinct metric names of `cells`, in order of first occurrence."""
    return list(dict.fromkeys(name for cell in cells for name in cell.figures))


def estimate_mean(values: Sequence[float], published: float | None = None) -> Estimate:
    """Estimate the mean of `values`, with Student's interval."""
    return estimate_from_standard_error(
        fmean(values),
        float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0,
        len(values),
        published,
    )


def estimate_from_standard_error(
    mean: float, standard_error: float, sample_count: int, published: float | None = None
) -> Estimate:
    """Build Student's interval around `mean`. There is none if `sample_count` is 1."""
    margin = standard_error * float(stats.t.ppf(0.975, sample_count - 1)) if sample_count > 1 else None
    return Estimate(
        value=mean, interval=None if margin is None else (mean - margin, mean + margin), published=published
    )


def estimate_rate(rate: float, game_count: int, published: float | None = None) -> Estimate:
    """Convert `rate` to percent, with Wilson's interval for `game_count` distinct games.

    The interval is conservative for sub-goal rates.
    """
    low, high = compute_wilson_interval(rate * game_count, game_count)
    return Estimate(value=100 * rate, interval=(100 * low, 100 * high), published=published)


def count_faults(outcomes: Sequence[EpisodeResult]) -> int:
    """Count the `outcomes` that were lost to a simulator fault."""
    return sum(bool(outcome.fault) for outcome in outcomes)


def estimate_return(
    outcomes: Sequence[EpisodeResult], game_count: int, published: float | None = None
) -> Estimate:
    """Compute the mean return of `outcomes`, with Student's interval for `game_count` distinct games."""
    returns = [outcome.episode_return for outcome in outcomes]
    interval = compute_student_interval(returns, game_count)
    return Estimate(value=fmean(returns), interval=interval, published=published)


def make_result_cell(
    table: str,
    row: object,
    column: str,
    *outcomes_by_seed: Sequence[EpisodeResult],
    published: Mapping[str, float] | None = None,
    primary_metric: str = "success",
) -> TableCell:
    """Summarize the episodes of each training seed as a cell that lists `primary_metric` first.

    The intervals count a game once, regardless of the number of seeds. If no episode has a success signal,
    the return replaces the success rate.
    """
    outcomes = [outcome for seed_outcomes in outcomes_by_seed for outcome in seed_outcomes]
    published_values = published or {}
    game_count = max(map(count_distinct_games, outcomes_by_seed))
    metrics = summarize_episodes(outcomes)
    has_success = metrics["success_rate"] is not None
    estimates = {} if has_success else {"return": estimate_return(outcomes, game_count)}
    for name, rate in {"success": metrics["success_rate"], "sub-goals": metrics["subgoal_rate"]}.items():
        if rate is not None:
            estimates[name] = estimate_rate(rate, game_count, published_values.get(name))
    estimates["steps"] = Estimate(value=metrics["mean_steps"], published=published_values.get("steps"))
    by_seed = [
        100 * fmean(bool(outcome.won) for outcome in seed_outcomes) for seed_outcomes in outcomes_by_seed
    ]
    if primary_metric in estimates:
        estimates = {primary_metric: estimates[primary_metric]} | estimates
    return TableCell(
        table=table,
        row=str(row),
        column=column,
        figures=estimates,
        samples=len(outcomes),
        by_seed=by_seed if has_success and len(outcomes_by_seed) > 1 else [],
        lost_episodes=count_faults(outcomes),
    )
