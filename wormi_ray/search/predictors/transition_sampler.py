"""A memory as a stochastic simulator: sample one stored transition instead of averaging many."""

import numpy as np

from wormi_ray.data.actions import Actions
from wormi_ray.knn.latents import compute_squared_l2
from wormi_ray.search.memory import Memory
from wormi_ray.search.predictors.belief_filter import compute_action_distances

_NEIGHBOR_COUNT = 16
_FRAME_LAGS = np.arange(3)
_MAX_ACTION_DISTANCE = 0.5
_MAX_DISTANCE_RATIO = 3  # relative to the distance to the second nearest other row


def sample_transition(memory: Memory, row: int, action: Actions, rng: np.random.Generator) -> int | None:
    """Sample a neighbor of `row` that executed `action`, a batch of one. Return None if there is none."""
    neighbors = memory.find_row_neighbors(np.array([row]), _NEIGHBOR_COUNT)
    # In a sparse region the farther neighbors are unrelated states, and would be a discontinuous jump.
    is_near = (neighbors.rows >= 0) & (neighbors.distances <= _MAX_DISTANCE_RATIO * neighbors.distances[0, 2])
    rows = np.union1d(neighbors.rows[is_near], [row])
    rows = rows[compute_action_distances(memory.action[rows], action) < _MAX_ACTION_DISTANCE]
    if not len(rows):
        return None
    history = memory.latents[memory.get_previous_rows(np.array([row]), _FRAME_LAGS)]
    neighbor_histories = memory.latents[memory.get_previous_rows(rows, _FRAME_LAGS)]
    distances = compute_squared_l2(neighbor_histories, history).mean(1) / memory.mean_step_distance**2
    weights = np.exp(distances.min() - distances)
    return int(rng.choice(rows, p=weights / weights.sum()))
