"""Read and write whole versions of a directory in an object store.

A writer uploads the files that it changed under keys that no other writer uses, commits (see `commit_log`),
and only then publishes them: it copies them to their own names.

    _wormi/VERSION.open       empty: the writer of VERSION has not finished
    _wormi/VERSION.CHECKSUM   a staged file

Nothing can stop a delayed writer from publishing over a newer version. So staged files stay, and readers
prefer them, until a writer has published the head while no other committed writer was open. No step depends
on a timeout.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.storage.remote.commit_log import (
    INDEX_KEY,
    METADATA_PREFIX,
    UNVERSIONED_STAGING_PREFIX,
    ChecksumManifest,
    Snapshot,
    commit_version,
    create_version_id,
    get_generation,
    iterate_attempts,
    list_obsolete_ballot_keys,
    read_snapshot,
)
from wormi_ray.storage.remote.object_store import ObjectInfo, ObjectStore
from wormi_ray.utils.progress import open_progress_bar


class _ClientState(VersionedMetadata):
    """The state that one local cache persists between commands."""

    open_versions: list[str] = []
    """The versions that this cache began and did not finish. Its lock shows that their writers are dead."""
    checksums: dict[str, tuple[ObjectInfo, str]] = {}
    """For each key, the size and time that it had when its SHA-256 was last known, and that SHA-256."""


class RemoteDirectory:
    """One client's access to a versioned directory in an object store."""

    def __init__(self, store: ObjectStore, state_file: Path) -> None:
        """Keep this client's state in `state_file`. The caller holds a lock on it."""
        self._store = store
        self._state_file = state_file
        self._state = _ClientState.load(state_file) if state_file.exists() else _ClientState()

    def check_writable(self) -> None:
        """Raise OSError if the store refuses a write."""
        key = f"{METADATA_PREFIX}{create_version_id(None)}.probe"
        self._store.write_bytes(key)
        self._store.delete_object(key)

    def is_subset_of(self, snapshot: Snapshot, files: Mapping[str, str]) -> bool:
        """Return whether every file in the store is one of `files`, with the checksum given there."""
        return snapshot.data_keys <= files.keys() and all(
            self._get_checksum(snapshot, key) == files[key] for key in snapshot.data_keys
        )

    def download_file(self, snapshot: Snapshot, name: str, checksum: str, file: Path) -> bool:
        """Write the file `name` to `file`, and return whether the store had content with that `checksum`."""
        # A staged file is deleted only after it is published, so the file's own name must come last.
        for key in [*snapshot.staged_keys.get(checksum, ()), name]:
            with suppress(FileNotFoundError):
                if self._store.download_file(key, file) == checksum:
                    if key == name:
                        self._cache_checksum(snapshot, name, checksum)
                    return True
        return False

    def save_state(self) -> None:
        """Write this client's state to its file."""
        self._state.save(self._state_file)

    def write_version(
        self, directory: Path, files: dict[str, str], base: ChecksumManifest
    ) -> ChecksumManifest | None:
        """Store `directory`, whose checksums are `files`, and repair any damage to the stored files.

        Returns the stored index, or None if another writer has changed the files since the version `base`.
        """
        attempts = iterate_attempts(self._store.name)
        while True:
            next(attempts)
            snapshot = read_snapshot(self._store)
            parent = snapshot.index or ChecksumManifest(
                history=[snapshot.version] if snapshot.version else []
            )
            if parent.files not in ({}, base.files, files):
                return None
            if snapshot.index is None and not self.is_subset_of(snapshot, base.files):
                if read_snapshot(self._store).version != snapshot.version:
                    continue
                return None
            changed = {
                name
                for name, checksum in files.items()
                if parent.files.get(name) != checksum or self._get_checksum(snapshot, name) != checksum
            }
            removed = (parent.files.keys() | base.files.keys() | set(parent.removed)) - files.keys()
            if not _list_open_versions(snapshot):
                removed &= snapshot.data_keys | parent.files.keys()
            is_intact = snapshot.is_published and not changed and not removed & snapshot.data_keys
            if is_intact and parent.files == files and not self._state.open_versions:
                self.save_state()
                return parent
            history = [*(parent.lineage if snapshot.version else []), create_version_id(snapshot.version)]
            index = ChecksumManifest(files=files, history=history, removed=sorted(removed))
            # After a lost commit the loop continues, since the winner may have only repaired the same files.
            if self._run_transaction(directory, index, snapshot.version, changed):
                return index

    def _run_transaction(
        self, directory: Path, index: ChecksumManifest, parent: str | None, changed: set[str]
    ) -> bool:
        """Stage the `changed` files, commit `index` after `parent`, publish it, and return whether it won."""
        for version in self._state.open_versions:
            self._store.delete_object(f"{METADATA_PREFIX}{version}.open")
        self._state.open_versions = [index.version]
        self.save_state()
        prefix = f"{METADATA_PREFIX}{index.version}."
        self._store.write_bytes(f"{prefix}open")
        names = {index.files[name]: name for name in sorted(changed)}
        with open_progress_bar(f"Storing {self._store.name}", len(names)) as advance:
            for checksum, name in names.items():
                if self._store.upload_file(directory / name, prefix + checksum) != checksum:
                    raise OSError(f"{directory / name} changed during its upload: run the command again")
                advance(1)
        self._store.write_bytes(f"{prefix}index", index.model_dump_json().encode())
        snapshot = commit_version(self._store, index.version, parent)
        has_won = snapshot.index is not None and index.version in snapshot.index.history
        if has_won:
            garbage = self._publish_head(snapshot, index.version, parent, changed)
        else:
            garbage = [key for key in snapshot.objects if key.startswith(prefix)]
        for key in sorted({*garbage, f"{prefix}open"}):
            self._store.delete_object(key)
        self._state.open_versions = []
        self.save_state()
        return has_won

    def _publish_head(
        self, snapshot: Snapshot, version: str, parent: str | None, changed: set[str]
    ) -> list[str]:
        """Publish the final head until it stays the same, and return the keys that are then garbage.

        `version` is this writer's commit, in which the files `changed` differ from `parent`.
        """
        attempts = iterate_attempts(self._store.name)
        while True:
            next(attempts)
            if (head := snapshot.index) is None:
                raise OSError(f"{self._store.name} lost its index during the upload: run the command again")
            failure = None
            try:
                copied = self._publish_files(
                    snapshot, head, changed if snapshot.version == version else set()
                )
            except OSError as error:  # A newer version's writer may have deleted a staged file.
                failure = error
            latest = read_snapshot(self._store)
            if latest.version != snapshot.version:
                snapshot = commit_version(self._store, version, parent)
                continue
            if failure:
                raise failure
            is_sole_writer = _list_open_versions(snapshot) & set(head.history) <= {version}
            if is_sole_writer:
                for name in copied:
                    self._cache_checksum(latest, name, head.files[name])
            return _list_garbage(snapshot, head, is_sole_writer)

    def _publish_files(self, snapshot: Snapshot, head: ChecksumManifest, changed: set[str]) -> list[str]:
        """Make the stored files match `head`, and return those copied. `changed` are known to differ."""
        for name in sorted(snapshot.data_keys & set(head.removed)):
            self._store.delete_object(name)
        committed_versions = set(head.history)
        copied = []
        for name, checksum in head.files.items():
            keys = snapshot.staged_keys.get(checksum, ())
            key = next((key for key in keys if _get_version(key) in committed_versions), None)
            if name in changed and not key:
                raise OSError(f"{self._store.name} lost {name} during the upload: run the command again")
            if key and (name in changed or self._get_checksum(snapshot, name) != checksum):
                self._store.copy_object(key, name, snapshot.objects[key].size)
                copied.append(name)
        self._store.write_bytes(INDEX_KEY, head.model_dump_json().encode())
        return copied

    def _get_checksum(self, snapshot: Snapshot, key: str) -> str | None:
        """Return the SHA-256 of `key`, or None if it is missing. It is downloaded only if it has changed."""
        if key not in snapshot.objects:
            return None
        info, checksum = self._state.checksums.get(key, (None, None))
        if info != snapshot.objects[key]:
            try:
                checksum = self._store.compute_checksum(key)
            except FileNotFoundError:
                return None
            self._cache_checksum(snapshot, key, checksum)
        return checksum

    def _cache_checksum(self, snapshot: Snapshot, key: str, checksum: str) -> None:
        """Cache `checksum`, unless `key` could be overwritten within one tick of the store's clock."""
        info = snapshot.objects.get(key)
        if info and info.mtime_ns and info.mtime_ns < snapshot.latest_mtime_ns:
            self._state.checksums[key] = (info, checksum)


def _get_version(key: str) -> str:
    """Return the VERSION of a key `_wormi/VERSION.SUFFIX`."""
    return key.removeprefix(METADATA_PREFIX).partition(".")[0]


def _list_open_versions(snapshot: Snapshot) -> set[str]:
    """Return the versions whose writers have not finished."""
    return {_get_version(key) for key in snapshot.version_keys if key.endswith(".open")}


def _list_garbage(snapshot: Snapshot, head: ChecksumManifest, is_sole_writer: bool) -> list[str]:
    """Return the keys that no reader or writer needs once the final `head` of `snapshot` is published."""
    garbage = list_obsolete_ballot_keys(snapshot)
    garbage += [key for key in snapshot.objects if key.startswith(UNVERSIONED_STAGING_PREFIX)]
    committed_versions = set(head.history)
    required_checksums = set() if is_sole_writer else set(head.files.values())
    for key in snapshot.version_keys:
        version = _get_version(key)
        suffix = key.rpartition(".")[2]
        if version not in committed_versions:
            is_garbage = get_generation(version) <= get_generation(head.version)  # it can no longer win
        elif suffix == "index":
            is_garbage = version != head.version
        else:
            is_garbage = suffix != "open" and suffix not in required_checksums
        if is_garbage:
            garbage.append(key)
    return garbage
