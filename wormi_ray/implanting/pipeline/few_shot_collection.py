"""The job that collects a recipe's few-shot demonstrations."""

from pathlib import Path

from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.config.recipe import Recipe
from wormi_ray.implanting.config import FewShotConfig
from wormi_ray.pipeline.collect import CollectionJob
from wormi_ray.pipeline.environments import get_checked_environment


def create_few_shot_job(recipe: Recipe, few_shot: FewShotConfig, directory: Path) -> CollectionJob:
    """Return the job that writes the expert demonstrations of `few_shot` to `directory`, without noise."""
    environment = get_checked_environment(recipe, recipe.env.args | few_shot.env_args)
    environment.require_expert()
    seeds = environment.get_seeds(few_shot.first_seed, few_shot.episodes)
    fingerprint = compute_fingerprint(
        {"id": environment.id, "args": environment.args}, seeds.start, seeds.stop, environment.list_task_ids()
    )
    return CollectionJob(environment, seeds, 0, directory, fingerprint)
