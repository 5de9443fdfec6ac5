"""Reads the lines of a UTF-8 file, which may be compressed."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path
from typing import IO

from wormi_ray.utils.errors import BadInput

MAX_BYTES = 2**30
MAX_LINE_LENGTH = 2**20
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_DECOMPRESSORS: dict[str, Callable[..., IO[str]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zstd": zstd.open,
}


def strip_compression_suffix(file: Path) -> Path:
    """Return `steps.csv` for `steps.csv.gz`, and any other `file` unchanged."""
    return file.with_suffix("") if file.suffix.lower() in _DECOMPRESSORS else file


def get_format_suffix(file: Path) -> str:
    """Return the lower-case suffix that names the format of `file`, under any compression."""
    return strip_compression_suffix(file).suffix.lower()


def check_size(byte_count: int, file: Path) -> None:
    """Raise BadInput if `byte_count`, the uncompressed size of `file`, exceeds MAX_BYTES."""
    if byte_count > MAX_BYTES:
        raise BadInput(
            f"{file} is larger than {MAX_BYTES >> 30} GiB uncompressed: split it, and import the directory"
        )


def read_lines(file: Path, max_line_length: int = MAX_LINE_LENGTH) -> Iterator[str]:
    """Yield the lines of `file`. Decompression stops at MAX_BYTES, or at a line past `max_line_length`."""
    check_size(file.stat().st_size, file)
    open_file = _DECOMPRESSORS.get(file.suffix.lower(), open)
    character_count = 0
    try:
        with open_file(file, "rt", encoding="utf-8", errors="surrogateescape") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(max_line_length + 1), ""), 1):
                character_count += len(line)
                check_size(character_count, file)
                if len(line) > max_line_length:
                    raise BadInput(f"{file}, line {number} is longer than {max_line_length:,} characters")
                if _NOT_UTF8.search(line):
                    raise BadInput(f"{file}, line {number} is not UTF-8: save the file in that encoding")
                yield line.removeprefix("\ufeff")
    except (EOFError, OSError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise BadInput(f"can't read {file}: {error}") from error
