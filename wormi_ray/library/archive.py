"""Extract a world model's directory from an untrusted tar or zip file."""

import json
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from shutil import copyfileobj
from typing import Any

from wormi_ray.library.manifest import MANIFEST_FILE, WorldModelDirectory
from wormi_ray.utils.errors import BadInput

MAX_ARCHIVE_BYTES = 8 * 2**30
MAX_ARCHIVE_FILES = 10_000
_ALLOWED_SUFFIXES = {".json", ".safetensors", ".npy", ".parquet", ".txt", ".md", ".jinja", ".model"}
"""File types that contain neither code nor pickles."""


def extract_world_model(archive: Path, directory: Path) -> WorldModelDirectory:
    """Extract `archive` into `directory`, and return the world model at its root or one level below."""
    total_bytes = 0
    try:
        for file_count, (name, size, open_member) in enumerate(_iterate_members(archive), start=1):
            path = PurePosixPath(name)
            total_bytes += size
            if total_bytes > MAX_ARCHIVE_BYTES or file_count > MAX_ARCHIVE_FILES:
                raise BadInput(
                    f"it unpacks to more than {MAX_ARCHIVE_BYTES >> 30} GiB or {MAX_ARCHIVE_FILES} files"
                )
            if path.name.startswith(".") and path.name != "..":  # metadata files that macOS adds
                continue
            if path.is_absolute() or ".." in path.parts or path.suffix not in _ALLOWED_SUFFIXES:
                raise BadInput(f"it holds {name!r}, which is no file of a world model")
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            with open_member() as member, (directory / path).open("wb") as file:
                copyfileobj(member, file)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BadInput("it is not a whole tar or zip file") from error
    candidates = map(WorldModelDirectory, [directory, *directory.glob("*")])
    entries = [entry for entry in candidates if entry.manifest_file.exists()]
    if len(entries) != 1:
        raise BadInput(
            f"it must hold one {MANIFEST_FILE}, at its root or in a top-level directory, "
            f"but has {len(entries)}"
        )
    _check_no_code_references(entries[0].directory)
    return entries[0]


def _check_no_code_references(directory: Path) -> None:
    """Reject references to a pickled shard or a Hub kernel, which transformers would load and run."""
    for file in directory.glob("*.index.json"):
        shards = json.loads(file.read_bytes())["weight_map"].values()
        if not all(re.fullmatch(r"[\w.-]+\.safetensors", shard) for shard in shards):
            raise BadInput(f"its {file.name} names a file that is not safetensors")
    config = (directory / "config.json").read_bytes() if (directory / "config.json").exists() else "{}"
    if match := re.search(r"\w*_implementation(?=\")|transformers_weights", json.dumps(json.loads(config))):
        raise BadInput(f"its config.json sets {match[0]}")


def _iterate_members(archive: Path) -> Iterator[tuple[str, int, Any]]:
    """Yield the name, the size in bytes and an opener function of each file in `archive`."""
    if not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zip_file:
            for file in (info for info in zip_file.infolist() if not info.is_dir()):
                yield file.filename, file.file_size, partial(zip_file.open, file)
        return
    with tarfile.open(archive) as tar:
        for member in (info for info in tar if not info.isdir()):
            if not member.isfile():
                raise BadInput(f"it holds {member.name!r}, which is a link or a device")
            yield member.name, member.size, partial(tar.extractfile, member)
