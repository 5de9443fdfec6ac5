"""SuperTuxKart's data directory: tracks, karts and textures."""

import tarfile
from pathlib import Path

from wormi_envs import pins
from wormi_envs.assets.download import Download, ProgressCallback, download_files

_VERSION_FILE = "data/supertuxkart.1.5"


def has_tracks(directory: Path) -> bool:
    """Return whether `directory` has the data of SuperTuxKart 1.5."""
    return (directory / _VERSION_FILE).exists()


def download_tracks(directory: Path, progress: ProgressCallback | None) -> None:
    """Download the source archive and extract its `data/` into `directory`."""
    download = Download(pins.SUPERTUXKART_URL, "source.tar.gz", pins.SUPERTUXKART_DIGEST)
    download_files([download], directory, progress)
    with tarfile.open(directory / download.path) as archive:
        for member in archive:
            member.name = member.name.partition("/")[2]
            if member.name.startswith("data/"):
                archive.extract(member, directory, filter="data")
    (directory / download.path).unlink()
    if not has_tracks(directory):
        raise ValueError(f"The archive at {download.url} lacks the game's data: expected {_VERSION_FILE}.")
