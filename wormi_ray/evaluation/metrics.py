"""The results of evaluated episodes, and the metrics that summarize them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, field_validator

from wormi_ray.evaluation.intervals import compute_student_interval, compute_wilson_interval
from wormi_ray.rollout.agent import Decision
from wormi_ray.storage.metadata import VersionedMetadata


class EpisodeResult(BaseModel):
    """The result of one evaluated episode."""

    seed: int
    task_id: str
    task_type: str
    won: bool | None
    """The episode's last success signal, or None if it had none."""
    subgoal_rate: float | None
    """The fraction of sub-goals reached. If the environment counts none, it equals `won`."""
    episode_return: float
    pending_steps: int
    """The steps taken, or the step limit after a failure."""
    step_limit: int | None = None
    start: int
    """A checksum of the first observation."""
    trajectory_checksum: int | None = None
    """A checksum of every observation, reward and success signal."""
    retrievals: dict[str, int]
    attention: dict[str, float]
    """Each world model's attention weight, summed over the steps."""
    observations: list[str] = []
    """Text episodes only, like `decisions`. There is one more observation than there are decisions."""
    decisions: list[Decision] = []
    film: str | None = None
    fault: str | None = None
    """The simulator error. The episode counts as a failure with the lowest return, so no metric improves."""

    @classmethod
    def from_fault(cls, seed: int, fault: str, step_limit: int, worst_return: float) -> Self:
        """Build the result of an episode that the simulator error `fault` aborted."""
        return cls(
            seed=seed,
            task_id=str(seed),
            task_type="lost",
            won=None,
            subgoal_rate=None,
            episode_return=worst_return,
            pending_steps=step_limit,
            step_limit=step_limit,
            start=0,
            retrievals={},
            attention={},
            fault=fault,
        )


class EvaluationResult(VersionedMetadata):
    """The stored results of one split's episodes, and the protocol that produced them."""

    protocol: dict[str, Any]
    outcomes: list[EpisodeResult]
    explicit_success: bool = False
    """False in files whose `won` may have been inferred from termination with a positive return."""

    @field_validator("outcomes")
    @classmethod
    def _fill_missing_signals(cls, outcomes: list[EpisodeResult]) -> list[EpisodeResult]:
        return fill_missing_signals(outcomes)

    def compute_metrics(self) -> dict[str, Any]:
        """Compute the overall and per-task-type metrics, and each world model's usage per step."""
        task_types = sorted({outcome.task_type for outcome in self.outcomes})
        retrievals: Counter[str] = Counter()
        attention: Counter[str] = Counter()
        for outcome in self.outcomes:
            retrievals.update(outcome.retrievals)
            attention.update(outcome.attention)
        step_count = round(attention.total())  # the weights of each step with retrieval sum to 1
        return {
            **summarize_episodes(self.outcomes),
            "task_types": {
                name: summarize_episodes([outcome for outcome in self.outcomes if outcome.task_type == name])
                for name in task_types
            },
            "retrieval_rate": {name: count / step_count for name, count in sorted(retrievals.items())},
            "attention": {name: total / step_count for name, total in sorted(attention.items())},
            "lost": {str(outcome.seed): outcome.fault for outcome in self.outcomes if outcome.fault},
            "protocol": self.protocol,
        }


def fill_missing_signals(outcomes: Sequence[EpisodeResult]) -> list[EpisodeResult]:
    """Count each episode without a success signal as a failure, if any of `outcomes` has a signal.

    Some environments set the signal only on a win. Missing sub-goal rates become 0 in the same way.
    """
    has_success = any(outcome.won is not None for outcome in outcomes)
    has_subgoals = any(outcome.subgoal_rate is not None for outcome in outcomes)
    filled = []
    for outcome in outcomes:
        update: dict[str, Any] = {}
        if has_success and outcome.won is None:
            update |= {"won": False, "pending_steps": outcome.step_limit}
        if has_subgoals and outcome.subgoal_rate is None:
            update |= {"subgoal_rate": 0.0}
        filled.append(outcome.model_copy(update=update))
    return filled


def summarize_episodes(outcomes: Sequence[EpisodeResult]) -> dict[str, Any]:
    """Compute the metrics of `outcomes`. Those that need a success signal are None if no episode has one."""
    outcomes = fill_missing_signals(outcomes)
    game_count = count_distinct_games(outcomes)
    success_rate = _compute_mean(outcome.won for outcome in outcomes)
    returns = [outcome.episode_return for outcome in outcomes]
    return {
        "episodes": len(outcomes),
        "success_rate": success_rate,
        "success_interval": None
        if success_rate is None
        else compute_wilson_interval(success_rate * game_count, game_count),
        "subgoal_rate": _compute_mean(outcome.subgoal_rate for outcome in outcomes),
        # Without a success rate this is the steps really taken, which a simulator fault leaves unknown.
        "mean_steps": _compute_mean(
            outcome.pending_steps for outcome in outcomes if success_rate is not None or not outcome.fault
        ),
        "mean_steps_won": _compute_mean(outcome.pending_steps for outcome in outcomes if outcome.won),
        "mean_return": fmean(returns),
        "return_interval": compute_student_interval(returns, game_count),
    }


def drop_replays(outcomes: Sequence[EpisodeResult]) -> list[EpisodeResult]:
    """Return one episode for each distinct game among one agent's `outcomes`.

    Episodes with the same task and first observation are one game if their trajectories are all equal.
    If any differ, the seed sets state that the first observation hides, so each seed is its own game,
    even where two seeds happen to give the same trajectory.
    """
    groups: dict[tuple[str, int], list[EpisodeResult]] = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.task_id, outcome.start].append(outcome)
    distinct: list[EpisodeResult] = []
    for group in groups.values():
        if len({outcome.trajectory_checksum for outcome in group}) == 1:
            distinct.append(group[0])
        else:
            distinct += {(outcome.seed, outcome.trajectory_checksum): outcome for outcome in group}.values()
    return distinct


def count_distinct_games(outcomes: Sequence[EpisodeResult]) -> int:
    """Count the independent samples among one agent's `outcomes`: a replayed game is no further evidence."""
    return len(drop_replays(outcomes))


def _compute_mean(values: Iterable[float | None]) -> float | None:
    """Compute the mean of the `values` that are not None, or return None if there are none."""
    present_values = [value for value in values if value is not None]
    return fmean(present_values) if present_values else None
