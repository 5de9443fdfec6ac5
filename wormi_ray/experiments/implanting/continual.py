"""Continual learning: implanting and removing world models with no other training."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate

from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.experiments.cells import Estimate, TableCell, estimate_mean, make_result_cell
from wormi_ray.experiments.implanting.common import (
    WORMI_ROW,
    build_method_variant,
    build_seed_variants,
    check_demonstration_overlap,
    evaluate_best_single_model,
    get_few_shot_settings,
    implant_demonstrations,
)
from wormi_ray.experiments.variants import ExperimentContext, RunVariant

_DEMONSTRATION_COUNT = 10
_KITCHENS = {"split": "fit", "rooms": "kitchen"}
_NEW_TASKS = ("heat", "cool", "clean")
_NEW_SPLIT = "unseen_tasks"
_OLD_SPLIT = "seen"


def run_new_domain(context: ExperimentContext) -> Iterator[TableCell]:
    """An ALFWorld agent that has seen no kitchen gets 10 scripted demonstrations of heating and cooling.
    LLM+FT trains on them for the same steps, and for twice as many in case those take less time. The old
    domains are the official test games of the other rooms. Each of 3 seeds trains the agents from nothing.
    The implant's settings were chosen on other kitchen games.
    """
    seed_variants = _build_seed_agents(context)
    first_seed_pairs = _adapt_methods(next(seed_variants))
    yield from _evaluate_implant_and_removal(*first_seed_pairs[WORMI_ROW])
    pairs_by_seed = [first_seed_pairs, *map(_adapt_methods, seed_variants)]
    for row in pairs_by_seed[0]:
        before, after = zip(*(pairs[row] for pairs in pairs_by_seed), strict=True)
        columns = {
            "the new domain": (after, _NEW_SPLIT),
            "the old domains": (after, _OLD_SPLIT),
            "the old domains, before": (before, _OLD_SPLIT),
        }
        for column, (variants, split) in columns.items():
            yield make_result_cell(
                "All seeds", row, column, *(variant.evaluate_split(split) for variant in variants)
            )
        estimates = {"seconds": estimate_mean([variant.build_seconds for variant in after])}
        yield TableCell(
            table="Time to learn it",
            row=row,
            column="on a running Ray",
            figures=estimates,
            samples=len(after),
        )


def run_continual_learning(context: ExperimentContext) -> Iterator[TableCell]:
    """An ALFWorld agent that has seen no kitchen gets a world model for each of three kitchen tasks, from 10
    scripted demonstrations each, and then loses them. It always plays the same games of all three. The second
    table has 3 seeds, each trained from nothing. A seed's best single world model is the best of the three
    implanted, on these same games, which favours it.
    """
    env_args = _KITCHENS | {"tasks": list(_NEW_TASKS)}
    tasks = context.limit_for_scale(_NEW_TASKS)
    seed_variants = _build_seed_agents(context)
    *growing, full_variant = accumulate(tasks, _implant_task, initial=next(seed_variants))
    shrinking = accumulate(tasks, RunVariant.remove_world_models, initial=full_variant)
    edit_rows = ["At first", *(f"{verb} {task}" for verb in ("Implant", "Remove") for task in tasks)]
    for row, variant in zip(edit_rows, [*growing, *shrinking], strict=True):
        yield make_result_cell("Implanting and removing", row, "kitchens", variant.evaluate_split(env_args))
    full_variants = [full_variant, *(reduce(_implant_task, tasks, variant) for variant in seed_variants)]
    rows: dict[str, dict[str, object]] = {
        WORMI_ROW: {},
        "Random retrieval": {"retrieval.by": "random"},
        "The nearest world model alone, K = 1": {"retrieval.k": 1},
        "Attention that ignores the distances": {"retrieval.sharpness": 0},
    }
    for row, overrides in rows.items():
        yield make_result_cell(
            "The grown library",
            row,
            "kitchens",
            *(variant.derive_variant(overrides).evaluate_split(env_args) for variant in full_variants),
        )
    single_model_outcomes = (
        evaluate_best_single_model(variant, env_args, tasks) for variant in full_variants
    )
    yield make_result_cell(
        "The grown library", "The best single world model", "kitchens", *single_model_outcomes
    )


def _build_seed_agents(context: ExperimentContext) -> Iterator[RunVariant]:
    check_demonstration_overlap(context, "alfworld-held-out")
    return build_seed_variants(context, "alfworld-held-out")


def _adapt_methods(variant: RunVariant) -> dict[str, tuple[RunVariant, RunVariant]]:
    """Return each method's variants before and after adaptation to the demonstrations."""
    domain = _KITCHENS | {"tasks": ["heat", "cool"]}
    fine_tuned = build_method_variant(variant, "LLM+FT")
    adapted = fine_tuned.derive_variant({"few_shot": get_few_shot_settings(domain, _DEMONSTRATION_COUNT)})
    double_steps = {"world_models.implanting.steps": 2 * variant.recipe.world_models.implanting.steps}
    return {
        WORMI_ROW: (variant, implant_demonstrations(variant, "new", domain, _DEMONSTRATION_COUNT)),
        "LLM+FT": (fine_tuned, adapted),
        "LLM+FT, twice the steps": (fine_tuned, adapted.derive_variant(double_steps)),
    }


def _evaluate_implant_and_removal(before: RunVariant, after: RunVariant) -> Iterator[TableCell]:
    rows = {"With the implant": after, "Once it is removed": after.remove_world_models("new")}
    for split, column in {_NEW_SPLIT: "the new domain", _OLD_SPLIT: "the old domains"}.items():
        outcomes_before = before.evaluate_split(split)
        yield make_result_cell("The first seed", "Before", column, outcomes_before)
        for row, variant in rows.items():
            outcomes = variant.evaluate_split(split)
            cell = make_result_cell("The first seed", row, column, outcomes)
            cell.figures["episodes with every action as before, %"] = Estimate(
                value=_compute_action_agreement(outcomes_before, outcomes)
            )
            yield cell


def _implant_task(variant: RunVariant, task: str) -> RunVariant:
    return implant_demonstrations(variant, task, _KITCHENS | {"tasks": task}, _DEMONSTRATION_COUNT)


def _compute_action_agreement(first: Sequence[EpisodeResult], second: Sequence[EpisodeResult]) -> float:
    """Return the percentage of paired episodes whose action sequences are equal."""
    actions = (
        [[decision.action for decision in outcome.decisions] for outcome in outcomes]
        for outcomes in (first, second)
    )
    return (
        100
        * sum(first_actions == second_actions for first_actions, second_actions in zip(*actions, strict=True))
        / len(first)
    )
