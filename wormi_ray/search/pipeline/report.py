"""The measurements in a search run's report: predictions on held-out episodes, and the compared planners."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.config.loader import dump_recipe
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.evaluation.metrics import EvaluationResult
from wormi_ray.pipeline.datasets import list_datasets
from wormi_ray.pipeline.evaluate import evaluate_splits
from wormi_ray.search.metadata import PLANET_FILE, PlaNetMetadata
from wormi_ray.search.pipeline.artifacts import compute_predictions_fingerprint, load_encoder_metadata
from wormi_ray.search.pipeline.method import SearchMethod
from wormi_ray.search.pipeline.predict import measure_predictions
from wormi_ray.search.pipeline.rendering import render_search_report
from wormi_ray.search.prediction_metrics import PredictionMetrics
from wormi_ray.storage.atomic import write_text
from wormi_ray.storage.metadata import is_current
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator


def build_report(
    method: SearchMethod, allocator: ResourceAllocator, evaluations: Mapping[str, EvaluationResult]
) -> str:
    """Measure the predictions and compared planners, and return the HTML report with `evaluations`."""
    run = method.run
    recipe = method.recipe
    predictions = _predict_held_out(method, allocator)
    prediction_metrics = {name: result.get_metrics() for name, result in predictions.items()}
    write_text(run.predictions_file, json.dumps(prediction_metrics, indent=2))
    planner_metrics = {
        name: {
            split: result.compute_metrics()
            for split, result in _evaluate_planner(method, allocator, name).items()
        }
        for name in recipe.comparison.planners
    }
    write_text(run.comparison_file, json.dumps(planner_metrics, indent=2))
    world_models = run.get_world_models()
    planet_directories = {name: method.get_planet_directory(model) for name, model in world_models.items()}
    return render_search_report(
        name=run.directory.name,
        recipe_yaml=dump_recipe(recipe),
        evaluations=evaluations,
        planner_metrics=planner_metrics,
        predictions=predictions,
        memories={name: model.manifest for name, model in world_models.items()},
        episode_summaries={
            name: EpisodeDataset(dataset.directory).summarize()
            for name, dataset in list_datasets(run, recipe).items()
        },
        encoder=load_encoder_metadata(run),
        planets={
            name: PlaNetMetadata.load(directory / PLANET_FILE)
            for name, directory in planet_directories.items()
            if directory
        },
    )


def _predict_held_out(method: SearchMethod, allocator: ResourceAllocator) -> dict[str, PredictionMetrics]:
    run = method.run
    recipe = method.recipe
    if not recipe.prediction.episodes:
        return {}
    files = {name: run.predictions / f"{name}.json" for name in recipe.world_model_names}
    jobs = []
    for name, file in files.items():
        if not is_current(file, fingerprint := compute_predictions_fingerprint(run, recipe, name)):
            device_config = method.get_device_config(allocator)
            jobs.append(
                partial(_save_predictions, method, run.held_out / name, device_config, fingerprint, file)
            )
    if jobs:
        resources = allocator.compute_task_resources(len(files))
        run_tasks("Predicting", len(jobs) * recipe.prediction.starts, jobs, resources)
    return {name: PredictionMetrics.load(file) for name, file in files.items()}


def _save_predictions(
    method: SearchMethod, episodes_path: Path, device_config: DeviceConfig, fingerprint: str, file: Path
) -> ProgressGenerator[None]:
    metrics = yield from measure_predictions(method, episodes_path, device_config)
    metrics.model_copy(update={"fingerprint": fingerprint}).save(file)


def _evaluate_planner(
    method: SearchMethod, allocator: ResourceAllocator, name: str
) -> dict[str, EvaluationResult]:
    comparison = method.recipe.comparison
    evaluation = method.recipe.evaluation.model_copy(update={"episodes": comparison.episodes})
    recipe = method.recipe.model_copy(update={"planner": comparison.planners[name], "evaluation": evaluation})
    output_directory = method.run.evaluations / "planners" / name
    return evaluate_splits(SearchMethod(method.run, recipe), allocator, output_directory, f"{name} on ")
