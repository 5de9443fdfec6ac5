"""The names under which sources publish each column, and the values that confirm an uncertain name."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from wormi_ray.data.formats.literals import parse_commands, parse_literal
from wormi_ray.data.formats.media_decoding import is_image_path

PARENT_PREFIX = "parent."
"""Marks a field of the object that holds an episode's steps."""

ALIASES = {
    "episode": "episodes episode_id eps_id",
    "step": "",
    "session": "",
    "instruction": "instructions",
    "task_id": "",
    "initial_observation": "",
    "observation": "observations obs",
    "frame": "frames image images file filename",
    "action": "actions",
    "next_observation": "next_observations next_obs new_obs",
    "reward": "rewards",
    "terminated": "terminateds terminations terminals done dones",
    "truncated": "truncateds truncations timeouts",
    "begins": "episode_starts is_first",
    "is_last": "",
    "won": "",
    "expert_action": "",
    "admissible_commands": "",
}
"""Unambiguous names: two of them for one column are rejected, and so is an invalid value."""

FALLBACK_ALIASES = {
    "episode": "episode_index episode_idx episode_ids episode_number episode_num episode_no ep ep_id ep_idx "
    "trajectory_id trajectory_index trajectory_idx traj_id traj_index traj_idx rollout_id demo_id",
    "step": "step_id step_index step_idx step_number step_num step_no timestep time_step frame_index "
    "turn turn_id turn_index t",
    "session": "session_id game conversation_id run_id",
    "instruction": "language_instruction task_description task_desc task goal mission objective "
    "question query system_prompt",
    "task_id": "gamefile game_file game_id task",
    "initial_observation": "initial_obs init_obs init_observation first_observation",
    "observation": "ob observation_text obs_text text_obs current_observation observation_before "
    "state states",
    "frame": "image_path image_file frame_path img img_path file_name file_path path rgb pixels",
    "action": "act acts action_text action_taken command commands cmd",
    "next_observation": "next_ob new_observation observation_after next_state next_states",
    "reward": "rew rews",
    "terminated": "is_terminal is_terminated terminal termination is_done",
    "truncated": "is_truncated truncation",
    "begins": "episode_start",
    "won": "is_success success succeeded successful solved resolved status outcome",
    "admissible_commands": "admissible_actions admissible valid_actions valid_commands available_actions "
    "legal_actions",
}
"""Names with other meanings too, best first: one is read if the column has no other and its values fit."""

RETURN_ALIASES = "total_reward episode_reward episode_return return final_reward final_score score"
"""Further names for `reward`, in the object that holds an episode's steps."""

_OUTCOME_WORDS = {
    **dict.fromkeys(("success", "succeeded", "successful", "solved", "won", "win"), True),
    **dict.fromkeys(("failure", "failed", "fail", "lost", "loss", "timeout"), False),
}
_TEXT_FIELDS = ("text", "content", "description", "command")


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """Return `name` in snake case."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z][a-z]|ID$)", "_", name.strip()).casefold()


def get_leaf_name(name: str) -> str:
    """Return the part of a dotted `name` that tells its meaning: `task` for `meta.task` and `task.text`."""
    *parents, leaf = normalize_name(name.removeprefix(PARENT_PREFIX)).split(".")
    if parents[-1:] == ["next"] and leaf in ("observation", "obs", "state"):
        return f"next_{leaf}"
    return parents[-1] if parents and leaf in _TEXT_FIELDS else leaf


def are_values_valid(column: str, values: Sequence[Any] | np.ndarray) -> bool:
    """Return whether `values`, a sample without nulls, can be those of `column`."""
    if isinstance(values, np.ndarray):
        if values.ndim > 2:
            return column in ("observation", "next_observation", "frame", "action")
        values = np.atleast_1d(values)[:1000].tolist()
    if column != "admissible_commands":
        values = [unwrap_batch(value) for value in values]
    try:
        return bool(values) and _CHECKS.get(column, _are_scalars)(values)
    except TypeError, ValueError:
        return False


def parse_outcome(cell: Any) -> Any:
    """Return the boolean that a word such as `success` or `failed` stands for, or else `cell`."""
    return _OUTCOME_WORDS.get(cell.strip().lower(), cell) if isinstance(cell, str) else cell


def unwrap_batch(cell: Any) -> Any:
    """Return the element of `cell` if it is, or spells, a list of one. Otherwise return `cell`."""
    value = parse_literal(cell)
    return value[0] if isinstance(value, list) and len(value) == 1 else cell


def _are_scalars(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str | int | float) for value in values)


def _are_texts(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _are_flags(values: Sequence[Any]) -> bool:
    return all(re.fullmatch(r"true|false|yes|no|[01](\.0)?", str(value).lower()) for value in values)


def _are_sentences(values: Sequence[Any]) -> bool:
    """Distinguish instructions from identifiers, such as `pick_and_place` or `7`."""
    return _are_texts(values) and not all(re.fullmatch(r"[\w./:-]+", value, re.ASCII) for value in values)


def _are_counters(values: Sequence[Any]) -> bool:
    """Distinguish step numbers from times and unique ids."""
    numbers = np.unique([float(value) for value in values])
    return all(map(float.is_integer, numbers)) and 2 * (np.diff(numbers) == 1).sum() >= len(numbers)


_CHECKS: dict[str, Callable[[Sequence[Any]], bool]] = {
    "step": _are_counters,
    "instruction": _are_sentences,
    "frame": lambda values: _are_texts(values) and all(map(is_image_path, values)),
    "action": lambda values: not isinstance(values[0], dict),
    "reward": lambda values: bool(np.isfinite([float(value) for value in values]).all()),
    "admissible_commands": lambda values: all(_are_texts(parse_commands(value)) for value in values),
    **dict.fromkeys(("initial_observation", "observation", "next_observation"), _are_texts),
    **dict.fromkeys(("terminated", "truncated", "begins", "is_last"), _are_flags),
    "won": lambda values: _are_flags([parse_outcome(value) for value in values]),
}
