"""The run variants that experiments evaluate. Each is built once, from hard links to its parent."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.config.loader import apply_overrides, build_recipe
from wormi_ray.config.recipe import Recipe
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.experiments.registry import Scale
from wormi_ray.experiments.scales import load_experiment_recipe, scale_recipe
from wormi_ray.pipeline.evaluate import evaluate_splits
from wormi_ray.pipeline.implant import implant_world_model
from wormi_ray.pipeline.method import Method, get_method
from wormi_ray.pipeline.run_cache import NON_BUILD_SETTINGS, compute_recipe_fingerprint, copy_run
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.pipeline.runner import build_library, list_checked_episode_jobs
from wormi_ray.storage.atomic import delete_atomically
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator

_EPISODES_PER_CELL = 100
STATES_DIRECTORY = "states"
_BUILD_METADATA_FILE = ".built.json"


class _BuildMetadata(VersionedMetadata):
    """Marks a variant as built, and stores the duration of its last build step."""

    seconds: float


class _CachedMeasurement(VersionedMetadata):
    """The stored result of a measurement job."""

    result: Any


@dataclass(frozen=True)
class ExperimentContext:
    """The output directory, scale, overrides and allocator that an experiment's variants share."""

    directory: Path
    scale: Scale
    overrides: Mapping[str, Any]
    """The user's `--set` values, which apply to every recipe."""
    allocator: ResourceAllocator

    def build_variant(self, name: str, overrides: Mapping[str, Any] | None = None) -> RunVariant:
        """Build the run of the shipped recipe `name` from scratch, with the experiment's `overrides`."""
        self.reserve_settings(*overrides or ())
        return RunVariant(
            self, name, build_recipe(self.load_recipe(name).model_dump(mode="json"), overrides)
        ).build_run(None)

    def load_recipe(self, name: str, episode_count: int | None = _EPISODES_PER_CELL) -> Any:
        """Load the shipped recipe `name` with `episode_count` episodes per cell, unless the user set it."""
        tree = load_experiment_recipe(self.scale, name, self.overrides).model_dump(mode="json")
        user_evaluation = apply_overrides({}, self.overrides).get("evaluation", {})
        return build_recipe(tree, {"evaluation.episodes": user_evaluation.get("episodes", episode_count)})

    def reserve_settings(self, *keys: str) -> None:
        """Reject user overrides of `keys`, which the experiment would overwrite in every row."""
        for key in keys:
            if _has_path(apply_overrides({}, self.overrides), key.split(".")):
                raise BadInput(f"--set can't change {key}: this experiment sets it itself")

    def add_overrides(self, overrides: Mapping[str, Any]) -> ExperimentContext:
        """Return a copy of this context with additional `overrides`."""
        return replace(self, overrides={**self.overrides, **overrides})

    def divide_episodes(self, name: str, part_count: int) -> ExperimentContext:
        """Return a context for cells that are evaluated in `part_count` equal parts."""
        if (episode_count := self.load_recipe(name).evaluation.episodes) is None:
            raise BadInput(
                f"evaluation.episodes is null, but must be a number: each cell has {part_count} parts"
            )
        return self.add_overrides({"evaluation.episodes": math.ceil(episode_count / part_count)})

    def limit_for_scale[Item](self, items: Sequence[Item], quick_count: int = 1) -> Sequence[Item]:
        """Return `items`, which share a code path, or only the first `quick_count` at the quick scale."""
        return items[:quick_count] if self.scale == "quick" else items


@dataclass(frozen=True)
class RunVariant:
    """A run identified by its recipe and by the edits applied to it."""

    context: ExperimentContext
    name: str
    requested_recipe: Recipe
    history: tuple[Any, ...] = ()
    """The keys of the edits applied to its library, in order."""

    @property
    def recipe(self) -> Any:
        return scale_recipe(self.context.scale, self.requested_recipe)

    @property
    def run(self) -> RunDirectory:
        fingerprint = compute_fingerprint(
            compute_recipe_fingerprint(self.recipe, NON_BUILD_SETTINGS), self.history
        )
        return RunDirectory(self.context.directory / "runs" / f"{self.name}-{fingerprint}")

    @property
    def method(self) -> Method:
        return get_method(self.run, self.recipe)

    @property
    def build_seconds(self) -> float:
        """The duration of its last edit, or else of the training that follows the library's."""
        return _BuildMetadata.load(self.run.directory / _BUILD_METADATA_FILE).seconds

    def derive_variant(self, overrides: Mapping[str, Any]) -> RunVariant:
        """Build the variant whose recipe differs from this one's by `overrides`."""
        return replace(
            self, requested_recipe=build_recipe(self.requested_recipe.model_dump(mode="json"), overrides)
        ).build_run(self)

    def apply_edit(self, edit_key: Any, edit: Callable[[RunVariant], object]) -> RunVariant:
        """Return a copy modified by `edit`, for a change that no setting expresses.

        `edit_key` identifies the edit in the cache, and must differ from that of any other edit.
        """
        variant = replace(self, history=(*self.history, edit_key))
        if not (variant.run.directory / _BUILD_METADATA_FILE).exists():
            if variant.run.directory.exists():  # left by an interrupted edit
                delete_atomically(variant.run.directory)
            copy_run(self.run, variant.run, os.link)
            variant._record_build_time(partial(edit, variant))
        return variant

    def implant_world_model(self, name: str, episodes_directory: Path) -> RunVariant:
        """Return a copy with a new world model `name`, built from `episodes_directory`."""
        return self.apply_edit(
            ["implant", name, episodes_directory.name],
            lambda variant: implant_world_model(variant.run, EpisodeDataset(episodes_directory), name, {}),
        )

    def remove_world_models(self, *names: str) -> RunVariant:
        """Return a copy without the world models `names`."""

        def remove_all(variant: RunVariant) -> None:
            for name in names:
                variant.run.remove_world_model(name)

        return self.apply_edit(["remove", names], remove_all)

    def build_run(self, parent: RunVariant | None) -> RunVariant:
        """Build this variant's run unless it exists, reusing the artifacts of `parent`. Return `self`."""
        run = self.run
        allocator = self.context.allocator
        if not (run.directory / _BUILD_METADATA_FILE).exists():
            if parent:
                copy_run(parent.run, run, os.link)
            method = self.method
            episode_jobs = list_checked_episode_jobs(run, self.recipe)
            method.check_recipe([])
            with run.lock_for_writing():
                build_library(method, allocator, episode_jobs)
                self._record_build_time(
                    partial(method.build_agent, allocator, self.context.directory / STATES_DIRECTORY)
                )
        return self

    def evaluate_split(self, split: str | Mapping[str, Any]) -> list[EpisodeResult]:
        """Evaluate `split`, the name of a recipe split or a mapping of environment arguments."""
        name, args = (
            (split, self.requested_recipe.evaluation.splits[split])
            if isinstance(split, str)
            else ("games", split)
        )
        method = self.derive_variant({"evaluation.splits": {name: args}}).method
        cache_key = compute_fingerprint(
            self.run.directory.name, compute_recipe_fingerprint(method.recipe, ("evaluation.splits",)), args
        )
        output_directory = self.context.directory / "played" / cache_key
        return evaluate_splits(method, self.context.allocator, output_directory)[name].outcomes

    def run_measurement(
        self, title: str, total: int, job: Callable[..., ProgressGenerator[Any]], *arguments: Any
    ) -> Any:
        """Run `job(method, device_config, *arguments)` on one worker, and return its result as JSON data.

        `title` and `total` describe the progress bar. `job.__name__` is part of the cache key, so renaming a
        job invalidates its stored results.
        """
        fingerprint = compute_fingerprint(self.run.directory.name, self.recipe, job.__name__, arguments)
        file = self.context.directory / "measured" / f"{fingerprint}.json"
        allocator = self.context.allocator
        if not file.exists():
            task = partial(job, self.method, self.method.get_device_config(allocator), *arguments)
            _CachedMeasurement(
                result=run_tasks(title, total, [task], allocator.compute_task_resources(1))[0]
            ).save(file)
        return _CachedMeasurement.load(file).result

    def _record_build_time(self, last_step: Callable[[], object]) -> None:
        start_time = time.perf_counter()
        last_step()
        _BuildMetadata(seconds=time.perf_counter() - start_time).save(
            self.run.directory / _BUILD_METADATA_FILE
        )


def _has_path(tree: object, path: Sequence[str]) -> bool:
    return not path or (isinstance(tree, dict) and path[0] in tree and _has_path(tree[path[0]], path[1:]))
