"""The HTML report of a search run."""

from collections.abc import Mapping
from typing import Any

from wormi_ray.evaluation.metrics import EvaluationResult
from wormi_ray.library.manifest import Manifest
from wormi_ray.reports.charts import build_line_chart
from wormi_ray.reports.rendering import templates
from wormi_ray.search.metadata import EncoderMetadata, PlaNetMetadata
from wormi_ray.search.prediction_metrics import PredictionMetrics

PREDICTOR_LABELS = {
    "search": "The recipe's search",
    "rollout": "Rollout",
    "l2": "Replay-L2",
    "kl": "Replay-KL",
    "planet": "PlaNet",
    "last_frame": "Last frame repeated",
    "reconstruction": "Reconstruction",
}


def render_search_report(
    name: str,
    recipe_yaml: str,
    evaluations: Mapping[str, EvaluationResult],
    planner_metrics: Mapping[str, Mapping[str, Any]],
    predictions: Mapping[str, PredictionMetrics],
    memories: Mapping[str, Manifest],
    episode_summaries: Mapping[str, Mapping[str, Any]],
    encoder: EncoderMetadata,
    planets: Mapping[str, PlaNetMetadata],
) -> str:
    """Render the report of the run `name`.

    `evaluations` is keyed by split, `planner_metrics` by planner and then split, and the other mappings by
    memory.
    """
    return templates.get_template("search.html").render(
        name=name,
        recipe_yaml=recipe_yaml,
        splits={split: evaluation.compute_metrics() for split, evaluation in evaluations.items()},
        filmed={
            split: result.outcomes[0] for split, result in evaluations.items() if result.outcomes[0].film
        },
        compared=planner_metrics,
        predictors=PREDICTOR_LABELS,
        predictions=predictions,
        prediction_charts={
            domain: _build_prediction_charts(metrics) for domain, metrics in predictions.items()
        },
        memories=memories,
        remembered=episode_summaries,
        encoder=encoder,
        encoder_chart=build_line_chart(encoder.curve, smooth=False),
        planet_charts={domain: build_line_chart(metadata.curve) for domain, metadata in planets.items()},
    )


def _build_prediction_charts(predictions: PredictionMetrics) -> dict[str, Any]:
    predictors = predictions.model_dump()["predictors"]
    return {
        metric.upper(): build_line_chart(
            [
                {name: values[metric][step] for name, values in predictors.items()}
                for step in range(predictions.horizon)
            ],
            smooth=False,
        )
        for metric in ("ssim", "l1", "kl")
        if predictors["search"][metric]
    }
