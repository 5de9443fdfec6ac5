"""The episodes that each world model is built from."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from wormi_ray.config.recipe import Recipe
from wormi_ray.data.dataset import EpisodeDataset, get_part_path, has_instruction_column
from wormi_ray.data.failures import find_failed_episodes
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message


class EpisodesMetadata(VersionedMetadata):
    """The metadata file of a directory of episodes in a run."""

    schedule: dict[str, Any] = {}
    """The overrides of `world_models.implanting` that were passed to `wormi implant`."""
    extends: str | None = None
    """The fingerprint of the domain's episodes, if this dataset extends them."""
    own_adapter: bool = False
    """Whether the user supplied the adapter weights, which are then never trained."""
    lost: dict[int, str] = {}
    """The cause of each simulator failure during collection, by seed."""
    task_ids: list[str] = []
    """The tasks of the environment that the episodes were collected in, if it lists them."""


@dataclass(frozen=True)
class WorldModelDataset:
    """The episodes of one world model, and the user's `adapter` if one replaces training."""

    directory: Path
    metadata: EpisodesMetadata
    implanted: bool
    adapter: Path | None = None

    def copy_implanted_episodes(
        self, world_model: WorldModelDirectory, earlier_files: Sequence[Path] = ()
    ) -> None:
        """Copy `earlier_files` and then these episodes into `world_model`, if it is implanted."""
        if self.implanted:
            self.metadata.save(world_model.episodes_directory / EPISODES_METADATA_FILE)
            for index, file in enumerate([*earlier_files, *EpisodeDataset(self.directory).files]):
                shutil.copyfile(file, get_part_path(world_model.episodes_directory, index))


def list_datasets(run: RunDirectory, recipe: Recipe) -> dict[str, WorldModelDataset]:
    """Return, by name, the datasets of the domains that aren't removed and of implants that have episodes."""
    implanted = {name: model.episodes_directory for name, model in run.get_implanted_world_models().items()}
    removed = run.get_removed_domains()
    domains = {name: run.episodes / name for name in recipe.world_model_names if name not in removed}
    return {
        name: WorldModelDataset(
            directory, EpisodesMetadata.load(directory / EPISODES_METADATA_FILE), name in implanted
        )
        for name, directory in (domains | implanted).items()
        if name not in implanted or directory.exists()
    }


def check_has_demonstrations(episodes: EpisodeDataset, is_expert: bool = False) -> None:
    """Reject text `episodes` that have all failed, and report how many are left out if some have.

    With `is_expert`, they come from the expert that the recipe names. If the step limit truncates every one
    of those, the limit is at fault and not the commands, so they are accepted.
    """
    episode_count = len(episodes.get_episode_ids())
    failed_count = len(find_failed_episodes(episodes))
    if failed_count == episode_count:
        if is_expert and not pc.any(episodes.read_columns(["terminated"])["terminated"]).as_py():
            log_message(f"The step limit truncated every expert episode in {episodes.path}: all are cloned")
            return
        raise BadInput(
            f"all {episode_count} episodes in {episodes.path} failed, by their won, reward, terminated and "
            "truncated columns: expected at least one successful demonstration to learn from"
        )
    if failed_count:
        log_message(
            f"{failed_count} of the {episode_count} episodes in {episodes.path} failed, and are not cloned"
        )
    elif (
        episodes.summarize()["mean_return"] == 0 and not pc.any(episodes.read_columns(["won"])["won"]).as_py()
    ):
        log_message(
            f"{episodes.path} has no rewards, so every episode is cloned. A column won marks failures"
        )


def check_episodes_match_recipe(episodes: EpisodeDataset, recipe: Recipe) -> None:
    """Reject `episodes` that are invalid, or whose environment or modality is not that of `recipe`."""
    episodes.validate()
    if has_instruction_column(episodes.path):
        raise BadInput(
            f"{episodes.path} has a column instruction, which only `wormi import` reads: import it"
        )
    if recipe.env.id and (other_ids := episodes.get_env_ids() - {EnvironmentFactory(recipe.env.id).name}):
        raise BadInput(
            f"{episodes.path} has episodes of {min(other_ids)}, but this run plays {recipe.env.id}"
        )
    if bool(episodes.frame_shape) != (recipe.observes == "frames"):
        raise BadInput(
            f"{episodes.path} has {episodes.schema_description}, "
            f"but this run's world models read {recipe.observes}"
        )
