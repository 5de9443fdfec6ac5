"""The baselines, demonstrations and seeds that the WorMI experiments share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.experiments.variants import ExperimentContext, RunVariant
from wormi_ray.implanting.config import FewShotConfig
from wormi_ray.implanting.pipeline.few_shot_collection import create_few_shot_job
from wormi_ray.utils.errors import BadInput

WORMI_ROW = "WorMI"
BASELINES = {"ZSP": "zsp", "LLM+FT": "llm_ft", "LLM-Planner": "llm_planner", "SayCanPay": "saycanpay"}
_SEED_COUNT = 3
_FIRST_DEMONSTRATION_SEED = 120


def build_method_variant(variant: RunVariant, name: str) -> RunVariant:
    """Build `variant` with the method `name`: `WORMI_ROW` or a key of `BASELINES`."""
    if name == WORMI_ROW:
        return variant
    # SayCanPay's payoff head is trained on top of LLM+FT's model.
    parent = build_method_variant(variant, "LLM+FT") if name == "SayCanPay" else variant
    return parent.derive_variant({"baseline": {"kind": BASELINES[name]}, "placement": "fused"})


def name_published_metrics(values: Sequence[float], primary_metric: str = "success") -> dict[str, float]:
    """Key the paper's (rate, pending steps) pair by metric name. `values` is empty if there is none."""
    return dict(zip((primary_metric, "steps"), values, strict=False))


def check_demonstration_overlap(context: ExperimentContext, name: str) -> None:
    """Raise `BadInput` if the evaluation seeds of recipe `name` reach the demonstration seeds."""
    evaluation = context.load_recipe(name).evaluation
    if evaluation.seed + (evaluation.episodes or math.inf) > _FIRST_DEMONSTRATION_SEED:
        raise BadInput(
            f"evaluation.episodes is {evaluation.episodes}, which from seed {evaluation.seed} would reach "
            f"the demonstrations: they begin at seed {_FIRST_DEMONSTRATION_SEED}"
        )


def get_few_shot_settings(domain: Mapping[str, Any], episode_count: int) -> dict[str, Any]:
    """Return a recipe's `few_shot` section for `domain`, with seeds after those of the evaluation."""
    return {"env_args": domain, "episodes": episode_count, "first_seed": _FIRST_DEMONSTRATION_SEED}


def implant_demonstrations(
    variant: RunVariant, name: str, domain: Mapping[str, Any], episode_count: int
) -> RunVariant:
    """Implant a world model `name`, trained on the episodes that `get_few_shot_settings` specifies."""
    few_shot = FewShotConfig(**get_few_shot_settings(domain, episode_count))
    # Not the scaled recipe, whose step limit would truncate every demonstration.
    job = create_few_shot_job(variant.requested_recipe, few_shot, variant.context.directory)
    directory = variant.context.directory / "demonstrations" / job.fingerprint
    if not directory.exists():
        replace(job, directory=directory).collect()
    return variant.implant_world_model(name, directory)


def get_no_primer_overrides(recipe: Any) -> dict[str, Any]:
    """Return the overrides that divide the primer's training steps among the world models."""
    config = recipe.world_models
    if not config.primer.steps:
        return {}
    step_count = config.training.steps + config.primer.steps // len(recipe.world_model_names)
    return {
        "world_models.primer.steps": 0,
        "world_models.training": config.primer.model_dump() | {"steps": step_count},
    }


def build_seed_variants(context: ExperimentContext, name: str) -> Iterator[RunVariant]:
    """Lazily train the recipe `name` from scratch for `_SEED_COUNT` seeds, starting at its own."""
    first_seed = context.load_recipe(name).seed
    return (
        context.add_overrides({"seed": seed}).build_variant(name)
        for seed in context.limit_for_scale(range(first_seed, first_seed + _SEED_COUNT))
    )


def evaluate_best_single_model(
    variant: RunVariant, split: str | Mapping[str, Any], candidates: Sequence[str] = ()
) -> list[EpisodeResult]:
    """Evaluate each of `candidates` (by default, all world models) alone. Return the best results."""
    names = list(variant.run.get_world_models())
    single_model_outcomes = (
        variant.remove_world_models(*(other for other in names if other != name)).evaluate_split(split)
        for name in variant.context.limit_for_scale(candidates or names)
    )
    return max(single_model_outcomes, key=_compute_rank)


def _compute_rank(outcomes: Sequence[EpisodeResult]) -> tuple[int, float]:
    """Rank `outcomes` by their wins, and those without a success signal by their return."""
    win_count = sum(bool(outcome.won) for outcome in outcomes)
    return win_count, sum(outcome.episode_return for outcome in outcomes if outcome.won is None)
