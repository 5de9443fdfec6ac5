"""Atomic file and directory writes, and directory locks."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from wormi_ray.utils.errors import BadInput, DirectoryLockedError

LOCK_FILE = ".lock"
STAGING_PREFIX = ".unfinished-"
REPLACED_PREFIX = ".replaced-"
"""The prefix of a directory that holds the old version of a directory during its replacement."""
LOCAL_ONLY_MARKER = ".local"
"""Marks a directory that can be regenerated, and is not uploaded to an object store."""


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a staging path for a file or directory, which replaces `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staging_path = _make_hidden_sibling_path(target)
    try:
        yield staging_path
        if target.is_dir():
            backup_directory = _make_hidden_sibling_path(target, REPLACED_PREFIX)
            backup_directory.mkdir()
            target.rename(backup_directory / target.name)
            staging_path.rename(target)
            delete_atomically(backup_directory)
        else:
            staging_path.replace(target)
    except SafetensorError as error:
        raise OSError(f"can't write {target}: {error}") from error
    finally:
        _delete_path(staging_path)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors that libraries raise for a missing or corrupt `path` to `BadInput`."""
    try:
        yield
    except BadInput:
        raise
    except (
        EOFError,
        FileNotFoundError,
        KeyError,
        RuntimeError,
        SafetensorError,
        TypeError,
        UnpicklingError,
        ValueError,
    ) as error:
        raise BadInput(f"{path} is missing or damaged: {' '.join(str(error).split())[:200]}") from error


@contextmanager
def create_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, which becomes `output_directory` if the block succeeds.

    The staging files of a killed earlier attempt are deleted.
    """
    check_output_is_empty(output_directory)
    staging_root = output_directory.with_name(f".{output_directory.name}.unfinished")
    staging_root.mkdir(parents=True, exist_ok=True)
    with lock_directory(staging_root, display_path=output_directory):
        try:
            check_output_is_empty(output_directory)
            name = output_directory.name
            staging_path = _make_hidden_sibling_path(staging_root / name) / name
            staging_path.mkdir(parents=True)
            yield staging_path
            staging_path.rename(output_directory)
        finally:
            shutil.rmtree(staging_root, ignore_errors=True)


@contextmanager
def create_scratch_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory inside `directory`, and so on the same file system."""
    scratch_directory = _make_hidden_sibling_path(directory / "scratch")
    scratch_directory.mkdir()
    try:
        yield scratch_directory
    finally:
        _delete_path(scratch_directory)


def check_output_is_empty(output_directory: Path) -> None:
    """Raise `BadInput` unless `output_directory` is missing or empty."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise BadInput(
            f"{output_directory} already exists and isn't an empty directory: choose another --out"
        )


def write_text(target: Path, text: str) -> None:
    """Write `text` to `target` atomically, as UTF-8."""
    with replace_atomically(target) as staging_path:
        staging_path.write_text(text, encoding="utf-8")


def compute_sha256(file: Path) -> str:
    """Return the hexadecimal SHA-256 of `file`."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def delete_atomically(target: Path) -> None:
    """Rename `target` to a hidden path and then delete it, so that no reader sees it partly deleted."""
    _delete_path(target.rename(_make_hidden_sibling_path(target)))


@contextmanager
def lock_directory(directory: Path, display_path: Path | None = None) -> Iterator[None]:
    """Hold the write lock of `directory`, and roll back the incomplete writes of killed processes.

    Raises `DirectoryLockedError`, which names `display_path` if it is given, if the lock is held.
    """
    try:
        lock = FileLock(directory / LOCK_FILE, thread_local=False).acquire(timeout=0)
    except Timeout as error:
        raise DirectoryLockedError(display_path or directory) from error
    with lock:
        for backup in list(directory.rglob(f"{REPLACED_PREFIX}*/*")):
            if not (original_path := backup.parent.with_name(backup.name)).exists():
                backup.rename(original_path)
        for path in [*directory.rglob(f"{REPLACED_PREFIX}*"), *directory.rglob(f"{STAGING_PREFIX}*")]:
            _delete_path(path)
        yield


def _make_hidden_sibling_path(target: Path, prefix: str = STAGING_PREFIX) -> Path:
    return target.with_name(f"{prefix}{uuid.uuid4().hex}")


def _delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
