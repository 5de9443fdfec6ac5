"""Detects the format of a file or directory, and selects its reader."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from natsort import natsorted, ns

from wormi_ray.data.formats import minerl
from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.media import read_media
from wormi_ray.data.formats.media_decoding import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from wormi_ray.data.formats.minari import read_minari
from wormi_ray.data.formats.npz import read_npz
from wormi_ray.data.formats.pairing import read_text_episodes
from wormi_ray.data.formats.records import ImportedEpisode
from wormi_ray.data.formats.rllib import read_rllib
from wormi_ray.data.formats.tables import (
    CSV_SUFFIXES,
    JSON_LINES_SUFFIXES,
    has_actions,
    has_text_observations,
)
from wormi_ray.data.formats.text_files import get_format_suffix, strip_compression_suffix
from wormi_ray.data.schema import build_file_metadata
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message

_TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_LINES_SUFFIXES)
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_SUPPORTED_FORMATS = (
    "CSV, JSON, JSON Lines, Parquet, .npz, Minari, RLlib's Parquet, MineRL, or a video or images with a table"
)


def read_source(
    source: Path, actions_path: Path | None, columns: ColumnMapping, scratch_directory: Path
) -> Iterator[ImportedEpisode]:
    """Return the episodes of `source`, a file or directory in any supported format.

    `actions_path` is the action table of a video or of images, if it is stored elsewhere. Temporary files are
    written to `scratch_directory`.
    """
    files = _list_source_files(source)
    if actions_path and _filter_by_suffix([actions_path], (".npz",)):
        return read_npz(actions_path, columns, "", image_root=source)
    if actions_path:
        return read_media({actions_path: ""}, _filter_by_suffix(files, _MEDIA_SUFFIXES), columns)
    for data_directory in (source, source / "data"):
        if (data_directory / "metadata.json").is_file() and (
            any(data_directory.glob("main_data.hdf5")) or (data_directory / "0").is_dir()
        ):
            return read_minari(data_directory, columns)
    if source.is_dir() and any(file.name == minerl.ARRAYS_NAME for file in files):
        return minerl.read_minerl(source)
    media = _filter_by_suffix(files, _MEDIA_SUFFIXES)
    is_video = bool(media) and source.is_file()
    groups = [_find_video_tables(source)] if is_video else _group_step_files(files, columns)
    if media and (not any(groups) or (is_video and len(groups[0]) > 1)):
        raise BadInput(f"{media[0]} needs a table of its actions: name it with --actions")
    if len(groups) != 1:
        contents = f"both {groups[0][0].name} and {groups[1][0].name}" if groups else "nothing to import"
        raise BadInput(f"{source} holds {contents}. One import reads one of: {_SUPPORTED_FORMATS}")
    (step_files,) = groups
    suffix = get_format_suffix(step_files[0])
    is_rllib = suffix == ".parquet" and _is_rllib_recording(step_files[0], columns)
    if suffix == ".npz":
        media = _filter_by_suffix(media, IMAGE_SUFFIXES)  # its arrays may name them
    elif media and not is_video and (is_rllib or has_text_observations(step_files[0], columns)):
        media = []
    if unread := natsorted(set(files).difference(step_files, media)):
        log_message(f"Not read: {len(unread)} other files, such as {unread[0]}")
    if is_rllib:
        return read_rllib(step_files, columns, scratch_directory)
    prefixes = {file: file.relative_to(source).as_posix() if step_files[1:] else "" for file in step_files}
    if media and suffix != ".npz":
        return read_media(prefixes, media, columns)
    reader = read_npz if suffix == ".npz" else read_text_episodes
    return (episode for file, prefix in prefixes.items() for episode in reader(file, columns, prefix))


def _group_step_files(files: Sequence[Path], columns: ColumnMapping) -> list[list[Path]]:
    """Return the `files` that hold steps, by format. Recorders leave metrics and settings beside them."""
    tables = _filter_by_suffix(files, _TABLE_SUFFIXES)
    binary_groups = [
        group for suffix in (".npz", ".parquet") if (group := _filter_by_suffix(files, (suffix,)))
    ]
    documents = _filter_by_suffix(files, (".json",))
    if documents and len(files) == 1:
        return [documents]
    if tables and (binary_groups or documents) and not any(has_actions(file, columns) for file in tables):
        if binary_groups:
            return binary_groups
        return [[file for file in documents if has_actions(file, columns)] or tables]
    if not (tables or binary_groups):
        tables = [file for file in documents if has_actions(file, columns)]
        tables = tables or ([] if _filter_by_suffix(files, _MEDIA_SUFFIXES) else documents)
    return [tables, *binary_groups] if tables else binary_groups


def _is_rllib_recording(file: Path, columns: ColumnMapping) -> bool:
    """Return whether RLlib wrote the Parquet `file`. Raise BadInput if it is already a native dataset."""
    try:
        schema = pq.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{file} is not a whole Parquet file") from error
    if build_file_metadata(None).keys() <= (schema.metadata or {}).keys():
        raise BadInput(f"{file} needs no import: `wormi implant` and a recipe's `imported` read it as it is")
    is_columnar = "eps_id" in schema.names and (
        "module_id" in schema.names or not columns.has_action(schema.names)
    )
    return schema.names == ["item"] or is_columnar


def _list_source_files(source: Path) -> list[Path]:
    """Return the files of `source` in natural order, without the hidden files of macOS and Office."""
    if not source.is_dir():
        return [source]
    visible = (
        file
        for file in source.rglob("*")
        if (file.is_file() or file.is_symlink())
        and not any(part.startswith((".", "~$", "__")) for part in file.relative_to(source).parts)
    )
    return natsorted(visible, key=_pad_fraction, alg=ns.PATH | ns.IGNORECASE)


def _pad_fraction(file: Path) -> str:
    """Return a sort key with a zero-padded fraction, so that the timestamp 1.25 sorts before 1.5."""
    time_match = re.fullmatch(r"(\d+|.*\d{9})\.\d+", file.stem)
    return str(file.with_stem(f"{time_match[1]}_{file.stem.rpartition('.')[2]:0<20}") if time_match else file)


def _find_video_tables(video: Path) -> list[Path]:
    """Return the tables with the stem of `video`, or else those whose stem matches no other file."""
    siblings = natsorted(video.parent.iterdir())
    tables = _filter_by_suffix(siblings, _TABLE_SUFFIXES)
    other_stems = {file.stem for file in siblings if file not in tables}
    stems = {file: strip_compression_suffix(file).stem for file in tables}
    return [file for file in tables if stems[file] == video.stem] or [
        file for file in tables if stems[file] not in other_stems
    ]


def _filter_by_suffix(files: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """Return the `files` with one of `suffixes`. A text format may be compressed."""
    is_text = {*suffixes} <= {*_TABLE_SUFFIXES, ".json"}
    return [
        file
        for file in files
        if (get_format_suffix(file) if is_text else file.suffix.lower()) in suffixes
        and not file.name.startswith(".")
    ]
