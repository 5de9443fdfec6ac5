"""An implanting run's results as one HTML file that needs no network and no JavaScript."""

from collections.abc import Mapping

from wormi_ray.evaluation.metrics import EvaluationResult
from wormi_ray.implanting.composer.metadata import ComposerMetadata
from wormi_ray.implanting.pipeline.excerpts import select_excerpts
from wormi_ray.library.manifest import Manifest
from wormi_ray.reports.charts import build_line_chart
from wormi_ray.reports.rendering import templates

_MAX_REPORT_STEPS = 1800  # for all splits together, at about a kilobyte each
_OBJECTIVE_LABELS = {
    "behaviour": ("Behaviour cloning", "next action"),
    "dynamics": ("Dynamics", "next observation"),
    "affordance": ("Affordance", "feasible actions"),
}


def render_report(
    name: str,
    recipe_yaml: str,
    evaluations: Mapping[str, EvaluationResult],
    world_models: Mapping[str, Manifest],
    primer: Manifest | None,
    composer: ComposerMetadata,
) -> str:
    """Return the HTML report of the run `name`. `evaluations` are by split, and `world_models` by name."""
    nonempty = {split: evaluation for split, evaluation in evaluations.items() if evaluation.outcomes}
    return templates.get_template("implanting.html").render(
        name=name,
        recipe_yaml=recipe_yaml,
        objectives=_OBJECTIVE_LABELS,
        splits={split: evaluation.compute_metrics() for split, evaluation in nonempty.items()},
        excerpts={
            split: select_excerpts(evaluation.outcomes, _MAX_REPORT_STEPS // len(nonempty))
            for split, evaluation in nonempty.items()
        },
        world_models=world_models,
        primer=primer,
        primer_chart=build_line_chart(primer.curve) if primer else None,
        world_model_charts={
            model: build_line_chart(manifest.curve) for model, manifest in world_models.items()
        },
        composer_chart=build_line_chart([{"behaviour": loss} for loss in composer.curve], smooth=False),
    )
