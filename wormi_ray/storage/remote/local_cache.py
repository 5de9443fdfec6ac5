"""The local copy of a directory behind a URI. Runs need one, since they rename directories and map files."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from filelock import FileLock, Timeout

from wormi_ray.storage.atomic import LOCAL_ONLY_MARKER, STAGING_PREFIX, compute_sha256, replace_atomically
from wormi_ray.storage.remote.commit_log import (
    INDEX_KEY,
    ChecksumManifest,
    Snapshot,
    iterate_attempts,
    read_snapshot,
)
from wormi_ray.storage.remote.directory import RemoteDirectory
from wormi_ray.storage.remote.object_store import ObjectStore
from wormi_ray.utils.errors import BadInput, DirectoryLockedError
from wormi_ray.utils.progress import log_message, open_progress_bar
from wormi_ray.utils.uris import Uri

_LOCK_TIMEOUT_SECONDS = 2


class ObjectStoreCache:
    """Synchronizes a directory in an object store with its local copy."""

    def __init__(self, uri: str, name: str) -> None:
        """Open the copy of `uri`. Messages use `name`, since `uri` may contain a password."""
        self._name = name
        self._store = ObjectStore(uri, name)
        public_uri = Uri.parse(uri).remove_secrets()
        self._cache_directory = _get_cache_directory(public_uri.format())
        # A copy that is keyed by the URI with its secrets may hold work that was never stored.
        if not self._cache_directory.exists():
            with suppress(FileNotFoundError):
                _get_cache_directory(uri).rename(self._cache_directory)
        self._local_copy = self._cache_directory / "copy" / PurePosixPath(unquote(public_uri.address)).name
        self._base_file = self._cache_directory / INDEX_KEY  # the version that the copy was last equal to
        self._dirty_marker = (
            self._cache_directory / "unsent"
        )  # exists from the start of a write until it is stored
        self._lock = FileLock(self._cache_directory / "lock", thread_local=False)

    def fetch_to_local_path(self) -> Path:
        """Update the copy and return it. While a command on this machine writes to it, it is the latest."""
        with suppress(DirectoryLockedError), self._acquire_lock():
            if not self._pull(self._open_remote(), is_write=False) and self._has_stored_copy():
                raise BadInput(
                    f"{self._name} does not exist. Its local copy is kept in {self._local_copy}, "
                    "and the next command that changes it stores it again"
                )
        if not self._local_copy.exists():
            raise BadInput(f"{self._name} does not exist")
        return self._local_copy

    @contextmanager
    def open_writable(self, restore: bool = True) -> Iterator[Path]:
        """Update the copy and yield it, then store its changes and repair the stored files.

        If the stored directory has disappeared, `restore` says whether to continue from the copy.
        """
        with self._acquire_lock():
            remote = self._open_remote()
            exists = self._pull(remote, is_write=True)
            remote.check_writable()
            if not exists and self._has_stored_copy():
                self._handle_missing_directory(restore)
            base = self._load_base()
            self._local_copy.parent.mkdir(exist_ok=True)
            self._dirty_marker.touch()
            try:
                yield self._local_copy
            finally:
                self._push(remote, base)
                self._dirty_marker.unlink()

    def _acquire_lock(self) -> AbstractContextManager[object]:
        """Wait for a command that is reading, and raise DirectoryLockedError for one that is writing."""
        while True:
            try:
                return self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
            except Timeout as error:
                if self._dirty_marker.exists():
                    raise DirectoryLockedError(self._name) from error

    def _open_remote(self) -> RemoteDirectory:
        if self._store.is_file():
            raise BadInput(f"{self._name} is a file, not a directory")
        return RemoteDirectory(self._store, self._cache_directory / "client.json")

    def _load_base(self) -> ChecksumManifest:
        return ChecksumManifest.load(self._base_file) if self._base_file.exists() else ChecksumManifest()

    def _has_stored_copy(self) -> bool:
        """Return whether the copy exists and descends from a version that was in the store."""
        return self._local_copy.exists() and bool(self._load_base().files)

    def _handle_missing_directory(self, restore: bool) -> None:
        """Keep the copy to store it again if `restore` is set and it is complete, or else back it up."""
        base = self._load_base()
        if restore and base.ours and (self._dirty_marker.exists() or self._compute_checksums() == base.files):
            log_message(
                f"{self._name} does not exist, so it is restored from its local copy in {self._local_copy}"
            )
        else:
            log_message(
                f"{self._name} does not exist. Its earlier local copy is kept in {self._back_up_copy()}"
            )
            ChecksumManifest().save(self._base_file)

    def _push(self, remote: RemoteDirectory, base: ChecksumManifest) -> None:
        """Store the copy as the successor of `base`. An empty copy never replaces the stored files."""
        if not (files := self._compute_checksums()):
            return
        if index := remote.write_version(self._local_copy, files, base):
            index.save(self._base_file)
        elif files != base.files:
            raise OSError(
                f"another command has written to {self._name}, so this one's work stays in {self._local_copy}"
            )

    def _pull(self, remote: RemoteDirectory, is_write: bool) -> bool:
        """Update the copy to the head, and return whether the store has the directory."""
        downloads: dict[str, Path] = {}
        attempts = iterate_attempts(self._name)
        snapshot = read_snapshot(self._store)
        try:
            while True:
                next(attempts)
                try:
                    head = self._find_head(remote, snapshot)
                    if is_write and not head.ours:
                        raise BadInput(
                            f"{self._name} has files but no {INDEX_KEY} of its own, so it is only read"
                        )
                    if head.files and not self._is_current(head, verify=is_write):
                        self._update_copy(remote, snapshot, head, downloads)
                    return bool(head.files)
                except BadInput, OSError:
                    latest = read_snapshot(self._store)
                    if latest.objects == snapshot.objects:
                        raise
                    snapshot = latest  # a writer may have replaced the file that failed
        finally:
            shutil.rmtree(self._cache_directory / "downloads", ignore_errors=True)

    def _find_head(self, remote: RemoteDirectory, snapshot: Snapshot) -> ChecksumManifest:
        """Return the index of what `snapshot` holds, which has no files if the directory doesn't exist."""
        if snapshot.index:
            return snapshot.index
        if not snapshot.data_keys:
            return ChecksumManifest()
        base = self._load_base()
        if base.ours and remote.is_subset_of(snapshot, base.files):
            return base  # the store has lost its index
        if snapshot.version or INDEX_KEY in snapshot.objects:
            raise BadInput(self._describe_damage(INDEX_KEY))
        infos = {key: snapshot.objects[key] for key in sorted(snapshot.data_keys)}
        return ChecksumManifest(
            files={key: f"{info.size}-{info.mtime_ns}" for key, info in infos.items()}, ours=False
        )

    def _is_current(self, head: ChecksumManifest, verify: bool) -> bool:
        """Return whether the copy is `head` or unstored work on top of it. `verify` compares checksums."""
        if head.files != self._load_base().files or not self._local_copy.exists():
            return False
        if self._dirty_marker.exists():
            return True
        if verify:  # otherwise a damaged copy would be stored as a change
            return self._compute_checksums() == head.files
        return all((self._local_copy / name).exists() for name in head.files)

    def _update_copy(
        self, remote: RemoteDirectory, snapshot: Snapshot, head: ChecksumManifest, downloads: dict[str, Path]
    ) -> None:
        """Replace the copy with `head`. `downloads` holds the files of earlier attempts, by checksum."""
        for name in head.files:
            if not (self._local_copy / name).resolve().is_relative_to(self._local_copy.resolve()):
                raise BadInput(f"{self._name} names a file outside itself: {name}")
        local_files = self._compute_checksums()
        if local_files != head.files:
            sources = downloads | {digest: self._local_copy / name for name, digest in local_files.items()}
            with (
                replace_atomically(self._local_copy) as staging_path,
                open_progress_bar(f"Fetching {self._name}", len(head.files)) as advance,
            ):
                needs_backup = self._needs_backup(local_files, head)
                for name, digest in head.files.items():
                    (staging_path / name).parent.mkdir(parents=True, exist_ok=True)
                    if not head.ours:
                        self._store.download_file(name, staging_path / name)
                    elif local_files.get(name) == digest and not needs_backup:
                        os.link(self._local_copy / name, staging_path / name)
                    elif digest in sources:
                        shutil.copyfile(sources[digest], staging_path / name)
                    elif remote.download_file(snapshot, name, digest, staging_path / name):
                        downloads[digest] = self._cache_directory / "downloads" / str(time.time_ns())
                        downloads[digest].parent.mkdir(exist_ok=True)
                        os.link(staging_path / name, downloads[digest])
                    else:
                        raise BadInput(self._describe_damage(name))
                    advance(1)
                if needs_backup:
                    log_message(
                        f"{self._name} lacks some of its local copy, which is kept in {self._back_up_copy()}"
                    )
        head.save(self._base_file)
        remote.save_state()
        self._dirty_marker.unlink(missing_ok=True)

    def _needs_backup(self, local_files: dict[str, str], head: ChecksumManifest) -> bool:
        """Return whether `local_files` has content that is not in `head`, and that no writer replaced."""
        base = self._load_base()
        if not base.ours:
            return bool(local_files.keys() - head.files.keys())
        if self._dirty_marker.exists() and local_files and local_files != base.files:
            return True
        superseded = base.files if base.version in head.lineage else {}
        return bool(local_files.items() - head.files.items() - superseded.items())

    def _back_up_copy(self) -> Path:
        """Move the copy to a path that no command changes, and return that path."""
        return self._local_copy.rename(self._cache_directory / f"unsent-{time.time_ns()}")

    def _describe_damage(self, name: str) -> str:
        return (
            f"{self._name}/{name} is missing or damaged: "
            f"a command that writes to {self._name} from a machine with an intact copy repairs it"
        )

    def _compute_checksums(self) -> dict[str, str]:
        """Return the SHA-256 of each file in the copy that belongs in the store, by relative path."""
        files: list[Path] = []
        for directory, subdirectories, names in os.walk(self._local_copy):
            if LOCAL_ONLY_MARKER in names or STAGING_PREFIX in directory:
                subdirectories.clear()
            else:
                files += [Path(directory, name) for name in names if STAGING_PREFIX not in name]
        return {file.relative_to(self._local_copy).as_posix(): compute_sha256(file) for file in sorted(files)}


def _get_cache_directory(uri: str) -> Path:
    cache = Path(os.environ.get("WORMI_CACHE", "~/.cache/wormi")).expanduser().absolute()
    return cache / hashlib.sha256(uri.rstrip("/").encode()).hexdigest()[:16]
