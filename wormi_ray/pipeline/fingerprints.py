"""Fingerprints of the artifacts of both methods. An artifact is rebuilt only when its own changes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wormi_ray.config.hashing import compute_fingerprint, select_fields
from wormi_ray.config.recipe import Recipe
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.storage.atomic import compute_sha256
from wormi_ray.storage.metadata import VersionedMetadata


def compute_file_checksums(files: Sequence[Path]) -> list[str]:
    """Return the SHA-256 of each of `files`."""
    return [compute_sha256(file) for file in files]


def compute_episodes_fingerprint(recipe: Recipe, domain: str, task_ids: Sequence[str]) -> str:
    """Return the fingerprint of the episodes of `domain`, whose environment lists `task_ids`."""
    settings = select_fields(recipe.demonstrations, exclude={"env_args"})
    return compute_fingerprint(recipe.env.id, recipe.get_domain_args(domain), task_ids, settings, recipe.seed)


def load_episodes_fingerprint(directory: Path) -> str:
    """Return the fingerprint that is stored with the episodes in `directory`."""
    return VersionedMetadata.load(directory / EPISODES_METADATA_FILE).fingerprint


def compute_evaluation_fingerprint(
    run: RunDirectory, recipe: Recipe, agent_dependencies: Sequence[Any], split: str, task_ids: Sequence[str]
) -> str:
    """Return the fingerprint of evaluating the agent of `run` on `split`, which lists `task_ids`."""
    inference_settings = select_fields(recipe, include={"device", "precision", "placement", "retrieval"})
    split_settings = [
        recipe.env.id,
        recipe.get_split_args(split),
        task_ids,
        select_fields(recipe.evaluation, exclude={"splits"}),
    ]
    return compute_fingerprint(
        inference_settings, load_library_fingerprints(run), agent_dependencies, split_settings
    )


def load_library_fingerprints(run: RunDirectory) -> dict[str, str]:
    """Return the stored fingerprint of each world model of `run`, by name."""
    return {name: model.manifest.fingerprint for name, model in run.get_world_models().items()}
