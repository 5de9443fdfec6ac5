"""Adapting to a few demonstrations of a new domain (table 2)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wormi_ray.experiments.cells import TableCell, make_result_cell
from wormi_ray.experiments.implanting.common import (
    build_method_variant,
    check_demonstration_overlap,
    get_few_shot_settings,
    implant_demonstrations,
    name_published_metrics,
)
from wormi_ray.experiments.variants import ExperimentContext, RunVariant

_SHOT_COUNTS = (1, 5, 10)
_IMPLANTING_ROW = "WorMI, by implanting"
_COMPOSER_ROW = "WorMI, the composer alone"
_CPU_LEARNING_RATES = {"virtualhome-cpu": 1e-5, "alfworld-held-out": 1e-4}
"""The composer's learning rates, each chosen on the environment's validation games."""
_PUBLISHED_VIRTUALHOME = {
    _IMPLANTING_ROW: {1: (74.90, 12.18), 5: (78.04, 11.85), 10: (79.61, 11.68)},
    "LLM+FT": {1: (42.35, 20.46), 5: (47.22, 16.82), 10: (51.45, 16.82)},
    "LLM-Planner": {1: (24.63, 26.19), 5: (29.80, 26.98), 10: (33.49, 26.60)},
    "SayCanPay": {1: (46.75, 19.12), 5: (49.80, 15.52), 10: (56.24, 16.00)},
}
_PUBLISHED_ALFWORLD = {
    _IMPLANTING_ROW: {1: (51.50, 21.46), 5: (58.69, 13.14), 10: (64.46, 11.79)},
    "LLM+FT": {1: (26.78, 46.51), 5: (29.79, 46.21), 10: (33.57, 43.70)},
    "LLM-Planner": {1: (18.28, 43.94), 5: (16.80, 40.50), 10: (17.76, 42.45)},
    "SayCanPay": {1: (40.94, 21.58), 5: (36.70, 22.15), 10: (39.54, 24.74)},
}


def run_virtualhome(context: ExperimentContext) -> Iterator[TableCell]:
    """The new domain is the unseen tasks in the unseen scenes. The scripted demonstrations are of other pairs
    of task and scene than those played. The paper's WorMI adapts the composer alone.
    """
    yield from _evaluate_methods(
        "VirtualHome",
        context,
        "virtualhome-cpu",
        [{"split": "unseen_tasks"}],
        _PUBLISHED_VIRTUALHOME,
        "success",
    )


def run_alfworld(context: ExperimentContext) -> Iterator[TableCell]:
    """Heating and cooling in kitchens are two new domains. For each, an agent adapts to its scripted
    demonstrations and plays 50 other games of it. The paper's WorMI adapts the composer alone.
    """
    domains = [
        {"split": "fit", "rooms": "kitchen", "tasks": task}
        for task in context.limit_for_scale(("heat", "cool"))
    ]
    yield from _evaluate_methods(
        "ALFWorld", context, "alfworld-held-out", domains, _PUBLISHED_ALFWORLD, "sub-goals"
    )


def _evaluate_methods(
    table: str,
    context: ExperimentContext,
    name: str,
    domains: Sequence[dict[str, Any]],
    published_by_row: Mapping[str, Any],
    primary_metric: str,
) -> Iterator[TableCell]:
    context = context.divide_episodes(name, len(domains))
    check_demonstration_overlap(context, name)
    variant = context.build_variant(name)
    for row in (_IMPLANTING_ROW, _COMPOSER_ROW, "LLM+FT", "LLM-Planner", "SayCanPay"):
        for shot_count in context.limit_for_scale(_SHOT_COUNTS):
            outcomes = [
                outcome
                for domain in domains
                for outcome in _adapt_variant(variant, row, domain, shot_count).evaluate_split(domain)
            ]
            published = name_published_metrics(
                published_by_row.get(row, published_by_row[_IMPLANTING_ROW])[shot_count], primary_metric
            )
            yield make_result_cell(
                table, row, f"{shot_count}-shot", outcomes, published=published, primary_metric=primary_metric
            )


def _adapt_variant(variant: RunVariant, row: str, domain: dict[str, Any], shot_count: int) -> RunVariant:
    if row == _IMPLANTING_ROW:
        return implant_demonstrations(variant, "new", domain, shot_count)
    if row == "SayCanPay":  # it reuses LLM+FT's adapted model
        return build_method_variant(_adapt_variant(variant, "LLM+FT", domain, shot_count), row)
    few_shot = get_few_shot_settings(domain, shot_count)
    if row == _COMPOSER_ROW:
        learning_rate = (
            variant.recipe.composer.alpha
            if variant.context.scale == "paper"
            else _CPU_LEARNING_RATES[variant.name]
        )
        return variant.derive_variant({"few_shot": few_shot | {"alpha": learning_rate}})
    return build_method_variant(variant, row).derive_variant({"few_shot": few_shot})
