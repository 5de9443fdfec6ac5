"""Checksums of the files in an artifact's directory, which detect damage."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from xxhash import xxh3_128

from wormi_ray.storage.atomic import replace_atomically
from wormi_ray.storage.metadata import VersionedMetadata, is_current
from wormi_ray.utils.errors import BadInput

CHECKSUMS_FILE = "_checksums.json"


class DamagedFileError(BadInput):
    """A stored file differs from what was written."""


class _Checksums(VersionedMetadata):
    """The contents of `CHECKSUMS_FILE`."""

    xxh3_128: dict[str, str]
    """The hexadecimal checksum of each file, by its name."""


def compute_checksum(file: Path) -> str:
    """Return the XXH3 checksum of `file`. A process reads an unchanged file only once."""
    status = file.stat()
    return _hash_file(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(4096)
def _hash_file(file: Path, _cache_key: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxh3_128).hexdigest()


def write_checksums(directory: Path) -> None:
    """Record the checksums of the files directly in `directory`."""
    files = sorted(file for file in directory.iterdir() if file.is_file() and file.name != CHECKSUMS_FILE)
    _Checksums(xxh3_128={file.name: compute_checksum(file) for file in files}).save(
        directory / CHECKSUMS_FILE
    )


def verify_checksums(directory: Path) -> None:
    """Raise `DamagedFileError` if a file in `directory` differs from its recorded checksum, if it has one."""
    if not (directory / CHECKSUMS_FILE).exists():
        return
    recorded = _Checksums.load(directory / CHECKSUMS_FILE).xxh3_128
    files = {file.name: file for file in directory.iterdir() if file.is_file()}
    for name, expected in recorded.items():
        if name not in files:
            raise DamagedFileError(f"{directory / name} is missing or damaged: restore it from a copy")
        if (actual := compute_checksum(files[name])) != expected:
            raise DamagedFileError(
                f"{files[name]} is damaged (checksum {actual}, expected {expected}): restore it from a copy"
            )


@contextmanager
def publish_artifact(directory: Path) -> Iterator[Path]:
    """Yield a staging path. If the block succeeds, it replaces `directory`, with checksums of its files."""
    with replace_atomically(directory) as staging_directory:
        yield staging_directory
        write_checksums(staging_directory)


def is_artifact_current(metadata_file: Path, fingerprint: str) -> bool:
    """Return whether `metadata_file` records `fingerprint`. If so, verify the files beside it."""
    if not is_current(metadata_file, fingerprint):
        return False
    verify_checksums(metadata_file.parent)
    return True
