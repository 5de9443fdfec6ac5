"""The vote, look-ahead and open-loop planners, which choose actions from one memory."""

from typing import Any

import numpy as np

from wormi_ray.data.actions import Actions, get_action, get_action_columns, get_discrete_keys, vote_action
from wormi_ray.knn.index import IndexArray
from wormi_ray.knn.latents import FloatArray, Latents
from wormi_ray.search.config import PlannerConfig, SearchConfig
from wormi_ray.search.memory import Memory
from wormi_ray.search.planners.neighborhood import find_weighted_neighbors
from wormi_ray.search.predictors.nearest_neighbor import predict_latents

_PRIOR_WEIGHT = 0.25  # shrinks the advantage of an action that few neighbors executed toward 0


def plan_actions(memory: Memory, context: Latents, past_actions: Actions, config: PlannerConfig) -> list[Any]:
    """Return the actions to execute before planning again, by the planner `config.kind`.

    `context` is [frames, latent_dim], latest last, and `past_actions` are the actions between those frames.
    """
    if config.kind == "open_loop":
        return _plan_open_loop(memory, context, config)
    rows, weights = find_weighted_neighbors(memory, context, past_actions, config.k, config.search)
    if config.kind == "look_ahead":
        weights = weights * _compute_advantage_weights(memory, rows, weights, config)
    return [get_action(vote_action(memory.intended[rows], weights), 0)]


def _compute_advantage_weights(
    memory: Memory, rows: IndexArray, weights: FloatArray, config: PlannerConfig
) -> FloatArray:
    """Return exp(`config.greed` × advantage) for the expert action of each of `rows`, scaled to at most 1.

    An action's advantage is estimated from the returns of the neighbors that executed it.
    """
    returns = memory.compute_returns(1 - 1 / config.horizon)[rows]
    weights = weights.clip(min=0)
    advantages = (returns - np.average(returns, weights=weights)) / (np.abs(returns).mean() + 1e-9)
    if get_action_columns(memory.action[:1], continuous=True):  # no two neighbors executed the same action
        return np.exp(config.greed * (advantages - advantages.max()))
    executed_keys = get_discrete_keys(memory.action[rows])
    expert_keys = get_discrete_keys(memory.intended[rows])
    action_advantages = {}
    for key in set(expert_keys):
        action_weights = weights * [executed_key == key for executed_key in executed_keys]
        action_advantages[key] = action_weights @ advantages / (action_weights.sum() + _PRIOR_WEIGHT)
    max_advantage = max(action_advantages.values())
    return np.exp([config.greed * (action_advantages[key] - max_advantage) for key in expert_keys])


def _plan_open_loop(memory: Memory, context: Latents, config: PlannerConfig) -> list[Any]:
    """Predict from the latest frame, and take the mode of each step's retrieved actions (section 5.3)."""
    search_config = SearchConfig(kind=config.search, k=config.k)
    horizon = min(config.executed or config.horizon, config.horizon)  # no step depends on a later one
    rollout = predict_latents(memory, context[None, -1:], None, horizon, search_config)
    rows_by_step = [rows[rows >= 0] for rows in rollout.rows[0]]
    return [get_action(vote_action(memory.intended[rows], np.ones(len(rows))), 0) for rows in rows_by_step]
