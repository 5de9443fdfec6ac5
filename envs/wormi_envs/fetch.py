"""Installation of a public dataset: verified in a staging directory, then merged with the existing files."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from wormi_envs.assets import alfworld, supertuxkart, virtualhome
from wormi_envs.assets.directories import get_default_directory
from wormi_envs.assets.download import ProgressCallback

# The completeness check and the download function of each dataset.
_DATASETS = {
    "alfworld": (alfworld.has_games, alfworld.download_games),
    "virtualhome": (virtualhome.has_scenes, virtualhome.download_scenes),
    "supertuxkart": (supertuxkart.has_tracks, supertuxkart.download_tracks),
}


def fetch(name: str, folder: Path | None = None, progress: ProgressCallback | None = None) -> Path:
    """Add the missing files of dataset `name` to `folder` or its default directory, and return the path.

    Existing files are never replaced. `progress` receives a file name, the completed count and the total.
    Raises OSError if a download fails, and ValueError if its content doesn't match the pinned digest.
    """
    default_directory = get_default_directory(name)
    directory = Path(folder or default_directory).expanduser()
    is_complete, download_dataset = _DATASETS[name]
    if is_complete(directory):
        return directory

    directory.mkdir(parents=True, exist_ok=True)
    staging_directory = directory / ".fetching"  # On the same file system, so that a move is a rename.
    with FileLock(directory / ".fetching.lock"):
        shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process may have left it.
        try:
            if not is_complete(directory):  # The previous lock holder may have completed it.
                download_dataset(staging_directory, progress)
                _move_missing_files(staging_directory, directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return directory


def _move_missing_files(source: Path, target: Path) -> None:
    """Move whole files or directories by atomic renames, so that an interruption leaves no partial file."""
    if not os.path.lexists(target):
        source.rename(target)
    elif source.is_dir():
        for entry in list(source.iterdir()):
            _move_missing_files(entry, target / entry.name)
