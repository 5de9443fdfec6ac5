"""The variants and prediction measurements that the search experiments share."""

from collections.abc import Iterator, Mapping
from typing import Any

from wormi_ray.experiments.cells import TableCell, estimate_from_standard_error
from wormi_ray.experiments.variants import ExperimentContext, RunVariant
from wormi_ray.search.pipeline.method import SearchMethod
from wormi_ray.search.pipeline.predict import measure_predictions
from wormi_ray.search.prediction_metrics import PredictionMetrics
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator

PREDICTORS = {
    "search": "Filter",
    "rollout": "Rollout",
    "l2": "Replay-L2",
    "kl": "Replay-KL",
    "planet": "PlaNet",
}
HORIZONS = {"One step": 0, "20 steps": -1}


def build_filter_variant(
    context: ExperimentContext, name: str, overrides: Mapping[str, Any] | None = None
) -> RunVariant:
    """Build the recipe `name` with the belief filter as its search, which fills the Filter column."""
    return context.build_variant(name, {"search.kind": "filter", **(overrides or {})})


def measure_variant_predictions(variant: RunVariant, domain: str) -> PredictionMetrics:
    """Measure every predictor of `variant` on the held-out episodes of `domain`."""
    return PredictionMetrics(
        **variant.run_measurement(f"Predicting {domain}", variant.recipe.prediction.starts, _predict, domain)
    )


def make_prediction_cells(
    table: str, row: object, metrics: PredictionMetrics, column_names: Mapping[str, str]
) -> Iterator[TableCell]:
    """Yield a cell for each horizon and each predictor in `column_names`."""
    for horizon, step in HORIZONS.items():
        for predictor, column in column_names.items():
            horizon_metrics = metrics.predictors[predictor]
            estimates = {
                name: estimate_from_standard_error(
                    means[step], horizon_metrics.standard_errors[name.lower()][step], metrics.starts
                )
                for name, means in {
                    "SSIM": horizon_metrics.ssim,
                    "L1": horizon_metrics.l1,
                    "KL": horizon_metrics.kl,
                }.items()
                if means
            }
            yield TableCell(
                table=f"{table}: {horizon.lower()} ahead",
                row=str(row),
                column=column,
                figures=estimates,
                samples=metrics.starts,
            )


def _predict(
    method: SearchMethod, device_config: DeviceConfig, domain: str
) -> ProgressGenerator[dict[str, Any]]:
    """Measure the predictors in a worker, without the frame strips. Its name is a cache key."""
    metrics = yield from measure_predictions(method, method.run.held_out / domain, device_config)
    return metrics.model_dump() | {"strips": []}
