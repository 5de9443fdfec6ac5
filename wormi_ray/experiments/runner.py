"""`wormi experiment`: validate the settings, then measure each cell and rewrite the tables after it."""

import inspect
import json
import shlex
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from wormi_ray.cluster.resources import open_allocator
from wormi_ray.experiments.plots import plot_tables
from wormi_ray.experiments.registry import Scale, find_experiment
from wormi_ray.experiments.scales import load_experiment_recipe
from wormi_ray.experiments.tables import ExperimentResults
from wormi_ray.experiments.variants import STATES_DIRECTORY, ExperimentContext
from wormi_ray.pipeline.environments import list_training_tasks
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.storage.atomic import LOCAL_ONLY_MARKER, lock_directory, write_text
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message
from wormi_ray.utils.uris import redact_uris

_MARKER_FILE = "experiments.json"


def run_experiment(
    name: str, output_directory: Path, scale: Scale, overrides: Mapping[str, Any]
) -> ExperimentResults:
    """Run or resume the experiment `name`, and write its tables and plot to `output_directory`.

    `overrides` are recipe settings by dotted key, and apply to every recipe of the experiment.
    """
    experiment = find_experiment(name)
    if output_directory.is_file() or (
        any(output_directory.glob("*")) and not (output_directory / _MARKER_FILE).exists()
    ):
        raise BadInput(f"{output_directory} holds something other than experiments: choose another --out")
    recipes = [load_experiment_recipe(scale, recipe_name, overrides) for recipe_name in experiment.recipes]
    for recipe_name, recipe in zip(experiment.recipes, recipes, strict=True):
        default_recipe = load_experiment_recipe(scale, recipe_name, {})
        _check_splits(name, experiment.splits, recipe.evaluation.splits, default_recipe.evaluation.splits)
        list_training_tasks(recipe)  # starts each environment, so that missing data is found now
        get_method(RunDirectory(output_directory), recipe).check_recipe([])
    _initialize_directory(output_directory)
    module_name, _, function_name = experiment.function.rpartition(".")
    generate_cells = getattr(import_module(f"{__package__}.{module_name}"), function_name)
    options = [] if scale == "cpu" else ["--scale", scale]
    options += [
        part
        for key, value in redact_uris(dict(overrides)).items()
        for part in ("--set", f"{key}={json.dumps(value)}")
    ]
    command = shlex.join(["wormi", "experiment", name, *options])
    protocol = inspect.getdoc(generate_cells) or ""
    if overrides or scale != "cpu":
        protocol += " That is the default protocol, which the command's options have changed."
    with (
        lock_directory(output_directory),
        open_allocator(recipes[0].device, recipes[0].resources) as allocator,
    ):
        results = ExperimentResults(
            name=name, command=command, protocol=protocol, cluster=str(allocator.total)
        )
        for cell in generate_cells(ExperimentContext(output_directory, scale, overrides, allocator)):
            metric_name, estimate = next(iter(cell.figures.items()))
            log_message(f"{cell.table}; {cell.row}; {cell.column}: {metric_name} {estimate.value:.4g}")
            results.cells.append(cell)
            _write_results(results, output_directory)
        results.complete = True
        _write_results(results, output_directory)
        plot_tables(results.group_by_table(), output_directory / f"{name}.png")
    return results


def _check_splits(
    name: str, used_splits: Sequence[str], splits: Mapping[str, Any], default_splits: Mapping[str, Any]
) -> None:
    if unused_splits := [
        split for split in splits if split not in used_splits and splits[split] != default_splits.get(split)
    ]:
        raise BadInput(
            f"--set evaluation.splits.{unused_splits[0]} would have no effect: "
            f"{name} plays {', '.join(used_splits) or 'none of those splits'}"
        )
    if missing_splits := [split for split in used_splits if split not in splits]:
        raise BadInput(
            f"--set has dropped {', '.join(missing_splits)} from evaluation.splits: "
            "change one setting, as in evaluation.episodes=20"
        )


def _initialize_directory(output_directory: Path) -> None:
    VersionedMetadata().save(output_directory / _MARKER_FILE)
    (output_directory / STATES_DIRECTORY).mkdir(exist_ok=True)
    (output_directory / STATES_DIRECTORY / LOCAL_ONLY_MARKER).touch()


def _write_results(results: ExperimentResults, output_directory: Path) -> None:
    results.save(output_directory / f"{results.name}.json")
    write_text(output_directory / f"{results.name}.md", results.render_markdown())
