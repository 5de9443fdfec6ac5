"""`wormi predict`: evaluate a run's predictions on a dataset, in this process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.pipeline.datasets import list_datasets
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.search.config import SearchRecipe
from wormi_ray.search.pipeline.method import SearchMethod
from wormi_ray.search.prediction_metrics import PredictionMetrics, evaluate_predictors
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator, log_message, run_with_progress


def predict_episodes(
    run: RunDirectory, episodes_path: Path, overrides: Mapping[str, Any]
) -> PredictionMetrics:
    """Score the predictions of `run`, with the recipe `overrides`, on the dataset at `episodes_path`."""
    recipe = run.load_recipe(overrides)
    if not isinstance(recipe, SearchRecipe):
        raise BadInput(f"{run.directory} has language world models: only memories predict frames")
    if not recipe.encoder.has_decoder:
        raise BadInput(f"encoder.kind is {recipe.encoder.kind}, which has no decoder: expected pca or vae")
    FrameDataset(episodes_path).validate()
    device_config = DeviceConfig(recipe.device, recipe.precision)
    job = measure_predictions(SearchMethod(run, recipe), episodes_path, device_config)
    metrics = run_with_progress(f"Predicting {episodes_path.name}", recipe.prediction.starts, job)
    episode_ids = set(EpisodeDataset(episodes_path).get_episode_ids())
    for name, dataset in list_datasets(run, recipe).items():
        if shared_ids := episode_ids.intersection(EpisodeDataset(dataset.directory).get_episode_ids()):
            log_message(
                f"{name} also has an episode {min(shared_ids)}. If they are the same, this is only recall."
            )
    return metrics


def measure_predictions(
    method: SearchMethod, episodes_path: Path, device_config: DeviceConfig
) -> ProgressGenerator[PredictionMetrics]:
    """Load the agent of `method`, and return a generator that scores it on the dataset at `episodes_path`."""
    config = method.recipe.prediction
    agent = method.load_agent(device_config)
    return evaluate_predictors(
        agent, FrameDataset(episodes_path), config.horizon, config.starts, method.recipe.seed
    )
