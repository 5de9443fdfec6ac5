"""The objects below a URI, through pyarrow, with no secret in any error."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from pyarrow import ArrowException, fs

from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.uris import Uri

_CHUNK_BYTES = 2**24
_MAX_SERVER_COPY_BYTES = 5 * 2**30  # the limit of S3's CopyObject


class ObjectInfo(NamedTuple):
    """An object's size in bytes, and its modification time if the store reports one."""

    size: int
    mtime_ns: int | None


class ObjectStore:
    """Keys are POSIX paths relative to the URI. Reading a missing key raises FileNotFoundError."""

    def __init__(self, uri: str, name: str) -> None:
        """Open `uri`, which messages call `name`."""
        self.name = name
        self._uri = Uri.parse(uri)
        if self._uri.is_ambiguous:
            raise BadInput(
                f"the {self._uri.scheme} URI has an @ in its password or its path: write that @ as %40"
            )
        try:
            self._filesystem, root = fs.FileSystem.from_uri(self._uri.encode_userinfo().format())
        except (ArrowException, ImportError, OSError, ValueError) as error:
            raise BadInput(f"{name} can't be opened: {self._uri.redact_message(str(error))}") from None
        self._root = root.rstrip("/")
        self._created_directories: set[str] = set()

    def is_file(self) -> bool:
        """Return whether the URI itself names an object."""
        with self._redact_errors():
            return self._filesystem.get_file_info(self._root).is_file

    def list_objects(self) -> dict[str, ObjectInfo]:
        """Return every object at any depth, by key."""
        with self._redact_errors():
            selector = fs.FileSelector(self._root, allow_not_found=True, recursive=True)
            return {
                info.path.removeprefix(f"{self._root}/"): ObjectInfo(info.size, info.mtime_ns)
                for info in self._filesystem.get_file_info(selector)
                if info.is_file
            }

    def read_bytes(self, key: str) -> bytes:
        """Return the content of `key`."""
        with self._open_input(key) as source:
            return source.read()

    def write_bytes(self, key: str, content: bytes = b"") -> None:
        """Create or overwrite `key`."""
        with self._open_output(key) as target:
            target.write(content)

    def compute_checksum(self, key: str) -> str:
        """Return the SHA-256 of `key`, which is downloaded for that."""
        with self._open_input(key) as source:
            return _transfer(source, None)

    def download_file(self, key: str, file: Path) -> str:
        """Write `key` to `file`, and return the SHA-256 of the bytes written."""
        with self._open_input(key) as source, file.open("wb") as target:
            return _transfer(source, target)

    def upload_file(self, file: Path, key: str) -> str:
        """Write `file` to `key`, and return the SHA-256 of the bytes written."""
        with file.open("rb") as source, self._open_output(key) as target:
            return _transfer(source, target)

    def copy_object(self, source_key: str, target_key: str, size: int) -> None:
        """Copy an object of `size` bytes, on the server if the size allows."""
        if size > _MAX_SERVER_COPY_BYTES:
            with self._open_input(source_key) as source, self._open_output(target_key) as target:
                _transfer(source, target)
        else:
            with self._redact_errors():
                self._filesystem.copy_file(f"{self._root}/{source_key}", self._create_parent(target_key))

    def delete_object(self, key: str) -> None:
        """Delete `key` if it exists."""
        with suppress(FileNotFoundError), self._redact_errors():
            self._filesystem.delete_file(f"{self._root}/{key}")

    # By default pyarrow would compress or decompress a key that ends in, for example, `.gz`.
    @contextmanager
    def _open_input(self, key: str) -> Iterator[IO[bytes]]:
        with self._redact_errors(), self._filesystem.open_input_stream(f"{self._root}/{key}", None) as stream:
            yield stream

    @contextmanager
    def _open_output(self, key: str) -> Iterator[IO[bytes]]:
        with (
            self._redact_errors(),
            self._filesystem.open_output_stream(self._create_parent(key), None) as stream,
        ):
            yield stream

    def _create_parent(self, key: str) -> str:
        """Create the directory of `key`, and return the full path of `key`."""
        path = f"{self._root}/{key}"
        if (parent := str(PurePosixPath(path).parent)) not in self._created_directories:
            self._filesystem.create_dir(parent)
            self._created_directories.add(parent)
        return path

    @contextmanager
    def _redact_errors(self) -> Iterator[None]:
        """Replace pyarrow's errors, unchained so that no traceback shows their original text."""
        try:
            yield
        except (ArrowException, OSError) as error:
            error_type = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise error_type(f"{self.name}: {self._uri.redact_message(str(error))}") from None


def _transfer(source: IO[bytes], target: IO[bytes] | None) -> str:
    """Read `source` to its end, write it to `target` if there is one, and return its SHA-256."""
    digest = hashlib.sha256()
    while chunk := source.read(_CHUNK_BYTES):
        digest.update(chunk)
        if target is not None:
            target.write(chunk)
    return digest.hexdigest()
