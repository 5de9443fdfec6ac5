"""The stage that provides a run's episodes: collected on parallel workers, or copied from an import."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from wormi_ray.cluster.connection import connect
from wormi_ray.cluster.episode_tasks import run_episode_tasks, split_seeds
from wormi_ray.cluster.tasks import check_shared_paths
from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.config.recipe import DemonstrationsConfig, FrameDemonstrationsConfig, Recipe
from wormi_ray.data.dataset import EpisodeDataset, get_part_path
from wormi_ray.data.failures import find_failed_episodes
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.pipeline.datasets import (
    EpisodesMetadata,
    check_episodes_match_recipe,
    check_has_demonstrations,
)
from wormi_ray.pipeline.environments import get_checked_environment, get_split_environment
from wormi_ray.pipeline.fingerprints import compute_episodes_fingerprint, compute_file_checksums
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.rollout.frame_collection import collect_frame_shard
from wormi_ray.rollout.text_collection import collect_text_shard
from wormi_ray.storage.atomic import check_output_is_empty, create_atomically, replace_atomically
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.storage.paths import fetch_to_local_path
from wormi_ray.utils.errors import BadInput, prefix_errors
from wormi_ray.utils.progress import log_message

# Evaluation seeds count up from 0, and must not reproduce an initial state that a memory holds.
_FIRST_FRAME_SEED = 10**6
_SHARD_COLLECTORS = {"text": (collect_text_shard, 100), "frames": (collect_frame_shard, 1)}
"""For each modality, the function that collects a shard, and the number of episodes per Ray task."""


@dataclass(frozen=True)
class CollectionJob:
    """One expert episode for each of `seeds`, to be written to `directory`."""

    environment: EnvironmentFactory
    seeds: range
    noise: float
    directory: Path
    fingerprint: str = ""
    task_ids: Sequence[str] = ()

    def collect(self) -> None:
        """Collect the episodes on Ray workers, and replace `directory` atomically."""
        environment = replace(self.environment, success=None)  # the success rule applies only to evaluation
        shard_collector, shard_size = _SHARD_COLLECTORS[environment.get_modality()]
        with replace_atomically(self.directory) as staging_path:
            staging_path.mkdir()
            check_shared_paths(staging_path)

            def get_shard_path(seed: int) -> Path:
                return get_part_path(staging_path, seed - self.seeds.start)

            job = partial(shard_collector, noise=self.noise, get_shard_path=get_shard_path)
            _, faults = run_episode_tasks(
                f"Collecting {self.directory.name}", job, environment, split_seeds(self.seeds, shard_size)
            )
            for seed in faults:
                get_shard_path(seed).unlink(missing_ok=True)
            metadata = EpisodesMetadata(
                fingerprint=self.fingerprint, lost=faults, task_ids=list(self.task_ids)
            )
            metadata.save(staging_path / EPISODES_METADATA_FILE)


@dataclass(frozen=True)
class CopyJob:
    """Imported episodes to be copied to `directory`, so that the run contains all of its training data."""

    episodes: EpisodeDataset
    episode_ids: Sequence[Any]
    directory: Path
    fingerprint: str

    def collect(self) -> None:
        """Copy the episodes with `episode_ids`, and replace `directory` atomically."""
        log_message(f"Copying {len(self.episode_ids)} episodes from {self.episodes.path}")
        with replace_atomically(self.directory) as staging_path:
            VersionedMetadata(fingerprint=self.fingerprint).save(staging_path / EPISODES_METADATA_FILE)
            self.episodes.copy_episodes(self.episode_ids, staging_path)


def list_episode_jobs(run: RunDirectory, recipe: Recipe) -> list[CollectionJob | CopyJob]:
    """Return the jobs that write the training and held-out episodes of each domain of `recipe` to `run`."""
    jobs: list[CollectionJob | CopyJob] = []
    held_out_count = recipe.held_out_episode_count
    for domain in recipe.domains:
        environment = get_checked_environment(recipe, recipe.get_domain_args(domain))
        environment.require_expert()
        # An episode's id is its seed. Disjoint seed ranges let all domains be read as one table.
        first_seed = zlib.crc32(f"{recipe.seed} {domain}".encode()) * 10**6
        seeds = environment.get_seeds(first_seed, recipe.demonstrations.episodes)
        task_ids = environment.list_task_ids()
        fingerprint = compute_episodes_fingerprint(recipe, domain, task_ids)
        noise = recipe.demonstrations.noise
        jobs.append(CollectionJob(environment, seeds, noise, run.episodes / domain, fingerprint, task_ids))
        if held_out_count:
            held_out_seeds = range(seeds.stop, seeds.stop + held_out_count)
            held_out_fingerprint = compute_fingerprint(fingerprint, held_out_count)
            jobs.append(
                CollectionJob(environment, held_out_seeds, noise, run.held_out / domain, held_out_fingerprint)
            )
    for name, location in recipe.imported.items():
        jobs += _list_copy_jobs(run, recipe, name, location, held_out_count)
    return jobs


def _has_copy(run: RunDirectory, name: str, held_out_count: int) -> bool:
    """Return whether `run` holds the imported domain `name`, with `held_out_count` episodes held out."""
    held_out_directory = run.held_out / name
    stored_count = (
        len(EpisodeDataset(held_out_directory).get_episode_ids()) if held_out_directory.exists() else 0
    )
    return (run.episodes / name).exists() and held_out_count in (0, stored_count)


def _list_copy_jobs(
    run: RunDirectory, recipe: Recipe, name: str, location: str, held_out_count: int
) -> list[CopyJob]:
    try:
        path = fetch_to_local_path(location).resolve()
    except (BadInput, OSError) as error:
        # The stored recipe has no credentials, and must still resume.
        if not (_has_copy(run, name, held_out_count) and run.load_recipe().imported.get(name) == location):
            raise
        log_message(f"{location} can't be read ({error}), so {name} keeps the run's copy")
        return []
    if path.is_relative_to(run.directory):
        raise BadInput(f"imported.{name}: {path} is inside the run, which would overwrite it")
    if not path.exists():
        if _has_copy(run, name, held_out_count):
            log_message(f"{path} no longer exists, so {name} keeps the run's copy")
            return []
        raise BadInput(
            f"imported.{name}: {path} does not exist. `wormi import SOURCE --out {path}` creates it"
        )
    with prefix_errors(f"imported.{name}"):
        check_episodes_match_recipe(EpisodeDataset(path), recipe)
        if recipe.observes == "frames" and recipe.evaluation.splits:
            actions = FrameDataset(path).load_sorted_steps().expert_action
            for split in recipe.evaluation.splits:
                get_split_environment(recipe, split).conform_actions(actions)
    episodes = FrameDataset(path) if recipe.observes == "frames" else EpisodeDataset(path)
    episode_ids = episodes.get_episode_ids()
    fingerprint = compute_fingerprint(compute_file_checksums(episodes.files), held_out_count)
    if recipe.observes == "text" and (failed_ids := find_failed_episodes(episodes)):
        if len(failed_ids) == len(episode_ids):
            check_has_demonstrations(episodes)
        fingerprint = compute_fingerprint(fingerprint, sorted(failed_ids))
    training_count = len(episode_ids) - held_out_count
    if training_count <= 0:
        raise BadInput(
            f"{path} has {len(episode_ids)} episodes, and prediction.episodes would hold out "
            f"{held_out_count}: expected at least one left for training"
        )
    ids_by_directory = {
        run.episodes: episode_ids[:training_count],
        run.held_out: episode_ids[training_count:],
    }
    return [
        CopyJob(episodes, ids, directory / name, fingerprint)
        for directory, ids in ids_by_directory.items()
        if ids
    ]


def collect_episodes(
    environment: EnvironmentFactory,
    output_directory: Path,
    episode_count: int | None,
    first_seed: int | None,
    noise: float | None,
) -> None:
    """Collect expert episodes of `environment` into `output_directory`, which must be new or empty.

    `episode_count`, `first_seed` and `noise` take the default of the environment's modality if None.
    """
    check_output_is_empty(output_directory)
    environment.require_expert()
    has_frames = environment.get_modality() == "frames"
    defaults = FrameDemonstrationsConfig() if has_frames else DemonstrationsConfig()
    if first_seed is None:
        first_seed = _FIRST_FRAME_SEED if has_frames else 0
    seeds = environment.get_seeds(first_seed, episode_count or defaults.episodes)
    with create_atomically(output_directory) as staging_path, connect():
        CollectionJob(environment, seeds, defaults.noise if noise is None else noise, staging_path).collect()
