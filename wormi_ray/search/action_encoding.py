"""Actions as vectors: one-hot for each discrete component, and -1 to 1 for each continuous one."""

import numpy as np
from numpy.typing import NDArray

from wormi_ray.data.actions import Actions, get_action_columns
from wormi_ray.knn.latents import FloatArray


class ActionEncoder:
    """Converts between actions and vectors, using the values and ranges that occur in `stored_actions`."""

    def __init__(self, stored_actions: Actions) -> None:
        self._template = np.array(stored_actions[:1])
        discrete_columns = get_action_columns(stored_actions, continuous=False)
        continuous_columns = get_action_columns(stored_actions, continuous=True)
        self._categories = [np.unique(column) for column in discrete_columns]
        self._ranges = [(column.min(), column.max()) for column in continuous_columns]
        self.action_dim = sum(map(len, self._categories)) + len(self._ranges)

    def encode(self, actions: Actions) -> FloatArray:
        """Convert `actions` [...] to vectors [..., action_dim]."""
        batch_shape = actions.shape[: actions.ndim - self._template.ndim + 1]
        flat = actions.reshape(-1, *self._template.shape[1:])
        one_hot = [
            column[:, None] == categories
            for column, categories in zip(get_action_columns(flat, False), self._categories, strict=True)
        ]
        scaled = [
            np.interp(column, bounds, (-1, 1))[:, None]
            for column, bounds in zip(get_action_columns(flat, True), self._ranges, strict=True)
        ]
        return np.concatenate(one_hot + scaled, 1, dtype=np.float32).reshape(*batch_shape, self.action_dim)

    def decode(self, vectors: FloatArray) -> Actions:
        """Convert `vectors` [..., action_dim] to the nearest valid actions [...]."""
        flat = vectors.reshape(-1, self.action_dim)
        actions = np.repeat(self._template, len(flat), axis=0)
        offset = 0
        for column, categories in zip(get_action_columns(actions, False), self._categories, strict=True):
            column[:] = categories[flat[:, offset : offset + len(categories)].argmax(1)]
            offset += len(categories)
        continuous_columns = get_action_columns(actions, True)
        for column, values, bounds in zip(continuous_columns, flat.T[offset:], self._ranges, strict=True):
            column[:] = np.interp(values, (-1, 1), bounds)
        return actions.reshape(*vectors.shape[:-1], *self._template.shape[1:])

    def is_in_range(self, actions: Actions) -> NDArray[np.bool_]:
        """Return, for each of `actions`, whether its continuous components are within the stored ranges."""
        in_range = np.ones(len(actions), bool)
        for column, (low, high) in zip(get_action_columns(actions, True), self._ranges, strict=True):
            in_range &= (low <= column) & (column <= high)
        return in_range
