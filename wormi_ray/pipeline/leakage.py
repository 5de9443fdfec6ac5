"""Tasks that a split shares with the training data."""

from collections.abc import Sequence
from pathlib import Path

from wormi_ray.config.recipe import Recipe
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.pipeline.datasets import EpisodesMetadata
from wormi_ray.pipeline.environments import get_checked_environment, list_training_tasks
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.utils.errors import BadInput

_OVERLAPPING_NAMES = ("known", "seen", "train", "training")
"""Split names that declare an overlap with the training data."""


def check_splits_are_held_out(recipe: Recipe, imported: Sequence[EpisodeDataset]) -> None:
    """Reject a split that shares a task with the domains or `imported`, unless declared as overlapping."""
    training_tasks = list_training_tasks(recipe)
    training_tasks.update(task for episodes in imported for task in episodes.list_tasks())
    for name in recipe.evaluation.splits:
        shared_tasks = training_tasks.intersection(
            get_checked_environment(recipe, recipe.get_split_args(name)).list_task_ids()
        )
        if shared_tasks and name not in (*recipe.evaluation.overlapping, *_OVERLAPPING_NAMES):
            raise BadInput(
                f"the split {name} shares {len(shared_tasks)} tasks with the training data, "
                f"such as {min(shared_tasks)}: use data with disjoint splits, "
                f"or if the overlap is intended, set evaluation.overlapping=[{name}]"
            )


def count_training_overlap(
    run: RunDirectory, split_tasks: Sequence[str], outcomes: Sequence[EpisodeResult]
) -> int:
    """Count the tasks of a split that occur in the episodes that `run` was built from.

    If the environment lists no `split_tasks`, a task id may be shared by many games. Then the evaluated
    `outcomes` are compared, by their task id and first observation.
    """
    directories = _list_training_directories(run)
    if split_tasks:
        training_tasks = set[str]()
        for directory in directories:
            training_tasks.update(EpisodesMetadata.load(directory / EPISODES_METADATA_FILE).task_ids)
            training_tasks.update(EpisodeDataset(directory).list_tasks())
        return len(training_tasks.intersection(split_tasks))
    start_keys = {
        (outcome.task_id, hash(outcome.observations[0])) for outcome in outcomes if outcome.observations
    }
    if not start_keys:
        return 0
    training_keys = {
        key for directory in directories for key in EpisodeDataset(directory).get_start_keys().values()
    }
    return len(start_keys & training_keys)


def _list_training_directories(run: RunDirectory) -> list[Path]:
    recipe = run.load_recipe()
    directories = [run.episodes / name for name in recipe.all_domains]
    directories += [
        world_model.episodes_directory for world_model in run.get_implanted_world_models().values()
    ]
    if getattr(recipe, "few_shot", None):
        directories.append(run.few_shot_episodes)
    return [directory for directory in directories if (directory / EPISODES_METADATA_FILE).exists()]
