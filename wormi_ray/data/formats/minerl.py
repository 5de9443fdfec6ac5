"""Reads MineRL's trajectory directories."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from wormi_ray.data.actions import stack_actions
from wormi_ray.data.formats.arrays import build_rows
from wormi_ray.data.formats.media_decoding import count_frames, read_video
from wormi_ray.data.formats.npz import load_npz
from wormi_ray.data.formats.records import ImportedEpisode
from wormi_ray.utils.errors import BadInput

ARRAYS_NAME = "rendered.npz"
_VIDEO_NAME = "recording.mp4"
_ACTION_PREFIX = "action$"


def read_minerl(source: Path) -> Iterator[ImportedEpisode]:
    """Yield one episode for each trajectory directory at or below `source`."""
    directories = sorted({file.parent for name in (_VIDEO_NAME, ARRAYS_NAME) for file in source.rglob(name)})
    for file in (directory / name for directory in directories for name in (_VIDEO_NAME, ARRAYS_NAME)):
        if not file.is_file():
            raise BadInput(f"{file} is missing")
    for directory in directories:
        name = directory.resolve().name if directory == source else directory.relative_to(source).as_posix()
        yield _read_trajectory(directory / ARRAYS_NAME, directory / _VIDEO_NAME, name)


def _read_trajectory(arrays_file: Path, video: Path, name: str) -> ImportedEpisode:
    """Pair T actions with the last T + 1 frames of `video`, since recording starts before the episode."""
    arrays = load_npz(arrays_file)
    parts = {
        key.removeprefix(_ACTION_PREFIX): array
        for key, array in arrays.items()
        if key.startswith(_ACTION_PREFIX)
    }
    if not (parts and "reward" in arrays):
        raise BadInput(f"{arrays_file} has no array named {'reward' if parts else f'{_ACTION_PREFIX}…'}")
    rewards = arrays["reward"].ravel()
    frame_count = count_frames(video)
    for key, part in parts.items():
        if part.dtype.hasobject:
            raise BadInput(
                f"{arrays_file}: {_ACTION_PREFIX}{key} holds pickled Python objects, which aren't read"
            )
        if part.shape[:1] != rewards.shape:
            raise BadInput(
                f"{arrays_file} has {len(rewards)} rewards, "
                f"but {_ACTION_PREFIX}{key} has the shape {part.shape}"
            )
    rows = build_rows({"action": stack_actions(parts), "reward": rewards}, str(arrays_file))
    if frame_count <= len(rows):
        raise BadInput(f"{video} has {frame_count} frames, but its {len(rows)} actions need {len(rows) + 1}")
    return ImportedEpisode(name, rows, islice(read_video(video), frame_count - len(rows) - 1, None))
