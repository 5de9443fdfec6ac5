"""The stored steps nearest to the current state, with weights that reconstruct it.

These are the weights of locally weighted regression. Unlike distance-based weights, they discount the
correlated successive frames of one episode, and they can extrapolate slightly beyond the stored steps.
"""

import numpy as np

from wormi_ray.data.actions import Actions
from wormi_ray.knn.index import IndexArray
from wormi_ray.knn.latents import FloatArray, Latents
from wormi_ray.search.memory import Memory

_FRAME_WEIGHTS = np.sqrt([1, 0.5, 0.25])  # latest first; the earlier frames carry velocity
# In mean step distances. Past actions reveal turns that a lagging camera does not show yet.
_ACTION_WEIGHTS = np.array([0.35, 0.25, 0.15])
_RIDGE_COEFFICIENT = 0.3


def find_weighted_neighbors(
    memory: Memory, context: Latents, past_actions: Actions, k: int, method: str
) -> tuple[IndexArray, FloatArray]:
    """Return up to `k` rows of `memory`, nearest first by `method`, and weights that sum to 1.

    `context` is [frames, latent_dim], latest last, and `past_actions` are the actions between those frames.
    """
    rows = memory.search(context[-1:], k, method).rows[0]
    rows = rows[rows >= 0]
    frame_lags = np.arange(len(context))[: len(_FRAME_WEIGHTS)]
    action_lags = np.arange(len(past_actions))[: len(_ACTION_WEIGHTS)]
    stored_means = memory.latents.mean[memory.get_previous_rows(rows, frame_lags)]
    frame_offsets = (stored_means - context.mean[-1 - frame_lags]) * memory.whitening_scales
    stored_actions = memory.action[memory.get_previous_rows(rows, action_lags + 1)]
    encode_actions = memory.action_encoder.encode
    action_offsets = encode_actions(stored_actions) - encode_actions(past_actions[-1 - action_lags])
    parts = (
        frame_offsets * _FRAME_WEIGHTS[frame_lags, None],
        action_offsets * _ACTION_WEIGHTS[action_lags, None],
    )
    offsets = np.concatenate([part.reshape(len(rows), -1) for part in parts], axis=1)
    gram = offsets @ offsets.T
    weights = np.linalg.solve(gram + np.diag(_RIDGE_COEFFICIENT * gram.diagonal() + 1e-9), np.ones(len(rows)))
    return rows, weights / weights.sum()
