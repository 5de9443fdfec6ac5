"""Games on disk: the official dataset, any directory of games, or one file."""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated

from pydantic import AliasPath, BaseModel, Field

from wormi_envs.alfworld.game_file import GameFile
from wormi_envs.alfworld.location_prior import LocationPrior
from wormi_envs.alfworld.splits import PLANS_BY_SPLIT, TRAINING_SPLITS, GameFilter
from wormi_envs.alfworld.state import State
from wormi_envs.assets.directories import get_default_directory
from wormi_envs.validation import FailFastList, open_json

PRIOR_GAME_COUNT = 300

_SPLIT_DIRECTORIES = ("train", "valid_seen", "valid_unseen")
_TASK_DIRECTORY_PATTERN = re.compile(r"(?P<task>[a-z_]+)-(?P<item>\w+)-\w+-\w+-(?P<plan>\d+)")
_TASK_TYPE_BY_ALFRED_NAME = {
    "pick_and_place_simple": "pick",
    "pick_two_obj_and_place": "pick_two",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "look_at_obj_in_light": "look",
}


class _Annotation(BaseModel):
    """One crowdsourced instruction."""

    task_desc: Annotated[str, Field(pattern=r"\S")]


class _Trajectory(BaseModel):
    """The part of `traj_data.json` that is read."""

    annotations: FailFastList[_Annotation] = Field(
        validation_alias=AliasPath("turk_annotations", "anns"), min_length=1
    )


@dataclass(frozen=True)
class GameEntry:
    """The metadata of a game file."""

    path: Path
    task_id: str
    task_type: str | None  # None for the ALFRED tasks that ALFWorld excludes.
    plan: int | None  # None unless the directory name has the official format.

    @classmethod
    def from_path(cls, path: Path) -> GameEntry:
        """Parse the metadata from the directory names of `path`, or else read it from the file."""
        for depth in (2, 3):
            if len(path.parts) > depth and (match := _TASK_DIRECTORY_PATTERN.fullmatch(path.parts[-depth])):
                task_type = (
                    None if "Sliced" in match["item"] else _TASK_TYPE_BY_ALFRED_NAME.get(match["task"])
                )
                return cls(path, "/".join(path.parts[-depth:-1]), task_type, int(match["plan"]))
        task_id = f"{path.parent.name}/{path.stem}"
        return cls(path, task_id, GameFile.read(path, task_id).task.type, None)

    def read(self) -> GameFile:
        return GameFile.read(self.path, self.task_id)


class GameDataset:
    """The games under `path` that match `game_filter`."""

    def __init__(self, path: Path, game_filter: GameFilter) -> None:
        path = path.expanduser().absolute()
        if not path.exists():
            raise FileNotFoundError(f"No ALFWorld games at {path}: there is no such file or directory")
        self._root = _find_data_root(path)
        directories = [path]
        if self._root:
            split = game_filter.split or "train"
            game_filter = replace(game_filter, split=split)
            directories = [
                self._root / name
                for name in _SPLIT_DIRECTORIES
                if name.startswith("train" if split in TRAINING_SPLITS else split)
            ]
        self.entries = _select_entries(directories, game_filter)
        if not self.entries:
            raise game_filter.create_no_match_error(
                f"{path} (a game's floor plan is read from its task directory's name)"
            )
        self.task_ids: list[str] | None = [entry.task_id for entry in self.entries]

    def load_game(self, episode_index: int) -> GameFile:
        """Read the game of `episode_index`, cycling through the entries."""
        return self.entries[episode_index % len(self.entries)].read()

    def get_location_prior(self) -> LocationPrior:
        """Return the prior fitted to the training games, or the default prior if there is no data root."""
        return _fit_location_prior(self._root / "train") if self._root else LocationPrior()


def find_official_directory() -> Path:
    """Return the directory of the official games, or raise FileNotFoundError."""
    directory = get_default_directory("alfworld")
    if _find_data_root(directory) is None:
        raise FileNotFoundError(
            f"No official ALFWorld games in {directory}: run `wormi fetch alfworld`, or set ALFWORLD_DATA"
        )
    return directory


def read_human_instructions(game_path: Path) -> list[str]:
    """Read ALFRED's crowdsourced instructions from the `traj_data.json` beside `game_path`."""
    file = game_path.with_name("traj_data.json")
    if not file.exists():
        raise ValueError(f"instructions=human needs the turk_annotations of {file}: there is no such file")
    with open_json(file, _Trajectory, "a source of human instructions") as trajectory:
        return [" ".join(annotation.task_desc.split()) for annotation in trajectory.annotations]


def _find_data_root(path: Path) -> Path | None:
    for root in (path / "json_2.1.1", path):
        if any((root / split).is_dir() for split in _SPLIT_DIRECTORIES):
            return root
    return None


def _select_entries(paths: list[Path], game_filter: GameFilter) -> list[GameEntry]:
    """List the matching entries in a fixed pseudorandom order, so that any prefix is an unbiased sample."""
    entries = [
        entry
        for entry in chain.from_iterable(map(_list_entries, paths))
        if entry.task_type in game_filter.tasks
        and game_filter.matches_plan(entry.plan)
        and (game_filter.split not in TRAINING_SPLITS or entry.plan in PLANS_BY_SPLIT[game_filter.split])
    ]
    return sorted(entries, key=lambda entry: (hashlib.sha256(entry.task_id.encode()).digest(), entry.path))


def _list_entries(path: Path) -> list[GameEntry]:
    if path.name in _SPLIT_DIRECTORIES and path.is_dir():
        return _list_split_entries(path, path.stat().st_mtime_ns)
    return list(map(GameEntry.from_path, _find_game_files(path)))


@cache
def _list_split_entries(directory: Path, mtime_ns: int) -> list[GameEntry]:
    """List a split's entries, cached because a run creates hundreds of environments.

    Each would otherwise walk thousands of directories. `mtime_ns` is only part of the cache key.
    """
    return list(map(GameEntry.from_path, _find_game_files(directory)))


def _find_game_files(path: Path) -> list[Path]:
    if path.exists() and not path.is_dir():
        return [path]
    files = []
    for directory, subdirectories, names in os.walk(path, followlinks=True):
        # Constructing a Path here would double the time of the walk.
        is_symlink = os.path.islink(directory) and directory != str(path)  # noqa: PTH114
        if is_symlink and any(map(Path(directory).samefile, Path(directory).parents)):
            # A symlink to an ancestor would list the same games repeatedly.
            subdirectories.clear()
        else:
            files += [Path(directory, name) for name in names if name.endswith(".tw-pddl")]
    return files


@cache
def _fit_location_prior(train_directory: Path) -> LocationPrior:
    entries = _select_entries([train_directory], GameFilter("fit"))[:PRIOR_GAME_COUNT]
    return LocationPrior(State(entry.read().facts) for entry in entries)
