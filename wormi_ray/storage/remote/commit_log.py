"""Agree on the current version of a directory, in a store with no rename, lock or conditional write.

The protocol is Disk Paxos with one disk. It needs only that a listing shows every completed write.

    _wormi_index.json                     a copy of the current version's index
    _wormi/VERSION.index                  a version's index, written before the version is proposed
    _wormi/ballot-NUMBER-WRITER.claim     empty: the writer is about to commit under this ballot
    _wormi/ballot-NUMBER-WRITER.VERSION   empty: the commit

The head is the version committed under the highest ballot. A writer claims a ballot and only then reads the
head. It commits its own version if the head is that version's parent, and otherwise the head again. So once a
listing shows no claim above the head, every later head descends from it: the head is final. A killed writer
blocks nobody, because the next writer claims a higher ballot.
"""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError

from wormi_ray.storage.metadata import VersionedMetadata, check_version
from wormi_ray.storage.remote.object_store import ObjectInfo, ObjectStore

# Parquet readers skip names that start with an underscore.
INDEX_KEY = "_wormi_index.json"
METADATA_PREFIX = "_wormi/"
UNVERSIONED_STAGING_PREFIX = "_wormi_waiting/"
"""Where a directory whose index has no `history` may have committed files, named by checksum."""
_BALLOT_PREFIX = f"{METADATA_PREFIX}ballot-"
_VERSION_KEY = re.compile(rf"{METADATA_PREFIX}\d+-\w+\.\w+")
_MAX_ATTEMPTS = 20
_MAX_BACKOFF_SECONDS = 2


class ChecksumManifest(VersionedMetadata):
    """One version of a directory."""

    files: dict[str, str] = {}
    """The SHA-256 of each file, by relative path."""
    ours: bool = True
    """False if another program wrote the directory. A file's size and time then replace its checksum."""
    history: list[str] = []
    """The ids of this version's ancestors, oldest first, and then its own."""
    removed: list[str] = []
    """The files of ancestors that may still have to be deleted from the store."""

    @property
    def lineage(self) -> list[str]:
        """Return `history`. An index without one gets an id of generation 0, derived from `files`."""
        if self.history:
            return self.history
        digest = hashlib.sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()
        return [f"{0:08}-{digest[:16]}"]

    @property
    def version(self) -> str:
        """Return this version's id."""
        return self.lineage[-1]


@dataclass(frozen=True)
class Snapshot:
    """One listing of a store, and the head that it shows."""

    objects: dict[str, ObjectInfo]
    version: str | None
    """The head's id, or None if nothing is committed."""
    index: ChecksumManifest | None
    """The head's index, or None if it is missing or damaged."""
    is_published: bool
    """Whether `INDEX_KEY` holds the head's index, which implies that the head is final."""

    @cached_property
    def data_keys(self) -> set[str]:
        """Return the keys of the directory's own files."""
        prefixes = (METADATA_PREFIX, UNVERSIONED_STAGING_PREFIX)
        return {key for key in self.objects if key != INDEX_KEY and not key.startswith(prefixes)}

    @cached_property
    def version_keys(self) -> list[str]:
        """Return the keys `_wormi/VERSION.SUFFIX`, the latest generation first."""
        return sorted(filter(_VERSION_KEY.fullmatch, self.objects), reverse=True)

    @cached_property
    def staged_keys(self) -> dict[str, list[str]]:
        """Return the keys of staged files by checksum, the latest generation first."""
        keys: dict[str, list[str]] = {}
        unversioned_keys = [key for key in self.objects if key.startswith(UNVERSIONED_STAGING_PREFIX)]
        for key in [*self.version_keys, *unversioned_keys]:
            keys.setdefault(re.split(r"[./]", key)[-1], []).append(key)
        return keys

    @cached_property
    def latest_mtime_ns(self) -> int:
        """Return a lower bound on the store's clock at the time of the listing."""
        return max((info.mtime_ns or 0 for info in self.objects.values()), default=0)

    @property
    def is_final(self) -> bool:
        """Return whether no ballot above the head's is claimed."""
        ballots = _list_ballots(self.objects)
        return not ballots or ballots[max(ballots)] is not None


def create_version_id(parent: str | None) -> str:
    """Return a unique `GENERATION-RANDOM` id for a child of the version `parent`."""
    return f"{get_generation(parent) + 1 if parent else 1:08}-{secrets.token_hex(8)}"


def get_generation(version: str) -> int:
    """Return the number of commits that lead to `version`."""
    return int(version.partition("-")[0])


def iterate_attempts(name: str) -> Iterator[int]:
    """Yield attempt numbers with a random backoff between them, then raise OSError for the store `name`."""
    for attempt in range(_MAX_ATTEMPTS):
        if attempt > 1:
            time.sleep(secrets.SystemRandom().uniform(0, min(0.02 * 2**attempt, _MAX_BACKOFF_SECONDS)))
        yield attempt
    raise OSError(f"{name} changed during each of {_MAX_ATTEMPTS} attempts: run the command again")


def read_snapshot(store: ObjectStore) -> Snapshot:
    """List `store`, and read its head's index."""
    previous_version = None
    attempts = iterate_attempts(store.name)
    while True:
        attempt = next(attempts)
        objects = store.list_objects()
        published = _read_index(store, INDEX_KEY) if INDEX_KEY in objects else None
        commits = {ballot: version for ballot, version in _list_ballots(objects).items() if version}
        version = commits[max(commits)] if commits else None
        if version is None or (published and published.version == version):
            index = published
        else:
            index = _read_index(store, f"{METADATA_PREFIX}{version}.index")
        # Either the index is missing, or a writer replaced the head after the listing.
        if index is None and objects and (attempt == 0 or version != previous_version):
            previous_version = version
            continue
        # An index without `history` was written outside this log. Unless it is an ancestor, it is newer.
        if published and not published.history and not (index and published.version in index.lineage):
            index = published
        return Snapshot(
            objects, index.version if index else version, index, bool(index) and index == published
        )


def commit_version(store: ObjectStore, version: str, parent: str | None) -> Snapshot:
    """Propose `version` as the successor of `parent`, and return a snapshot whose head is final.

    The proposal succeeded if `version` is in that head's history. Otherwise it never will.
    """
    snapshot = read_snapshot(store)
    attempts = iterate_attempts(store.name)
    while snapshot.version == parent or not snapshot.is_final:
        next(attempts)
        highest_ballot = max(_list_ballots(snapshot.objects), default="0")
        ballot = f"{int(highest_ballot.partition('-')[0]) + 1:010}-{secrets.token_hex(8)}"
        store.write_bytes(f"{_BALLOT_PREFIX}{ballot}.claim")
        head = read_snapshot(store).version
        if head is None and parent is not None:
            raise OSError(f"{store.name} was deleted during the upload: run the command again")
        store.write_bytes(f"{_BALLOT_PREFIX}{ballot}.{version if head == parent else head}")
        snapshot = read_snapshot(store)
    return snapshot


def list_obsolete_ballot_keys(snapshot: Snapshot) -> list[str]:
    """Return the keys of all ballots but the commit of the head of `snapshot`, which must be final."""
    ballots = _list_ballots(snapshot.objects)
    current_key = f"{_BALLOT_PREFIX}{max(ballots)}.{ballots[max(ballots)]}" if ballots else None
    return [key for key in snapshot.objects if key.startswith(_BALLOT_PREFIX) and key != current_key]


def _list_ballots(objects: dict[str, ObjectInfo]) -> dict[str, str | None]:
    """Return the version committed under each ballot, or None for a ballot that is only claimed."""
    ballots: dict[str, str | None] = {}
    for key in objects:
        if key.startswith(_BALLOT_PREFIX):
            ballot, _, suffix = key.removeprefix(_BALLOT_PREFIX).partition(".")
            ballots[ballot] = ballots.get(ballot) if suffix == "claim" else suffix
    return ballots


def _read_index(store: ObjectStore, key: str) -> ChecksumManifest | None:
    """Return the index at `key`, or None if it is missing or damaged."""
    try:
        content = store.read_bytes(key)
        check_version(VersionedMetadata.model_validate_json(content).format_version, f"{store.name}/{key}")
        return ChecksumManifest.model_validate_json(content)
    except FileNotFoundError, ValidationError:
        return None
