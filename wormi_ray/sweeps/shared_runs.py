"""The cache of runs that trials evaluate, with one run per distinct set of training settings.

Each run starts as hard links to an earlier one, and rebuilds only the artifacts that differ.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.config.recipe import Recipe
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_cache import NON_BUILD_SETTINGS, compute_recipe_fingerprint, copy_run
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.pipeline.runner import build_library, list_checked_episode_jobs
from wormi_ray.storage.atomic import LOCAL_ONLY_MARKER

_NON_LIBRARY_SETTINGS = (*NON_BUILD_SETTINGS, "composer", "baseline", "planet", "retrieval.n")


@dataclass(frozen=True)
class RunCache:
    """Library runs and agent runs in `directory`, keyed by the fingerprint of their recipes."""

    directory: Path
    first_recipe: Recipe
    """The recipe whose library is built before any trial. The other libraries start as copies of it."""
    source_run: RunDirectory | None
    """An existing run from which the first library is copied."""

    def build_library_run(self, recipe: Recipe, allocator: ResourceAllocator) -> RunDirectory:
        """Build or reuse a run with a world model for every domain of `recipe`, ignoring `retrieval.n`."""
        full_recipe = recipe.model_copy(update={"retrieval": recipe.retrieval.model_copy(update={"n": None})})
        first_run = self._get_run("library", self.first_recipe, _NON_LIBRARY_SETTINGS)
        run = self._get_run("library", recipe, _NON_LIBRARY_SETTINGS)

        def build() -> None:
            (self.directory / LOCAL_ONLY_MARKER).touch()
            if run.directory != first_run.directory:
                copy_run(self.build_library_run(self.first_recipe, allocator), run, os.link)
            elif self.source_run:
                copy_run(self.source_run, run, shutil.copy2)
            build_library(
                get_method(run, full_recipe), allocator, list_checked_episode_jobs(run, full_recipe)
            )

        return _build_once(run, build)

    def build_agent_run(self, recipe: Recipe, allocator: ResourceAllocator) -> RunDirectory:
        """Build or reuse a run with the complete agent of `recipe`."""
        library_run = self.build_library_run(recipe, allocator)
        run = self._get_run("agent", recipe, NON_BUILD_SETTINGS)

        def build() -> None:
            copy_run(library_run, run, os.link)
            method = get_method(run, recipe)
            method.save_recipe()
            run.prune_world_models(recipe.world_model_names)
            (self.directory / "states").mkdir(exist_ok=True)
            method.build_agent(allocator, self.directory / "states")

        return _build_once(run, build)

    def _get_run(self, kind: str, recipe: Recipe, ignored_settings: tuple[str, ...]) -> RunDirectory:
        return RunDirectory(self.directory / f"{kind}-{compute_recipe_fingerprint(recipe, ignored_settings)}")


def _build_once(run: RunDirectory, build: Callable[[], None]) -> RunDirectory:
    """Call `build` unless `run` is already built. Other trials that need `run` block on a file lock."""
    marker_file = run.directory / ".built"
    with FileLock(run.directory.with_suffix(".lock")):
        if not marker_file.exists():
            build()
            marker_file.touch()
    return run
