"""HTTP downloads with checksum verification."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pooch

type ProgressCallback = Callable[[str, int, int], None]  # File name, completed count, total count.

TIMEOUT_SECONDS = 30.0


class Download(NamedTuple):
    """A file to download to the relative `path`. `sha256` is the digest after `convert` is applied."""

    url: str
    path: str
    sha256: str
    convert: Callable[[bytes], bytes] | None = None


def download_files(downloads: list[Download], directory: Path, progress: ProgressCallback | None) -> None:
    """Download and verify `downloads` in `directory`. Call `progress` before each file and at the end."""
    for index, download in enumerate(downloads):
        if progress:
            progress(download.path, index, len(downloads))
        _download_file(download, directory / download.path)
    if progress:
        progress(downloads[-1].path, len(downloads), len(downloads))


def _download_file(download: Download, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**16)(download.url, path, None)
    except OSError as error:
        raise OSError(f"Couldn't download {download.url}: {error}") from error
    if download.convert:
        try:
            path.write_bytes(download.convert(path.read_bytes()))
        except (SyntaxError, KeyError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"Couldn't convert {download.url} to {download.path}: {error!r}") from error
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    if digest != download.sha256:
        raise ValueError(
            f"{download.url} is corrupt or has changed: SHA-256 {digest}, expected {download.sha256}."
        )
