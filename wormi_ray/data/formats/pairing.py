"""Reads text episodes from a table, and pairs each action with the observation before it."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.records import ImportedEpisode, ImportedStep, check_actions, group_episodes
from wormi_ray.data.formats.tables import read_rows
from wormi_ray.utils.errors import BadInput

_STOP_WORDS = {"the", "and", "you", "with", "from", "for", "into"}
_MAX_COMPARED_ROWS = 2000


def read_text_episodes(file: Path, columns: ColumnMapping, prefix: str) -> Iterator[ImportedEpisode]:
    """Yield the episodes of `file`, with `prefix` before their names."""
    rows, column_order = read_rows(file, columns)
    if all(row.observation is None and row.next_observation is None for row in rows):
        raise BadInput(
            f"{file} has no column observation: name it with --column observation=NAME. "
            "If these are the actions of frames, import the directory that holds both"
        )
    has_rewards = any(row.reward is not None for row in rows)
    _mark_resets(rows)
    episodes = group_episodes(rows, prefix)
    groups = list(episodes.values())
    if "observation" in column_order and "next_observation" not in column_order:
        if all(_begins_with_reset(group, columns) for group in groups):
            for row in rows:
                row.next_observation = row.observation
                row.observation = None
        elif "observation" not in columns.overrides and not any(row.action is None for row in rows):
            _check_unambiguous(groups, column_order, file)
    if all(row.observation is None for row in rows):
        _pair_replies(groups)
    else:
        _merge_final_observations(groups)
    for name, group in episodes.items():
        check_actions(group)
        for row in group:
            row.reward = (row.reward or 0.0) if has_rewards else None
        yield ImportedEpisode(name, group)


def _mark_resets(rows: Sequence[ImportedStep]) -> None:
    """Begin an episode at each row without an action, if the table begins with such a row."""
    if rows[0].action is None and rows[0].episode is None and rows[0].step is None and not rows[0].is_nested:
        for row in rows:
            row.begins |= row.action is None


def _begins_with_reset(rows: Sequence[ImportedStep], columns: ColumnMapping) -> bool:
    """Return whether the first observation is given separately, so that the others are replies."""
    first = rows[0]
    if first.action is None:
        return len(rows) > 1
    shorter, longer = sorted([first.initial_observation or "", first.observation or ""], key=len)
    return shorter not in longer and "observation" not in columns.overrides


def _pair_replies(episodes: Sequence[list[ImportedStep]]) -> None:
    """Give each row the reply to the row before as its observation."""
    pairs = [pair for rows in episodes for pair in pairwise(rows)]
    # The admissible commands of a row may also be those after its action.
    current_count = sum(row.action in (row.admissible_commands or ()) for _, row in pairs)
    previous_count = sum(row.action in (previous.admissible_commands or ()) for previous, row in pairs)
    has_reset_commands = episodes[0][0].action is None and bool(episodes[0][0].admissible_commands)
    shift_commands = has_reset_commands or previous_count > current_count
    for previous, row in reversed(pairs):
        row.observation = previous.next_observation
        if shift_commands:
            row.admissible_commands = previous.admissible_commands
    for rows in episodes:
        first = rows[0]
        if first.action is None and len(rows) > 1:
            rows[1].instruction = rows[1].instruction or first.instruction
            del rows[0]
            continue
        first.observation = first.initial_observation or first.instruction
        first.admissible_commands = None if shift_commands else first.admissible_commands
        if not first.observation:
            raise BadInput(
                f"{first.location}: no observation comes before the first action: name one with "
                "--column initial_observation=NAME or --column instruction=NAME"
            )


def _merge_final_observations(episodes: Sequence[list[ImportedStep]]) -> None:
    """Turn a last row without an action into the outcome of the step before, where it is no mistake."""
    open_ended = [rows for rows in episodes if len(rows) > 1 and rows[-1].action is None]
    is_convention = len(open_ended) == len(episodes) > 1
    # If such a row has a reward, each reward belongs to the action that led to its row.
    shift_rewards = any(rows[-1].reward for rows in open_ended) and not any(
        rows[0].reward for rows in episodes
    )
    for rows in open_ended:
        *_, last, final = rows
        if not (is_convention or final.is_nested or final.begins or final.ends_episode or last.ends_episode):
            continue
        if shift_rewards:
            for previous, row in pairwise(rows):
                previous.reward = row.reward
        elif final.reward is not None:
            last.reward = (last.reward or 0.0) + final.reward
        last.next_observation = final.observation or last.next_observation
        for name in ("terminated", "truncated", "won"):
            if getattr(final, name) is not None:
                setattr(last, name, getattr(final, name) or bool(getattr(last, name)))
        rows.pop()


def _check_unambiguous(
    episodes: Sequence[list[ImportedStep]], column_order: Sequence[str], file: Path
) -> None:
    """Raise BadInput if the observations read like replies to the actions of their own rows."""
    pairs = [pair for rows in episodes for pair in pairwise(rows)][:_MAX_COMPARED_ROWS]

    def count_matches(matches: Callable[[str, str], bool]) -> tuple[int, int]:
        """Return how many observations match the current row's action, and how many the previous row's."""
        texts = [
            (str(previous_row.action), str(row.action), row.observation or "") for previous_row, row in pairs
        ]
        return (
            sum(matches(current.lower(), observation.lower()) for _, current, observation in texts),
            sum(matches(previous.lower(), observation.lower()) for previous, _, observation in texts),
        )

    current_count, previous_count = count_matches(_reports_action)
    is_ambiguous = current_count >= max(2 * previous_count + 1, 2, len(pairs) / 10)
    if column_order.index("action") < column_order.index("observation"):
        current_count, previous_count = count_matches(_shares_word)
        is_ambiguous |= current_count > len(pairs) / 2 and current_count - previous_count >= len(pairs) / 5
        # Nested steps in this order are usually ReAct's thought, action and observation.
        is_ambiguous |= episodes[0][0].is_nested and current_count >= previous_count
    if is_ambiguous:
        raise BadInput(
            f"{file}: each observation may be the reply to its own row's action. If it is, pass "
            "--column next_observation=observation; if it was seen before the action, pass "
            "--column observation=observation (with the file's name for that column)"
        )


def _reports_action(action: str, observation: str) -> bool:
    """Return whether `observation` is like `you open the door` for the `action` `open door`."""
    return observation.split()[:2] == ["you", *action.split()[:1]]


def _shares_word(action: str, observation: str) -> bool:
    action_words, observation_words = ({*re.findall(r"[^\W\d]{3,}", text)} for text in (action, observation))
    return bool(action_words & observation_words - _STOP_WORDS)
