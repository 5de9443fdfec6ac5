"""Predicted frames compared with real ones (figures 3 to 5 and 8)."""

from collections.abc import Iterator

from wormi_ray.experiments.cells import TableCell
from wormi_ray.experiments.search.common import (
    PREDICTORS,
    build_filter_variant,
    make_prediction_cells,
    measure_variant_predictions,
)
from wormi_ray.experiments.variants import ExperimentContext

_REFERENCE_PREDICTORS = {"last_frame": "Last frame", "reconstruction": "Reconstruction"}
_SEARCH_PREDICTORS = {name: column for name, column in PREDICTORS.items() if name != "planet"}


def compare_predictors(context: ExperimentContext) -> Iterator[TableCell]:
    """100 random starts in 3 held-out episodes of each domain, with a β-VAE for each environment. The tracks
    are driven by a noisy script, and the others played at random. KL is of the imagined latent from the real
    one. The starts of one episode may overlap, which the intervals don't allow for. The paper gives plots,
    not numbers.
    """
    for recipe_name in context.limit_for_scale(("crafter", "atari", "supertuxkart")):
        variant = build_filter_variant(context, recipe_name)
        unconditioned_variant = variant.derive_variant({"search.conditioned": False})
        for domain in variant.recipe.world_model_names:
            yield from make_prediction_cells(
                "Given the actions",
                domain,
                measure_variant_predictions(variant, domain),
                PREDICTORS | _REFERENCE_PREDICTORS,
            )
            yield from make_prediction_cells(
                "Without the actions",
                domain,
                measure_variant_predictions(unconditioned_variant, domain),
                _SEARCH_PREDICTORS,
            )
