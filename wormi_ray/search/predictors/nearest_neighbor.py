"""Rollout, Replay-L2 and Replay-KL (section 3): predict latents from the successors of similar steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wormi_ray.data.actions import Actions, get_discrete_keys
from wormi_ray.knn.index import IndexArray
from wormi_ray.knn.latents import FloatArray, Latents, compute_squared_l2
from wormi_ray.search.config import SearchConfig
from wormi_ray.search.memory import Memory
from wormi_ray.search.predictors.belief_filter import initialize_belief, propagate_belief, update_belief
from wormi_ray.utils.errors import BadInput

CONTEXT_FRAME_COUNT = 4
"""The number of most recent frames that a prediction is conditioned on."""


@dataclass(frozen=True)
class LatentRollout:
    """Predicted latents, and the stored steps that they came from."""

    latents: Latents  # [queries, horizon, latent_dim]
    rows: IndexArray  # [queries, horizon, k]: the rows whose successors were averaged, padded with -1
    novelty: FloatArray  # [queries, horizon]: the distance to the best match, in mean step distances
    action_found: NDArray[np.bool_]  # [queries, horizon]: False where none of those rows executed the action


def predict_latents(
    memory: Memory, context: Latents, actions: Actions | None, horizon: int, config: SearchConfig
) -> LatentRollout:
    """Predict `horizon` latents after `context` [queries, frames, latent_dim], which has the latest last.

    `actions` is [queries, horizon], or None for an unconditioned prediction. `config.kind` is the method:

    - "rollout", Rollout (section 3.1): find each episode's nearest step by L2, average the successors of the
      `config.k` nearest of those, and search again from that average.
    - "l2", Replay-L2 (section 3.2): the same with the `config.k` nearest steps, whatever their episodes.
    - "kl", Replay-KL (section 3.2): find the nearest step by KL(stored ‖ query) and follow its episode,
      searching again only at its end.
    - "filter": the Bayes filter of `belief_filter`, which is not in the paper.
    """
    if not memory.steps_left.any():
        raise BadInput("the memory has no step with a successor, expected an episode of 2 or more steps")
    actions = actions if config.conditioned else None
    if config.kind == "filter":
        steps_by_query = [
            _run_belief_filter(
                memory, context[query], None if actions is None else actions[query], horizon, config.k
            )
            for query in range(len(context))
        ]
        return _stack_rollouts([_stack_rollouts(steps, 0) for steps in steps_by_query], 0)
    is_replay_kl = config.kind == "kl"
    k = 1 if is_replay_kl else config.k
    state = context[:, -1]
    steps = []
    rows = np.full((len(context), k), -1)
    novelty = np.zeros(len(context))
    for step in range(horizon):
        needs_search = (rows < 0).all(1) if is_replay_kl else np.ones(len(context), bool)
        if needs_search.any():
            query_actions = None if actions is None else actions[needs_search, step]
            rows[needs_search] = _find_matches(memory, state[needs_search], k, config.kind, query_actions)
            novelty[needs_search] = _compute_novelty(memory, rows[needs_search, 0], state[needs_search])
        is_valid = rows >= 0
        state = memory.latents[rows + 1].compute_weighted_mean(is_valid / is_valid.sum(1, keepdims=True))
        action_found = _has_matching_action(memory, rows, None if actions is None else actions[:, step])
        steps.append(LatentRollout(state, rows, novelty.copy(), action_found))
        rows = np.where(is_valid & (memory.steps_left[rows] > 1), rows + 1, -1)
    return _stack_rollouts(steps, 1)


def _run_belief_filter(
    memory: Memory, context: Latents, actions: Actions | None, horizon: int, k: int
) -> list[LatentRollout]:
    belief = initialize_belief(memory, context)
    novelty = np.asarray(_compute_novelty(memory, belief[0], context[-1]).min())
    steps = []
    for step in range(horizon):
        if step:
            belief, jump_distance = propagate_belief(memory, belief)
            novelty = novelty + jump_distance
        action = None if actions is None else actions[step : step + 1]
        if action is not None:
            belief = update_belief(memory, belief, action)
        rows, weights = belief
        top_rows = np.concatenate([rows, np.full(k, -1)])[:k]
        action_found = _has_matching_action(memory, rows[None], action)[0]
        state = memory.latents[rows + 1].compute_weighted_mean(weights)
        steps.append(LatentRollout(state, top_rows, novelty, action_found))
    return steps


def _has_matching_action(memory: Memory, rows: IndexArray, actions: Actions | None) -> NDArray[np.bool_]:
    """Return whether each action's discrete key is among its `rows`, and its continuous part in range."""
    if actions is None:
        return np.ones(len(rows), bool)
    has_key = [
        key in get_discrete_keys(memory.action[query_rows[query_rows >= 0]])
        for key, query_rows in zip(get_discrete_keys(actions), rows, strict=True)
    ]
    return has_key & memory.action_encoder.is_in_range(actions)


def _stack_rollouts(rollouts: Sequence[LatentRollout], axis: int) -> LatentRollout:
    latents, *fields = zip(*(vars(rollout).values() for rollout in rollouts), strict=True)
    return LatentRollout(
        Latents.from_parts(latents, np.stack, axis), *(np.stack(field, axis) for field in fields)
    )


def _compute_novelty(memory: Memory, rows: IndexArray, queries: Latents) -> FloatArray:
    return np.sqrt(compute_squared_l2(memory.latents[rows], queries)) / memory.mean_step_distance


def _find_matches(
    memory: Memory, queries: Latents, k: int, method: str, actions: Actions | None
) -> IndexArray:
    """Return the nearest rows [queries, k]. An action that was never stored is ignored."""
    rows = memory.search(queries, k, method, actions).rows
    if (is_unmatched := rows[:, 0] < 0).any():
        rows[is_unmatched] = memory.search(queries[is_unmatched], k, method).rows
    return rows
