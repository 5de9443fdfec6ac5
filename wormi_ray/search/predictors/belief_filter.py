"""The default predictor: a Bayes filter whose belief is a distribution over stored steps.

The paper's methods feed back a single prediction, which soon lies between the stored steps. Here each step of
the belief moves to its successor or to a similar step of any episode, and gains weight if its executed action
matches the given one.
"""

import numpy as np

from wormi_ray.data.actions import Actions, get_action_columns
from wormi_ray.knn.index import IndexArray
from wormi_ray.knn.latents import FloatArray, Latents, compute_squared_l2
from wormi_ray.search.memory import Memory

Belief = tuple[IndexArray, FloatArray]
"""Rows that have a successor, most probable first, and weights that sum to 1."""

_MAX_BELIEF_SIZE = 192
# Softmax temperature of the initial belief, as a fraction of the smallest squared L2 distance.
_RELATIVE_TEMPERATURE = 0.2
# The weight of a jump to a successor's nearest neighbor, relative to that of the successor itself.
_JUMP_WEIGHT = 0.1
_JUMP_NEIGHBOR_COUNT = 16
_ACTION_MISMATCH_LIKELIHOOD = 0.25


def initialize_belief(memory: Memory, context: Latents) -> Belief:
    """Weight rows by similarity to `context` [frames, latent_dim], whose earlier frames carry velocity."""
    rows = memory.search(context[-1:], _MAX_BELIEF_SIZE).rows[0]
    rows = rows[rows >= 0]
    lags = np.arange(len(context))
    distances = compute_squared_l2(
        memory.latents[memory.get_previous_rows(rows, lags)], context[-1 - lags]
    ).mean(1)
    # Without a lower bound, a near-exact match would outweigh every row that has the right action.
    temperature = _RELATIVE_TEMPERATURE * max(distances.min(), memory.mean_step_distance**2 / 2)
    return _prune_belief(rows, np.exp((distances.min() - distances) / temperature))


def update_belief(memory: Memory, belief: Belief, action: Actions) -> Belief:
    """Condition `belief` on the execution of `action`, a batch of one."""
    rows, weights = belief
    distances = compute_action_distances(memory.action[rows], action)
    return _prune_belief(rows, weights * _ACTION_MISMATCH_LIKELIHOOD ** (distances - distances.min()))


def compute_action_distances(stored_actions: Actions, action: Actions) -> FloatArray:
    """Return the distance from each of `stored_actions` to `action`. Each component adds 0 to 1."""
    distances = np.zeros(len(stored_actions))
    for stored, query in zip(
        get_action_columns(stored_actions, False), get_action_columns(action, False), strict=True
    ):
        distances += stored != query
    for stored, query in zip(
        get_action_columns(stored_actions, True), get_action_columns(action, True), strict=True
    ):
        distances += np.minimum((stored - query) ** 2 / (stored.var() + 1e-12), 1)
    return distances


def propagate_belief(memory: Memory, belief: Belief) -> tuple[Belief, float]:
    """Advance `belief` by one step.

    Also returns the expected length, in mean step distances, of the jumps forced by the ends of episodes.
    """
    rows, weights = belief
    successors = rows[:, None] + 1
    neighbors = memory.find_row_neighbors(successors[:, 0], _JUMP_NEIGHBOR_COUNT)
    can_continue = memory.steps_left[successors] > 0
    distances = neighbors.distances / memory.mean_step_distance
    # Jumps among the identical frames of one episode would never leave a pause.
    is_same_episode = memory.episode[neighbors.rows] == memory.episode[successors]
    is_duplicate = can_continue & (distances == 0) & is_same_episode
    jump_weights = np.where(is_duplicate, 0, _JUMP_WEIGHT * np.exp(distances[:, :1] ** 2 - distances**2))
    transition_weights = np.hstack([can_continue, jump_weights])
    next_weights = weights[:, None] * transition_weights / transition_weights.sum(1, keepdims=True)
    next_rows = np.hstack([successors, neighbors.rows])
    next_belief = _prune_belief(next_rows[next_weights > 0], next_weights[next_weights > 0])
    return next_belief, float(weights @ distances[:, 0])


def _prune_belief(rows: IndexArray, weights: FloatArray) -> Belief:
    """Merge duplicate `rows`, keep the most probable, and normalize their weights."""
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    totals = np.bincount(inverse, weights)
    top = np.argsort(-totals, kind="stable")[:_MAX_BELIEF_SIZE]
    return unique_rows[top], totals[top] / totals[top].sum()
