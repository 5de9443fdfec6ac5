"""Ablations on VirtualHome's unseen tasks and scenes (tables 3 to 5 and appendix D)."""

import random
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.experiments.cells import TableCell, make_result_cell
from wormi_ray.experiments.implanting.common import (
    WORMI_ROW,
    build_method_variant,
    evaluate_best_single_model,
    get_no_primer_overrides,
    name_published_metrics,
)
from wormi_ray.experiments.variants import ExperimentContext, RunVariant
from wormi_ray.implanting.config import WorldModelConfig
from wormi_ray.implanting.world_models.trainer import WorldModelTrainer
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.storage.atomic import replace_atomically
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator

_SPLIT = "unseen_tasks"
_PUBLISHED_WORMI = (66.12, 15.17)
_PUBLISHED_BY_K = {
    1: (42.75, 20.54),
    2: (62.94, 17.21),
    3: _PUBLISHED_WORMI,
    4: (61.96, 16.68),
    5: (),
    6: (48.23, 18.93),
}
_PUBLISHED_BY_UNTRAINED_COUNT = {0: _PUBLISHED_WORMI, 1: (66.67, 14.96), 2: (58.58, 16.00), 3: (38.03, 21.42)}
_UNTRAINED_SUBSET_COUNT = 4
_ADAPTER_NOISE_STD = 0.25
_UNWEIGHTED_ROW = "WorMI, not weighted by distance"
_NO_PRIOR = {"retrieval.sharpness": 0}
_REASONERS = {
    "cpu": {"135M [1B]": "HuggingFaceTB/SmolLM2-135M", "360M [3B]": "HuggingFaceTB/SmolLM2-360M"},
    "paper": {
        "1B": "meta-llama/Llama-3.2-1B",
        "3B": "meta-llama/Llama-3.2-3B",
        "8B [11B]": "meta-llama/Llama-3.1-8B",
    },
}
_PUBLISHED_BY_REASONER = {
    WORMI_ROW: [(49.65, 18.99), _PUBLISHED_WORMI, (71.18, 13.95)],
    "LLM-Planner": [(9.93, 27.37), (21.45, 27.73), (51.11, 18.33)],
    "SayCanPay": [(42.22, 21.34), (45.71, 19.04), (49.28, 18.88)],
}
"""The published success rate and pending steps with reasoners of 1B, 3B and 11B parameters."""
VISION_LANGUAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

RowSpecs = Mapping[str, tuple[Mapping[str, Any], tuple[float, ...]]]
"""For each row, its overrides, and the published success rate and pending steps."""


def ablate_retrieval(context: ExperimentContext) -> Iterator[TableCell]:
    """VirtualHome's unseen tasks and scenes. -E takes all six world models, -R draws three for each episode,
    and -P compares whole sets of embeddings. For N = 12, each scene's tasks are split in two. -E and -R
    aren't weighted by distance, so compare them with the rows that say so.
    """
    task_groups = {"devices": ["turn_on", "open"], "moving": ["put_on", "place_in"]}
    for column, variant in _build_libraries(context).items():
        domains = variant.requested_recipe.domains.items()
        twelve_domains = {
            "domains": {
                f"{name}-{group}": args | {"tasks": tasks}
                for name, args in domains
                for group, tasks in task_groups.items()
            },
            "demonstrations.episodes": variant.recipe.demonstrations.episodes // 2,
            "world_models.training.steps": variant.recipe.world_models.training.steps // 2,
        }
        rows: RowSpecs = {
            WORMI_ROW: ({}, _PUBLISHED_WORMI),
            _UNWEIGHTED_ROW: (_NO_PRIOR, ()),
            "WorMI-E": ({"retrieval.k": 6} | _NO_PRIOR, (48.63, 18.93)),
            "WorMI-R": ({"retrieval.by": "random"}, (62.04, 16.96)),
            "WorMI-P": ({"retrieval.prototypes": 10**6}, (66.54, 15.04)),
            "WorMI, N = 12": (twelve_domains, (66.51, 14.90)),
            f"{_UNWEIGHTED_ROW}, N = 12": (twelve_domains | _NO_PRIOR, ()),
            "WorMI-R, N = 12": (twelve_domains | {"retrieval.by": "random"}, (51.17, 19.22)),
        }
        yield from _evaluate_rows("Retrieval", column, variant, rows)


def ablate_composition(context: ExperimentContext) -> Iterator[TableCell]:
    """VirtualHome's unseen tasks and scenes. -CONCAT and -ADD each train a composer of their own. -F is K =
    1. The best single world model is the best of the six on these same episodes, which favours it. -CONCAT,
    -ADD and the table of K aren't weighted by distance, so compare them with the second row.
    """
    rows: RowSpecs = {
        WORMI_ROW: ({}, _PUBLISHED_WORMI),
        _UNWEIGHTED_ROW: (_NO_PRIOR, ()),
        "WorMI-CONCAT": ({"composer.fusion": "concat"}, (47.79, 20.03)),
        "WorMI-ADD": ({"composer.fusion": "add"}, (56.47, 17.43)),
        "WorMI-F": ({"retrieval.k": 1}, _PUBLISHED_BY_K[1]),
        "Joint training in place of Reptile": ({"composer.learning": "joint"}, ()),
        "An untrained composer": ({"composer.meta_steps": 0}, ()),
    }
    for column, variant in _build_libraries(context).items():
        yield from _evaluate_rows("Composition", column, variant, rows)
        yield make_result_cell(
            "Composition", "The best single world model", column, evaluate_best_single_model(variant, _SPLIT)
        )
        for k in context.limit_for_scale(list(_PUBLISHED_BY_K)):
            outcomes = variant.derive_variant({"retrieval.k": k} | _NO_PRIOR).evaluate_split(_SPLIT)
            yield make_result_cell(
                "K, the world models retrieved",
                k,
                column,
                outcomes,
                published=name_published_metrics(_PUBLISHED_BY_K[k]),
            )
        for row, k, published_values in ((WORMI_ROW, 3, (85.78, 10.76)), ("WorMI-F", 1, (82.72, 11.16))):
            outcomes = variant.derive_variant({"retrieval.k": k}).evaluate_split("seen")
            yield make_result_cell(
                "Seen tasks and scenes",
                row,
                column,
                outcomes,
                published=name_published_metrics(published_values),
            )


def ablate_objectives(context: ExperimentContext) -> Iterator[TableCell]:
    """VirtualHome's unseen tasks and scenes. Each row trains the whole library again."""
    rows: RowSpecs = {
        f"Without {name}": ({f"world_models.objectives.{name}": 0}, ())
        for name in ("affordance", "dynamics", "behaviour")
    }
    no_renaming = {f"world_models.{stage}.renaming": 0 for stage in ("primer", "training")}
    rows = {WORMI_ROW: ({}, _PUBLISHED_WORMI), **rows, "Without renaming": (no_renaming, ())}
    yield from _evaluate_rows(
        "Training",
        WORMI_ROW,
        context.build_variant("virtualhome-cpu"),
        dict(context.limit_for_scale(list(rows.items()), 2)),
    )


def ablate_training(context: ExperimentContext) -> Iterator[TableCell]:
    """VirtualHome's unseen tasks and scenes. Some of the six world models get their base's weights, and keep
    their prototypes. The composer isn't trained again. Each quarter of the episodes has another draw of them.
    When the reasoner is the base, attention discounts a state near the reasoner's by design. So the second
    column has adapters of random weights, so large that this doesn't catch them.
    """
    variant = context.divide_episodes("virtualhome-cpu", _UNTRAINED_SUBSET_COUNT).build_variant(
        "virtualhome-cpu"
    )
    first_seed = variant.recipe.evaluation.seed
    episode_count = variant.recipe.evaluation.episodes
    noise_by_column = {"the base's weights": 0.0} | (
        {"random adapters": _ADAPTER_NOISE_STD} if variant.recipe.world_models.kind == "adapter" else {}
    )
    for (column, noise_std), count in product(
        noise_by_column.items(), context.limit_for_scale(sorted(_PUBLISHED_BY_UNTRAINED_COUNT, reverse=True))
    ):
        outcomes = []
        for subset_index in context.limit_for_scale(range(_UNTRAINED_SUBSET_COUNT)):
            names = sorted(random.Random(subset_index).sample(variant.recipe.world_model_names, 6)[:count])
            untrained_variant = (
                variant.apply_edit(
                    ["untrain", names, noise_std], partial(_reset_variant_models, names, noise_std)
                )
                if names
                else variant
            )
            outcomes += untrained_variant.derive_variant(
                {"evaluation.seed": first_seed + subset_index * episode_count}
            ).evaluate_split(_SPLIT)
        published = {} if noise_std else name_published_metrics(_PUBLISHED_BY_UNTRAINED_COUNT[count])
        yield make_result_cell("Untrained world models, of six", count, column, outcomes, published=published)


def compare_reasoners(context: ExperimentContext) -> Iterator[TableCell]:
    """VirtualHome's unseen tasks and scenes, with the same world models. A reasoner is joined at its last
    layer. Its figures stand beside those of the paper's size in square brackets. The vision-language reasoner
    also sees each observation, drawn from the scene graph at 256 pixels.
    """
    variant = context.build_variant("virtualhome-cpu")
    reasoners = _REASONERS.get(context.scale, {"small": variant.recipe.composer.reasoner})
    for index, (size, model) in enumerate(reasoners.items()):
        reasoner_variant = variant.derive_variant({"composer.reasoner": model, "composer.layers": [[-1, -1]]})
        for row, published_values in _PUBLISHED_BY_REASONER.items():
            yield make_result_cell(
                "The reasoner's size",
                row,
                size,
                build_method_variant(reasoner_variant, row).evaluate_split(_SPLIT),
                published=name_published_metrics(published_values[index]),
            )
    rows: RowSpecs = {
        "Text alone": ({}, _PUBLISHED_WORMI),
        "SmolVLM-256M, with pictures": (
            {"composer.reasoner": VISION_LANGUAGE_MODEL, "composer.layers": [[-1, -1]]},
            (57.65, 17.21),
        ),
    }
    yield from _evaluate_rows("A vision-language reasoner", WORMI_ROW, variant, rows)


def _build_libraries(context: ExperimentContext) -> dict[str, RunVariant]:
    """Build the library with and without a primer, by column: models that share one behave similarly."""
    primer_variant = context.build_variant("virtualhome-cpu")
    if not primer_variant.recipe.world_models.primer.steps:
        return {"separate world models": primer_variant}
    libraries = {"with the primer": primer_variant}
    if context.scale != "quick":
        overrides = get_no_primer_overrides(primer_variant.requested_recipe)
        libraries["separate world models"] = primer_variant.derive_variant(overrides)
    return libraries


def _evaluate_rows(table: str, column: str, variant: RunVariant, rows: RowSpecs) -> Iterator[TableCell]:
    for row, (overrides, published_values) in rows.items():
        yield make_result_cell(
            table,
            row,
            column,
            variant.derive_variant(overrides).evaluate_split(_SPLIT),
            published=name_published_metrics(published_values),
        )


def _reset_variant_models(names: list[str], noise_std: float, variant: RunVariant) -> None:
    world_models = variant.run.get_world_models()
    allocator = variant.context.allocator
    job = partial(
        _reset_world_models,
        [world_models[name] for name in names],
        noise_std,
        variant.recipe.world_models,
        variant.method.get_device_config(allocator),
    )
    run_tasks("Resetting world models", len(names), [job], allocator.compute_task_resources(1))


def _reset_world_models(
    world_models: list[WorldModelDirectory],
    noise_std: float,
    config: WorldModelConfig,
    device_config: DeviceConfig,
) -> ProgressGenerator[None]:
    trainer = WorldModelTrainer(config, device_config, None, seed=0)
    for world_model in world_models:
        with replace_atomically(world_model.directory) as staging_path:
            trainer.save(staging_path)
            if noise_std:
                weights = load_file(file := staging_path / "adapter_model.safetensors")
                file.unlink()  # `weights` are memory-mapped from this file
                save_file(
                    {
                        name: weight if weight.any() else noise_std * torch.randn_like(weight)
                        for name, weight in weights.items()
                    },
                    file,
                )
            for metadata_file in (world_model.manifest_file, world_model.prototypes_file):
                shutil.copy(metadata_file, staging_path)
        yield 1
