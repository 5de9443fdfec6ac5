"""Writes imported episodes as a native episode dataset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wormi_ray.data.actions import conform_actions, convert_to_json, get_action, stack_actions
from wormi_ray.data.dataset import ROWS_PER_FILE, EpisodeDataset, get_part_path, write_rows
from wormi_ray.data.formats.media_decoding import is_image_path
from wormi_ray.data.formats.records import ImportedEpisode, ImportedStep
from wormi_ray.data.frame_dataset import Frames, FrameWriter
from wormi_ray.utils.errors import BadInput, prefix_errors
from wormi_ray.utils.progress import ProgressGenerator, log_message

_FRAME_BATCH_SIZE = 512
_PREVIEW_STEP_COUNT = 3
_PREVIEW_WIDTH = 120


def write_episodes(
    episodes: Iterable[ImportedEpisode], output_directory: Path, max_side: int
) -> ProgressGenerator[None]:
    """Write `episodes` to `output_directory`, and report progress in steps.

    Frames are downscaled to at most `max_side` pixels on their longer side.
    """
    text_rows: list[dict[str, Any]] = []
    location_by_schema: dict[str, str] = {}
    resizer = _FrameResizer(max_side)
    index = 0
    for index, episode in enumerate(episodes):
        file = get_part_path(output_directory, index)
        if episode.frames is None:
            text_rows += _build_text_rows(episode)
            yield len(episode.rows)
        else:
            yield from _write_frames(episode, map(resizer, episode.frames), file)
        if index == 0:
            _log_first_steps(episode, text_rows)
        schema = "text" if episode.frames is None else EpisodeDataset(file).schema_description
        location_by_schema.setdefault(schema, episode.rows[0].location)
        if len(location_by_schema) > 1:
            conflict = ", but ".join(
                f"{location} has {description}" for description, location in location_by_schema.items()
            )
            raise BadInput(f"{conflict}: import each task by itself")
        if len(text_rows) >= ROWS_PER_FILE:
            write_rows(file, text_rows)
            text_rows = []
    if text_rows:
        write_rows(get_part_path(output_directory, index), text_rows)
    if not location_by_schema:
        raise BadInput("there are no steps to import")
    if resizer.resized_count:
        log_message(f"{resizer.resized_count} frames were resized to {resizer.size[0]}×{resizer.size[1]}")


def _log_first_steps(episode: ImportedEpisode, text_rows: Sequence[Mapping[str, Any]]) -> None:
    """Log how the first steps of `episode` were paired. `text_rows` are its stored rows, if it has text."""
    log_message(f"First steps of episode {episode.name}:")
    for step, row in enumerate(episode.rows[:_PREVIEW_STEP_COUNT]):
        observation = repr(text_rows[step]["observation"]) if text_rows else f"frame {step}"
        if len(observation) > _PREVIEW_WIDTH:
            observation = f"{observation[: _PREVIEW_WIDTH // 2]}…{observation[-_PREVIEW_WIDTH // 2 :]}"
        action = convert_to_json(get_action(stack_actions([row.action]), 0))
        reward = "" if row.reward is None else f", reward {row.reward:g}"
        log_message(f"  {step}: {observation} -> {action!r:.{_PREVIEW_WIDTH}}{reward}")


def _get_won(rows: Sequence[ImportedStep]) -> bool | None:
    """Return the last success signal in `rows`, or None if they have none."""
    return next((row.won for row in reversed(rows) if row.won is not None), None)


def _build_text_rows(episode: ImportedEpisode) -> Iterator[dict[str, Any]]:
    """Yield the stored rows of `episode`.

    An agent reads only observations, so a new instruction is prepended to an observation that lacks it.
    """
    task = None
    for step, row in enumerate(episode.rows):
        observation = row.observation
        if observation is None:
            raise BadInput(f"{row.location}: observation is empty")
        if is_image_path(observation) and len(observation.split()) == 1:
            raise BadInput(
                f"{row.location}: observation names an image: import the directory that holds both"
            )
        if row.instruction not in (None, "", task):
            task = row.instruction
            is_stated = observation.startswith(task) or (task in observation and len(task.split()) > 2)
            observation = observation if is_stated else f"{task}\n{observation}"
        yield row.model_dump(
            include={"reward", "next_observation", "terminated", "truncated", "admissible_commands"}
        ) | {
            "episode": episode.name,
            "step": step,
            "task": row.task_id or task,
            "won": _get_won(episode.rows) if step == len(episode.rows) - 1 else None,
            "observation": observation,
            "action": _get_command(row, row.action),
            "expert_action": _get_command(
                row, row.action if row.expert_action is None else row.expert_action
            ),
        }


def _get_command(row: ImportedStep, action: Any) -> str:
    if not isinstance(action, str | int | np.integer) or not str(action).strip():
        raise BadInput(f"{row.location}: the action of a text step is a command, not {action!r:.60}")
    return str(action)


def _write_frames(episode: ImportedEpisode, frames: Iterator[Frames], file: Path) -> ProgressGenerator[None]:
    rows = episode.rows
    with prefix_errors(rows[0].location):
        actions = stack_actions([row.action for row in rows])
        actions = conform_actions(
            actions, actions.astype(np.int64) if actions.dtype.kind in "iu" else actions, len(rows)
        )
        expert_actions = conform_actions(
            [row.action if row.expert_action is None else row.expert_action for row in rows],
            actions,
            len(rows),
        )
    with closing(FrameWriter(file, episode.name, env=None)) as writer:
        for start in range(0, len(rows), _FRAME_BATCH_SIZE):
            batch = slice(start, start + _FRAME_BATCH_SIZE)
            batch_frames = list(frames if batch.stop >= len(rows) else islice(frames, _FRAME_BATCH_SIZE))
            if len(batch_frames) < len(rows[batch]):
                raise BadInput(f"{rows[start + len(batch_frames)].location} has no frame")
            flags = {
                name: [bool(getattr(row, name)) for row in rows[batch]]
                for name in ("terminated", "truncated")
            }
            rewards = [row.reward or 0.0 for row in rows[batch]]
            writer.write(np.stack(batch_frames), actions[batch], rewards, expert_actions[batch], **flags)
            yield len(rows[batch])


class _FrameResizer:
    """Resizes every frame to the first one's size, limited to `max_side`, as the encoders resize frames."""

    def __init__(self, max_side: int) -> None:
        self._max_side = max_side
        self.size = (0, 0)
        self.resized_count = 0

    def __call__(self, frame: Frames) -> Frames:
        height, width, _ = frame.shape
        if self.size == (0, 0):
            scale = min(self._max_side / max(height, width), 1)
            self.size = (max(round(width * scale), 1), max(round(height * scale), 1))
        if (width, height) == self.size:
            return frame
        self.resized_count += 1
        return np.asarray(Image.fromarray(frame).resize(self.size, Image.Resampling.BILINEAR))
