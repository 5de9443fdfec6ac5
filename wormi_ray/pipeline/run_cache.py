"""Deriving one run from another. Artifacts are replaced and never edited, so hard links can share them."""

from collections.abc import Callable
from pathlib import Path
from shutil import copytree
from typing import Any

from wormi_ray.config.hashing import compute_fingerprint, select_fields
from wormi_ray.config.loader import apply_overrides
from wormi_ray.config.recipe import Recipe
from wormi_ray.pipeline.run_directory import INFERENCE_SETTINGS, RunDirectory
from wormi_ray.storage.atomic import replace_atomically

NON_BUILD_SETTINGS = ("description", "comparison", *(key for key in INFERENCE_SETTINGS if key != "env.args"))
"""The settings that two recipes may differ in, and still share one run."""


def compute_recipe_fingerprint(recipe: Recipe, ignored: tuple[str, ...]) -> str:
    """Return the fingerprint of `recipe` without the settings whose dotted keys are in `ignored`."""
    return compute_fingerprint(apply_overrides(select_fields(recipe), dict.fromkeys(ignored)))


def copy_run(origin: RunDirectory, run: RunDirectory, copy: Callable[[str, str], Any]) -> None:
    """Copy `origin` to `run`, unless that exists, calling `copy` on each file. Results are left out."""
    result_names = {path.name for path in (*origin.summary_files, origin.evaluations, origin.predictions)}

    def select_ignored(directory: str, names: list[str]) -> list[str]:
        is_root = Path(directory) == origin.directory
        return [name for name in names if name.startswith(".") or (is_root and name in result_names)]

    if not run.directory.exists():
        with replace_atomically(run.directory) as staging_path:
            copytree(origin.directory, staging_path, ignore=select_ignored, copy_function=copy)
