"""Zero-shot evaluation in unseen domains (tables 1 and 6)."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from wormi_ray.experiments.cells import TableCell, make_result_cell
from wormi_ray.experiments.implanting.common import (
    BASELINES,
    WORMI_ROW,
    build_method_variant,
    build_seed_variants,
    name_published_metrics,
)
from wormi_ray.experiments.variants import ExperimentContext, RunVariant

_COLUMNS = {"seen": "seen", "unseen_scenes": "unseen scenes", "unseen_tasks": "unseen tasks and scenes"}
_PUBLISHED_VIRTUALHOME = {
    WORMI_ROW: [(85.78, 10.76), (80.26, 12.42), (66.12, 15.17)],
    "ZSP": [(11.15, 29.02), (8.95, 29.25), (8.19, 29.36)],
    "LLM+FT": [(58.55, 17.37), (53.42, 17.70), (42.82, 20.79)],
    "LLM-Planner": [(35.67, 27.15), (28.55, 27.04), (21.45, 27.73)],
    "SayCanPay": [(69.88, 14.53), (64.74, 15.64), (45.71, 19.04)],
}
_PUBLISHED_ALFWORLD = {
    WORMI_ROW: [(62.51, 9.96), (52.67, 17.74), (51.67, 20.18)],
    "ZSP": [(2.30, 49.34), (2.26, 49.04), (2.13, 49.68)],
    "LLM+FT": [(45.72, 14.63), (29.26, 38.49), (29.40, 46.84)],
    "LLM-Planner": [(17.73, 32.09), (18.63, 40.50), (12.31, 46.33)],
    "SayCanPay": [(40.67, 18.37), (34.10, 20.82), (39.66, 23.86)],
}
_PUBLISHED_COMPLEX: dict[str, list[tuple[float, ...]]] = {
    WORMI_ROW: [(19.61, 49.35, 53.15), (20.26, 60.62, 43.49)],
    "LLM+FT": [(), ()],
    "LLM-Planner": [(0.65, 17.16, 86.12), (1.31, 29.02, 85.17)],
    "SayCanPay": [(6.54, 39.22, 57.87), (6.54, 42.32, 57.94)],
}
_INSTRUCTION_FORMS = {"sequence": "long-horizon", "multiple": "multiple"}


def run_official_alfworld(context: ExperimentContext) -> Iterator[TableCell]:
    """One try at each of the 134 `valid_unseen` games, in at most 50 steps, by an agent trained on `fit`.
    The last row has 3 seeds. The others play the fast engine. Among admissible commands, decoding penalises
    repetition. The published figure is a 7B model's.
    """
    env_args = {"split": "valid_unseen"}
    table = "ALFWorld, valid_unseen"
    seed_variants = map(_select_all_games, build_seed_variants(context, "alfworld-cpu"))
    first_variant = next(seed_variants)
    yield make_result_cell(
        table,
        "Not shown the admissible commands",
        WORMI_ROW,
        first_variant.derive_variant({"decoding.constrained": False}).evaluate_split(env_args),
    )
    yield make_result_cell(
        table,
        "Shown them, with people's instructions",
        WORMI_ROW,
        first_variant.evaluate_split(env_args | {"instructions": "human"}),
    )
    outcomes = (
        variant.evaluate_split(env_args | {"engine": "stock"})
        for variant in chain([first_variant], seed_variants)
    )
    yield make_result_cell(
        table, "Shown them, on the stock engine", WORMI_ROW, *outcomes, published={"success": 97.8}
    )


def run_virtualhome(context: ExperimentContext) -> Iterator[TableCell]:
    """Trained on 16 tasks in 6 scenes, with at most 30 steps. The last row has 3 seeds, which each play every
    pair of task and scene, and `seen` from 100 starts. The others play the first 100 of each column. All
    choose among the admissible commands. Training swaps the names of objects at random, among those in the
    seen scenes, and so may write an unseen instruction by chance.
    """
    yield from _evaluate_methods(
        "VirtualHome", context.build_variant("virtualhome-cpu"), _PUBLISHED_VIRTUALHOME, "success"
    )
    seed_variants = list(build_seed_variants(context, "virtualhome-cpu"))
    for (split, column), published_values in context.limit_for_scale(
        list(zip(_COLUMNS.items(), _PUBLISHED_VIRTUALHOME[WORMI_ROW], strict=True))
    ):
        variants = (
            seed_variants if split == "seen" else [_select_all_games(variant) for variant in seed_variants]
        )
        yield make_result_cell(
            "VirtualHome",
            "WorMI, 3 seeds, all pairs",
            column,
            *(variant.evaluate_split(split) for variant in variants),
            published=name_published_metrics(published_values),
        )


def run_alfworld(context: ExperimentContext) -> Iterator[TableCell]:
    """Trained on bathrooms, bedrooms and living rooms. `seen` is their official test games. The unseen scenes
    are kitchens, and the unseen tasks heating and cooling. At most 50 steps, among the admissible commands.
    The CPU recipe's training swaps names and adds synthetic tasks. Its settings were chosen on other kitchen
    games.
    """
    yield from _evaluate_methods(
        "ALFWorld", context.build_variant("alfworld-held-out"), _PUBLISHED_ALFWORLD, "sub-goals"
    )


def run_complex_instructions(context: ExperimentContext) -> Iterator[TableCell]:
    """Three unseen tasks in an unseen scene, in at most 90 steps. In a long-horizon instruction, a task done
    out of turn never counts. The sub-goal rate is the paper's goal-condition rate. All but the last row train
    on such instructions too, made of the seen tasks in the seen scenes.
    """
    single_task_variant = context.build_variant("virtualhome-cpu")
    step_limit = {"max_episode_steps": 90}
    complex_task_variant = single_task_variant.derive_variant(
        {
            "demonstrations.env_args": {"split": "train", "instructions": ["single", *_INSTRUCTION_FORMS]}
            | step_limit
        }
    )
    table = "Complex instructions"
    for row, published_values in _PUBLISHED_COMPLEX.items():
        for (form, column), form_values in zip(_INSTRUCTION_FORMS.items(), published_values, strict=True):
            outcomes = build_method_variant(complex_task_variant, row).evaluate_split(
                {"split": "unseen_tasks", "instructions": form} | step_limit
            )
            published = dict(zip(("success", "sub-goals", "steps"), form_values, strict=False))
            yield make_result_cell(table, row, column, outcomes, published=published)
    for form, column in _INSTRUCTION_FORMS.items():
        outcomes = single_task_variant.evaluate_split(
            {"split": "unseen_tasks", "instructions": form} | step_limit
        )
        yield make_result_cell(table, "WorMI, trained on single tasks only", column, outcomes)


def _select_all_games(variant: RunVariant) -> RunVariant:
    """Derive a variant that evaluates every game, unless the user has set `evaluation.episodes`."""
    episode_count = variant.context.load_recipe(variant.name, episode_count=None).evaluation.episodes
    return variant.derive_variant({"evaluation.episodes": episode_count})


def _evaluate_methods(
    table: str,
    variant: RunVariant,
    published_by_row: Mapping[str, Sequence[Sequence[float]]],
    primary_metric: str,
) -> Iterator[TableCell]:
    for row in (WORMI_ROW, *BASELINES):
        for index, (split, column) in enumerate(variant.context.limit_for_scale(list(_COLUMNS.items()))):
            published = name_published_metrics(published_by_row[row][index], primary_metric)
            yield make_result_cell(
                table,
                row,
                column,
                build_method_variant(variant, row).evaluate_split(split),
                published=published,
                primary_metric=primary_metric,
            )
