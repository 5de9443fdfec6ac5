"""Dreamer's and Crafter's arrays: a row for each observation, and so one padded action in each episode."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wormi_ray.data.formats.records import ImportedStep
from wormi_ray.utils.errors import BadInput


class Layout(Enum):
    """The action and reward that row t stores with observation t."""

    STEPS = auto()
    """The action taken after it, and that action's reward. No row is padding."""
    ACTION_BEFORE = auto()
    """The action and reward that led to it. Row 0 is padding. Dreamer 1 and 2, and Crafter's recorder."""
    ACTION_AFTER = auto()
    """The reward that led to it, and the action taken after it. The last action is padding. DreamerV3."""
    ACTION_AND_REWARD_AFTER = auto()
    """As STEPS, with a last row for the final observation. RLDS."""


def detect_layout(
    arrays: Mapping[str, NDArray[Any]],
    episodes: Sequence[list[ImportedStep]],
    name: str,
    is_overridden: bool,
    file: object,
) -> Layout:
    """Return the layout that the padding of `episodes` shows.

    `arrays` are the file's, `name` is that of its observations, and `is_overridden` says that the user named
    them as `observation`, which settles a file that could be in either layout.
    """
    # A replay chunk may begin and end inside an episode.
    first_rows = [rows[0] for rows in episodes if rows[0].begins or "is_first" not in arrays]
    last_rows = [rows[-1] for rows in episodes if rows[-1].is_last]
    if not np.issubdtype(np.asarray(episodes[0][0].action).dtype, np.number):
        return Layout.STEPS
    has_first_reward = any(row.reward for row in first_rows)
    pads_first = not has_first_reward and not any(np.any(row.action) for row in first_rows)
    pads_last = {"is_first", "is_last"} <= arrays.keys() and not any(np.any(row.action) for row in last_rows)
    if pads_last and ("stepid" in arrays or "reset" in arrays):
        return Layout.ACTION_AFTER
    if pads_first and first_rows and is_one_hot([row.action for rows in episodes for row in rows[1:]]):
        return Layout.ACTION_BEFORE
    has_dreamer_names = "action" in arrays and (
        "is_last" in arrays or "discount" in arrays or {"image", "reward"} <= arrays.keys()
    )
    if pads_first and has_dreamer_names:
        discount = np.ravel(arrays.get("discount", []))
        is_vector = np.asarray(episodes[0][0].action).dtype.kind == "f"
        # Crafter's recorder fills row 0 with zeros, even the discount.
        has_padded_row = len(discount) > 1 and (discount[0] == 0 or is_vector)
        if not (pads_last and last_rows) and first_rows and (has_padded_row or last_rows):
            return Layout.ACTION_BEFORE
        if not is_overridden:
            raise BadInput(
                f"{file}: the first action and reward are 0, and may be padding. If each row's action led to "
                f"its {name}, pass --column next_observation={name}; if it was taken after it, pass "
                f"--column observation={name}"
            )
    if not (pads_last and has_dreamer_names):
        return Layout.STEPS
    is_rlds = has_first_reward or ("discount" in arrays and not any(row.reward for row in last_rows))
    return Layout.ACTION_AND_REWARD_AFTER if is_rlds else Layout.ACTION_AFTER


def remove_padding(rows: Sequence[ImportedStep], layout: Layout) -> list[ImportedStep]:
    """Return the T steps that lie between the T + 1 observations of `rows`."""
    steps = []
    for before, after in pairwise(rows):
        actor = after if layout is Layout.ACTION_BEFORE else before
        reward = before.reward if layout is Layout.ACTION_AND_REWARD_AFTER else after.reward
        update = {"action": actor.action, "expert_action": actor.expert_action, "reward": reward}
        steps.append(after.model_copy(update=update))
    return steps


def apply_discount(last: ImportedStep, discount: float) -> None:
    """Mark how an episode ended, from the `discount` of its `last` step: 0 unless it hit a time limit."""
    last.truncated = bool(discount) and last.ends_episode
    last.terminated = not discount


def is_one_hot(actions: Sequence[Any]) -> bool:
    """Return whether each of `actions` is a vector with a single 1 among zeros."""
    array = np.asarray(actions)
    is_matrix = array.ndim == 2 and array.shape[1] > 1
    return is_matrix and bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())
