"""Imported steps, and their grouping into episodes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from wormi_ray.data.formats.column_names import parse_outcome
from wormi_ray.data.formats.literals import parse_commands
from wormi_ray.data.formats.media_decoding import is_image_path
from wormi_ray.utils.errors import BadInput

EpisodeName = int | str
_MAX_REWARD = 1e30  # rewards are stored as float32

# pandas writes 1.0 for 1 in a column that has had an empty cell
_StripZeroFraction = BeforeValidator(
    lambda cell: re.sub(r"^(\d+)\.0$", r"\1", str(cell)) if isinstance(cell, str | float) else cell
)


class ImportedStep(BaseModel):
    """One validated row of an imported source, under the canonical column names."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    location: str
    """Its file and line, for messages."""
    action: Any = None
    """None in a row that only holds an episode's first or last observation."""
    initial_observation: str | None = None
    observation: str | None = None
    next_observation: str | None = None
    instruction: str | None = None
    frame: str | None = None
    """An image's file name or frame number."""
    episode: Annotated[str | None, _StripZeroFraction] = None
    session: str | None = None
    """A new session begins an episode. One session may span several episodes."""
    task_id: Annotated[str | None, _StripZeroFraction] = None
    """The environment's id of the task. A new one begins an episode."""
    step: int | None = None
    reward: Annotated[float, Field(allow_inf_nan=False, gt=-_MAX_REWARD, lt=_MAX_REWARD)] | None = None
    begins: Annotated[bool, _StripZeroFraction] = False
    """Whether the row is known to begin an episode."""
    after_empty_row: bool = False
    is_nested: bool = False
    """Whether the row comes from a list of one episode's steps."""
    is_last: Annotated[bool | None, _StripZeroFraction] = None
    terminated: Annotated[bool | None, _StripZeroFraction] = None
    truncated: Annotated[bool | None, _StripZeroFraction] = None
    won: Annotated[bool | None, _StripZeroFraction, BeforeValidator(parse_outcome)] = None
    expert_action: Any = None
    admissible_commands: Annotated[list[str] | None, BeforeValidator(parse_commands)] = None

    @classmethod
    def from_cells(cls, location: str, cells: Mapping[str, Any]) -> Self:
        """Validate `cells`, keyed by canonical name. Raise BadInput that names `location` if invalid."""
        try:
            row = cls(location=location, **{name: cell for name, cell in cells.items() if cell is not None})
        except ValidationError as error:
            detail = error.errors()[0]
            cause = f"{detail['msg'][0].lower()}{detail['msg'][1:]}"
            raise BadInput(f"{location}: {detail['loc'][0]} is {detail['input']!r:.60}: {cause}") from error
        if row.is_last and row.terminated is False and row.truncated is None:
            row.truncated = True
        return row

    @property
    def ends_episode(self) -> bool:
        return bool(self.terminated or self.truncated or self.is_last)


@dataclass(frozen=True)
class ImportedEpisode:
    """One episode of an imported source."""

    name: EpisodeName
    rows: Sequence[ImportedStep]
    frames: Iterable[Any] | None = None
    """RGB frames: one before each action, and optionally a final one. None if the rows hold text."""


def check_actions(rows: Iterable[ImportedStep]) -> None:
    """Raise BadInput at the first of `rows` that has no action."""
    for row in rows:
        if row.action is None:
            raise BadInput(f"{row.location}: action is empty")


def group_episodes(rows: Sequence[ImportedStep], prefix: str = "") -> dict[EpisodeName, list[ImportedStep]]:
    """Group `rows` into sorted episodes, with `prefix` before their names.

    Rows are grouped by their `episode`. Without one, they are split in order and numbered from 0.
    """
    groups = (
        _group_by_episode_column(rows)
        if any(row.episode for row in rows)
        else dict(enumerate(_split_sequential_rows(rows)))
    )
    for group in groups.values():
        _sort_steps(group)
    if prefix:
        return {prefix if len(groups) == 1 else f"{prefix}/{key}": group for key, group in groups.items()}
    has_integer_names = all(re.fullmatch(r"0|[1-9][0-9]{0,17}", str(key)) for key in groups)
    return {int(key) if has_integer_names else key: group for key, group in groups.items()}


def _group_by_episode_column(rows: Sequence[ImportedStep]) -> dict[Any, list[ImportedStep]]:
    groups: dict[Any, list[ImportedStep]] = {}
    for previous, row in pairwise([rows[0], *rows]):
        if not row.episode:
            raise BadInput(f"{row.location}: episode is empty")
        if row.step is None and row.episode in groups and (row.begins or row.episode != previous.episode):
            raise BadInput(
                f"{row.location}: episode {row.episode} was there before: "
                "number it anew, or add a column step"
            )
        groups.setdefault(row.episode, []).append(row)
    return groups


def _split_sequential_rows(rows: Sequence[ImportedStep]) -> list[list[ImportedStep]]:
    episodes = [[rows[0]]]
    has_end_flags = any(row.ends_episode for row in rows)
    for previous, row in pairwise(rows):
        if row.step is not None and previous.step is not None:
            continues_episode = row.step > previous.step
            if not (continues_episode or row.begins or row.step == rows[0].step):
                raise BadInput(f"{row.location}: step {row.step} begins no episode: add a column episode")
        else:
            is_same_task = row.instruction in (None, episodes[-1][0].instruction)
            is_same_task &= row.task_id in (None, previous.task_id)
            is_chained = (
                has_end_flags
                or not row.observation
                or previous.next_observation in (None, "", row.observation)
            )
            continues_episode = (
                is_same_task and (is_chained or row.is_nested) and row.session in (None, previous.session)
            )
        if _has_ended(previous, row) or row.begins or not continues_episode:
            episodes.append([])
        episodes[-1].append(row)
    if not (has_end_flags or any(row.begins for row in rows[1:])):
        _check_empty_rows(episodes)
    return episodes


def _has_ended(previous: ImportedStep, row: ImportedStep) -> bool:
    """Return whether the episode ended at `previous`. A `row` with no action is its final observation."""
    return previous.ends_episode and row.action is not None


def _check_empty_rows(episodes: Sequence[list[ImportedStep]]) -> None:
    """Raise BadInput if empty rows may be what separates text episodes, and nothing else tells."""
    pairs = [pair for rows in episodes for pair in pairwise(rows)]
    is_double_spaced = len(pairs) > 1 and all(row.after_empty_row for _, row in pairs)
    if is_double_spaced or not all(rows[0].after_empty_row for rows in episodes[1:]):
        return
    for previous, row in pairs:
        text = row.observation or row.next_observation
        is_text = text and not (row.frame or text.isdecimal() or is_image_path(text))
        is_chained = row.observation and previous.next_observation == row.observation
        if row.after_empty_row and row.step is None and is_text and not is_chained:
            raise BadInput(
                f"{row.location} follows an empty row, which may or may not begin an episode: "
                "add a column episode, or delete the empty row"
            )


def _sort_steps(rows: list[ImportedStep]) -> None:
    if any(row.step is not None for row in rows):
        for row in rows:
            if row.step is None:
                raise BadInput(f"{row.location}: step is empty")
        rows.sort(key=lambda row: row.step or 0)
    for previous, row in pairwise(rows):
        if previous.step is not None and row.step != previous.step + 1:
            raise BadInput(f"{row.location}: step {row.step} comes after step {previous.step} of its episode")
        if _has_ended(previous, row):
            raise BadInput(f"{row.location}: its episode has already ended, at {previous.location}")
