"""Reads videos or directories of images, each with a table of actions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import median_low

import numpy as np

from wormi_ray.data.formats.action_parser import parse_actions
from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.media_decoding import VIDEO_SUFFIXES, count_frames, read_image, read_video
from wormi_ray.data.formats.records import (
    EpisodeName,
    ImportedEpisode,
    ImportedStep,
    check_actions,
    group_episodes,
)
from wormi_ray.data.formats.tables import read_rows
from wormi_ray.data.formats.text_files import strip_compression_suffix
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message


def read_media(
    tables: Mapping[Path, str], media: Sequence[Path], columns: ColumnMapping
) -> Iterator[ImportedEpisode]:
    """Yield the episodes of `media`, in natural order. `tables` maps a table to its episode name prefix."""
    media_by_table = _pair_tables_with_media(list(tables), media)
    rows = {table: read_rows(table, columns, has_frames=True)[0] for table in tables}
    parse_actions(list(chain(*rows.values())))
    for table, prefix in tables.items():
        if all(row.next_observation and not (row.frame or row.observation) for row in rows[table]):
            yield from _read_actions_before_frames(table, rows[table], media_by_table[table], prefix)
        else:
            check_actions(rows[table])
            yield from _read_table_episodes(table, rows[table], media_by_table[table], prefix)


def _read_actions_before_frames(
    table: Path, rows: list[ImportedStep], files: list[Path], prefix: str
) -> Iterator[ImportedEpisode]:
    """Yield the episodes of `rows` that name the frame after their action. Each first action is dropped."""
    for row in rows:
        row.frame = row.next_observation
    for episode in _read_table_episodes(table, rows, files, prefix):
        if len(episode.rows) < 2:
            raise BadInput(f"{episode.rows[0].location} is an episode of one frame: expected at least two")
        check_actions(steps := episode.rows[1:])
        frames = iter(episode.frames or ())
        yield ImportedEpisode(episode.name, steps, islice(frames, len(episode.rows)))
        if next(frames, None) is not None:
            raise BadInput(f"{table} has fewer rows than frames: expected a row for each next_observation")


def _pair_tables_with_media(tables: Sequence[Path], media: Sequence[Path]) -> dict[Path, list[Path]]:
    """Assign each file to the table named after it or its directory, or else to the only nearest table."""
    by_stem = {strip_compression_suffix(table).with_suffix(""): table for table in tables}
    by_name = {stem.name: table for stem, table in by_stem.items()}
    by_directory = defaultdict(list)
    media_by_table = defaultdict(list)
    for table in tables:
        by_directory[table.parent].append(table)
    for file in media:
        nearest_tables = next(
            (by_directory[parent] for parent in file.parents if parent in by_directory), tables
        )
        matched_table = (
            by_stem.get(file.with_suffix(""))
            or by_stem.get(file.parent)
            or (len(by_name) == len(tables) and (by_name.get(file.stem) or by_name.get(file.parent.name)))
            or (len(nearest_tables) == 1 and nearest_tables[0])
        )
        if not matched_table:
            raise BadInput(f"{file} has no table of actions: name one as the video or the directory is named")
        media_by_table[matched_table].append(file)
    for table in tables:
        if table not in media_by_table:
            raise BadInput(f"{table} has no video or images beside it")
    return media_by_table


def _read_table_episodes(
    table: Path, rows: list[ImportedStep], files: list[Path], prefix: str
) -> Iterator[ImportedEpisode]:
    is_video = any(file.suffix.lower() in VIDEO_SUFFIXES for file in files)
    has_image_names = not is_video and any(
        not (row.frame or row.observation or "0").isdecimal() for row in rows
    )
    if not has_image_names and (len({file.parent for file in files}) > 1 or (is_video and len(files) > 1)):
        raise BadInput(
            f"{table} could go with {files[0]} or {files[-1]}: give each video or directory its own table"
        )
    if has_image_names:
        image_by_location = _resolve_image_paths(table, rows, files)
        paths = list(map(str, image_by_location.values()))
        # A table in lexicographic order has frame10 before frame2, so restore the natural order.
        if all(row.step is None for row in rows) and paths == sorted(paths):
            file_indices = {file: index for index, file in enumerate(files)}
            rows.sort(key=lambda row: file_indices[image_by_location[row.location]])
        for name, episode_rows in group_episodes(rows, prefix).items():
            yield ImportedEpisode(
                name, episode_rows, (read_image(image_by_location[row.location]) for row in episode_rows)
            )
        return
    episodes = _group_in_frame_order(rows, prefix)
    frame_count = count_frames(files[0]) if is_video else len(files)
    first_number = 0 if is_video else _get_first_frame_number(files)
    if frame_count not in (len(rows), len(rows) + len(episodes)):
        raise BadInput(
            f"{table} has {len(rows)} actions, but {files[0] if is_video else files[0].parent} has "
            f"{frame_count} frames: each action needs the frame before it, and each episode may end with "
            "one more"
        )
    has_final_frames = frame_count > len(rows)
    _check_frame_alignment(list(episodes.values()), first_number, has_final_frames, is_video)
    frames = read_video(files[0]) if is_video else map(read_image, files)
    for name, episode_rows in episodes.items():
        yield ImportedEpisode(
            name,
            episode_rows,
            islice(frames, len(episode_rows) + 1 if has_final_frames else len(episode_rows)),
        )


def _check_frame_alignment(
    episodes: Sequence[list[ImportedStep]], first_number: int | None, has_final_frames: bool, is_video: bool
) -> None:
    """Raise BadInput if a row's frame number mismatches its position, or an empty row may shift frames."""
    start = episodes[0][0].frame
    has_global_numbers = start is not None and len({rows[0].frame for rows in episodes}) == len(episodes)
    number = 1 if is_video and start == "1" and not has_final_frames else first_number
    for rows in episodes:
        for row in rows:
            if has_final_frames and row.after_empty_row and row.step is None and row is not rows[0]:
                raise BadInput(
                    f"{row.location} follows an empty row, which may be a frame's: fill it in, or delete it"
                )
            if number is not None and has_global_numbers and int(row.frame or -1) != number:
                raise BadInput(
                    f"{row.location} is for frame {row.frame}, but frame {number} would go with it"
                )
            if number is not None:
                number += 2 if has_final_frames and row is rows[-1] else 1


def _group_in_frame_order(rows: list[ImportedStep], prefix: str) -> dict[EpisodeName, list[ImportedStep]]:
    numbers = {row.location: int(row.frame) for row in rows if row.frame and row.frame.isdecimal()}
    if len(set(numbers.values())) == len(rows):
        rows = sorted(rows, key=lambda row: numbers[row.location])
    for row in rows:
        if row.step is None:
            row.step = numbers.get(row.location)
    episodes = group_episodes(rows, prefix)
    for row, grouped_row in zip(rows, chain(*episodes.values()), strict=True):
        if row is not grouped_row:
            raise BadInput(f"{row.location} is out of order, so its frame is unknown: add a column frame")
    return episodes


def _resolve_image_paths(table: Path, rows: Sequence[ImportedStep], files: Sequence[Path]) -> dict[str, Path]:
    """Map each row's location to the image that it names, by the longest matching path suffix."""
    by_suffix = defaultdict(set)
    image_by_location = {}
    directory_names = {file.parent.name.casefold() for file in files}
    for file in files:
        for depth in range(1, 4):
            by_suffix[_get_path_suffix(str(file), depth)].add(file)
    for row in rows:
        name = row.frame or row.observation or ""
        depths = (
            (3, 2)
            if len(parts := _get_path_suffix(name, 2)) == 2 and parts[0] in directory_names
            else (3, 2, 1)
        )
        matches = next(
            (images for depth in depths if (images := by_suffix.get(_get_path_suffix(name, depth)))), set()
        )
        if len(matches) != 1:
            raise BadInput(f"{row.location} names {name!r}, and there are {len(matches)} such images")
        (image_by_location[row.location],) = matches
    if unused := sorted(set(files).difference(image_by_location.values())):
        log_message(f"Not read, since {table} doesn't name them: {len(unused)} images, such as {unused[0]}")
    return image_by_location


def _get_path_suffix(path: str, depth: int) -> tuple[str, ...]:
    return tuple(re.split(r"[\\/]", path.casefold())[-depth:])


def _get_first_frame_number(files: Sequence[Path]) -> int | None:
    """Return the first frame number in the names of `files`, or None for other names, such as timestamps.

    Raises BadInput for a gap in the numbers, which would shift every later action.
    """
    numbers = [int(matches[-1]) for file in files if (matches := re.findall(r"\d+", file.stem))]
    if len(numbers) < len(files) or (len(files) > 1 and median_low(np.diff(numbers)) != 1):
        return None
    for (previous_number, number), file in zip(pairwise(numbers), files[1:], strict=True):
        if number != previous_number + 1:
            raise BadInput(f"{file} comes after frame {previous_number}: frames are missing or repeated")
    return numbers[0]
