"""Classifies stored text episodes as failures or demonstrations."""

from typing import Any

import pyarrow.compute as pc

from wormi_ray.data.dataset import EpisodeDataset


def list_demonstrations(episodes: EpisodeDataset) -> list[Any]:
    """Return the sorted ids of the episodes that did not fail.

    If all failed, returns all. `pipeline.datasets.check_has_demonstrations` decides when that is allowed.
    """
    episode_ids = episodes.get_episode_ids()
    failed_ids = find_failed_episodes(episodes)
    return [episode_id for episode_id in episode_ids if episode_id not in failed_ids] or episode_ids


def find_failed_episodes(episodes: EpisodeDataset) -> set[Any]:
    """Return the ids of the episodes that failed.

    An episode's `won` decides. Without it, an episode with rewards has failed if:

    - it has no positive reward, and another episode has one;
    - it terminates with a negative reward below the median reward, which is a penalty and no step cost; or
    - it is truncated before terminating, and either has no positive reward or another episode terminates.

    A scripted expert in an environment that gives no rewards at all is not judged by the last rule.
    """
    table = episodes.read_columns(["episode", "step", "reward", "terminated", "truncated", "won"])
    keep_nulls = pc.ScalarAggregateOptions(skip_nulls=False)
    last_values = [(name, "last", keep_nulls) for name in ("reward", "terminated", "truncated")]
    groups = table.sort_by("step").group_by("episode", use_threads=False)
    summaries = groups.aggregate([("won", "max"), ("reward", "max"), *last_values]).to_pylist()
    has_positive_reward = any((summary["reward_max"] or 0) > 0 for summary in summaries)
    has_termination = any(summary["terminated_last"] for summary in summaries)
    step_cost = min(pc.quantile(table["reward"], interpolation="higher")[0].as_py() or 0, 0)
    is_unscored = bool(episodes.get_env_ids()) and not pc.any(pc.not_equal(table["reward"], 0)).as_py()

    def has_failed(summary: dict[str, Any]) -> bool:
        if summary["won_max"] is not None:
            return not summary["won_max"]
        if summary["reward_max"] is None or is_unscored:
            return False
        is_rewarded = summary["reward_max"] > 0
        if has_positive_reward and not is_rewarded:
            return True
        terminated = summary["terminated_last"]
        if terminated is False or (summary["truncated_last"] and not terminated):
            return has_termination or not is_rewarded
        return (summary["reward_last"] or 0) < step_cost

    return {summary["episode"] for summary in summaries if has_failed(summary)}
