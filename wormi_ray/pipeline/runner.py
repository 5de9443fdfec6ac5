"""The stages of `wormi run`, in order. Input is validated before any stage starts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wormi_ray.cluster.resources import ResourceAllocator, open_allocator
from wormi_ray.cluster.tasks import check_shared_paths
from wormi_ray.config.recipe import Recipe
from wormi_ray.pipeline.collect import CollectionJob, CopyJob, list_episode_jobs
from wormi_ray.pipeline.datasets import EpisodesMetadata
from wormi_ray.pipeline.environments import get_checked_environment
from wormi_ray.pipeline.evaluate import evaluate_splits
from wormi_ray.pipeline.leakage import check_splits_are_held_out
from wormi_ray.pipeline.method import Method, get_method
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.storage.atomic import create_scratch_directory, write_text
from wormi_ray.storage.metadata import is_current
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message


def run_recipe(run: RunDirectory, recipe: Recipe, restored_domains: Sequence[str] = ()) -> dict[str, Any]:
    """Bring `run` up to date with `recipe`, and return its metrics by split.

    Removed domains stay removed, except for `restored_domains`.
    """
    _check_removed_domains(run, recipe, restored_domains)
    episode_jobs = list_checked_episode_jobs(run, recipe)
    method = get_method(run, recipe)
    method.check_recipe(
        [get_checked_environment(recipe, recipe.get_split_args(split)) for split in recipe.evaluation.splits]
    )
    with open_allocator(recipe.device, recipe.resources) as allocator:
        if recipe.placement == "actors":  # fail before training if the cluster can't place the actors
            with allocator.reserve_bundles(
                len({*recipe.world_model_names, *run.get_implanted_world_models()})
            ):
                pass
        with run.lock_for_writing():
            for file in run.summary_files:  # they are regenerated from the artifacts
                file.unlink(missing_ok=True)
            run.restore_domains(restored_domains)
            build_library(method, allocator, episode_jobs)
            with create_scratch_directory(run.directory) as cache:
                method.build_agent(allocator, cache)
            evaluations = evaluate_splits(method, allocator, run.evaluations)
            metrics = {name: evaluation.compute_metrics() for name, evaluation in evaluations.items()}
            write_text(run.metrics_file, json.dumps(metrics, indent=2))
            write_text(run.report_file, method.render_report(allocator, evaluations))
            return metrics


def list_checked_episode_jobs(run: RunDirectory, recipe: Recipe) -> list[CollectionJob | CopyJob]:
    """Return every episode job of `recipe`, after checking its splits and the implants of `run`."""
    jobs = list_episode_jobs(run, recipe)
    check_splits_are_held_out(recipe, [job.episodes for job in jobs if isinstance(job, CopyJob)])
    _check_extended_domains(run, {job.directory: job.fingerprint for job in jobs})
    method = get_method(run, recipe)
    method.check_implants()
    return [*jobs, *method.list_extra_collections()]


def build_library(
    method: Method, allocator: ResourceAllocator, episode_jobs: Sequence[CollectionJob | CopyJob]
) -> None:
    """Store the recipe, run the `episode_jobs` whose output is outdated, and build the world models."""
    method.save_recipe()
    method.run.restore_domains({*method.run.get_removed_domains()} - {*method.recipe.all_domains})
    check_shared_paths(method.run.recipe_file)
    for job in episode_jobs:
        if not is_current(job.directory / EPISODES_METADATA_FILE, job.fingerprint):
            job.collect()
    method.build_library(allocator)


def _check_extended_domains(run: RunDirectory, expected_fingerprints: Mapping[Path, str]) -> None:
    for name, world_model in run.get_implanted_world_models().items():
        file = world_model.episodes_directory / EPISODES_METADATA_FILE
        base_fingerprint = EpisodesMetadata.load(file).extends if file.exists() else None
        if (
            base_fingerprint
            and expected_fingerprints.get(run.episodes / name, base_fingerprint) != base_fingerprint
        ):
            raise BadInput(
                f"{name} extends episodes that would be replaced: `wormi remove` it, or use another --out"
            )


def _check_removed_domains(run: RunDirectory, recipe: Recipe, restored_domains: Sequence[str]) -> None:
    implanted = run.get_implanted_world_models()
    domains = recipe.world_model_names
    for name in restored_domains:
        if name not in domains:
            raise BadInput(f"--restore is {name}: expected one of the domains {', '.join(domains)}")
        if name in implanted:
            raise BadInput(f"--restore is {name}, which now names an implant: `wormi remove` that first")
    removed = {*run.get_removed_domains()} - {*restored_domains, *implanted}
    if removed >= {*domains} and not implanted:
        raise BadInput(
            f"every domain of {run.directory} was removed: add --restore {domains[0]}, or `wormi implant`"
        )
    for name in sorted(removed.intersection(domains)):
        log_message(f"{name} stays removed: --restore {name} builds it again")
