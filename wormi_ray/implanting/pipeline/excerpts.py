"""Selection and truncation of the episodes in a report, whose size is bounded for any number of episodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.rollout.agent import RetrievedWorldModel

_MAX_EPISODES_PER_GROUP = 2
_MAX_STEPS_PER_EPISODE = 100
_MAX_OBSERVATION_CHARACTERS = 360
_MAX_OPENING_CHARACTERS = 1200  # longer, since the first observation states the task
_EPISODE_OVERHEAD_STEPS = 5  # the size of an episode's first observation and headings, in steps


@dataclass(frozen=True)
class TruncatedText:
    """A text with `omitted` characters removed from its middle, since the task may be at either end."""

    start: str
    omitted: int = 0
    end: str = ""


@dataclass(frozen=True)
class ExcerptStep:
    """One step, with the retrieved world models by name."""

    observation: TruncatedText
    action: str
    retrieved: dict[str, RetrievedWorldModel]


@dataclass(frozen=True)
class Excerpt:
    """An episode's result, its first steps, and its final observation."""

    outcome: EpisodeResult
    steps: list[ExcerptStep]
    ending: TruncatedText


def select_excerpts(results: Sequence[EpisodeResult], step_budget: int) -> list[Excerpt]:
    """Return the first successful and failed `results` of each task type, until `step_budget` is spent.

    Every (task type, success) group gets one excerpt before any gets a second.
    """
    group_counts: Counter[tuple[str, bool | None]] = Counter()
    results_by_rank: list[list[EpisodeResult]] = [[] for _ in range(_MAX_EPISODES_PER_GROUP)]
    for result in (result for result in results if not result.fault):
        group = (result.task_type, result.won)
        if group_counts[group] < _MAX_EPISODES_PER_GROUP:
            results_by_rank[group_counts[group]].append(result)
        group_counts[group] += 1
    excerpts = []
    for result in (result for candidates in results_by_rank for result in candidates):
        if step_budget <= 0:
            break
        excerpts.append(_create_excerpt(result))
        step_budget -= len(excerpts[-1].steps) + _EPISODE_OVERHEAD_STEPS
    return sorted(excerpts, key=lambda excerpt: (excerpt.outcome.task_type, not excerpt.outcome.won))


def _create_excerpt(result: EpisodeResult) -> Excerpt:
    steps = [
        ExcerptStep(
            _truncate_text(
                result.observations[index], _MAX_OBSERVATION_CHARACTERS if index else _MAX_OPENING_CHARACTERS
            ),
            decision.action,
            {world_model.name: world_model for world_model in decision.world_models},
        )
        for index, decision in enumerate(result.decisions[:_MAX_STEPS_PER_EPISODE])
    ]
    return Excerpt(result, steps, _truncate_text(result.observations[-1], _MAX_OBSERVATION_CHARACTERS))


def _truncate_text(text: str, max_length: int) -> TruncatedText:
    if len(text) <= max_length:
        return TruncatedText(text)
    half_length = max_length // 2
    return TruncatedText(text[:half_length], len(text) - 2 * half_length, text[-half_length:])
