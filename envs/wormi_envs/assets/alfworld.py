"""The official ALFWorld games."""

import re
import zipfile
from pathlib import Path

from wormi_envs import pins
from wormi_envs.assets.download import Download, ProgressCallback, download_files

GAME_FILE_PATTERN = re.compile(r"json_2\.1\.1/(?P<split>\w+)/[\w-]+/[\w-]+/(game\.tw-pddl|traj_data\.json)")


def has_games(directory: Path) -> bool:
    """Return whether `directory` has the pinned number of games in every split."""
    return all(_count_games(directory, split) >= count for split, count in pins.ALFWORLD_GAME_COUNTS.items())


def download_games(directory: Path, progress: ProgressCallback | None) -> None:
    """Download the release archives and extract their games into `directory`."""
    archives = [
        Download(f"{pins.ALFWORLD_RELEASES_URL}/{path}", Path(path).name, sha256)
        for path, sha256 in pins.ALFWORLD_ARCHIVE_DIGESTS.items()
    ]
    download_files(archives, directory, progress)
    for archive in archives:
        _extract_games(directory / archive.path, directory)
        (directory / archive.path).unlink()
    if not has_games(directory):
        raise ValueError(
            f"The archives at {pins.ALFWORLD_RELEASES_URL} lack some of the games: "
            f"expected {pins.ALFWORLD_GAME_COUNTS}."
        )


def _count_games(directory: Path, split: str) -> int:
    game_paths = directory.glob(f"json_2.1.1/{split}/*/*/game.tw-pddl")
    return sum(path.with_name("traj_data.json").is_file() for path in game_paths)


def _extract_games(archive_path: Path, directory: Path) -> None:
    """Extract only members that match `GAME_FILE_PATTERN`, so that no path can escape `directory`."""
    with zipfile.ZipFile(archive_path) as archive:
        for name in archive.namelist():
            match = GAME_FILE_PATTERN.fullmatch(name)
            if not match or match["split"] not in pins.ALFWORLD_GAME_COUNTS:
                continue
            # The game archive is extracted first. The trajectory archive also has tasks without a game.
            if name.endswith(".tw-pddl") or (directory / name).parent.is_dir():
                archive.extract(name, directory)
