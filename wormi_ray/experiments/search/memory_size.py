"""Error, coverage and latency by the number of stored trajectories (figures 7, 18 and 28, table 2)."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from scipy.stats import pearsonr

from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.experiments.cells import Estimate, TableCell, estimate_mean
from wormi_ray.experiments.search import latency
from wormi_ray.experiments.search.common import (
    PREDICTORS,
    build_filter_variant,
    make_prediction_cells,
    measure_variant_predictions,
)
from wormi_ray.experiments.variants import STATES_DIRECTORY, ExperimentContext, RunVariant
from wormi_ray.pipeline.implant import implant_world_model
from wormi_ray.search.memory import Memory
from wormi_ray.search.prediction_metrics import PredictionMetrics
from wormi_ray.storage.atomic import create_scratch_directory

_TRACKS = {track: {"track": track} for track in ("lighthouse", "snowmountain")}
_STUDIES = {
    "crafter": ({}, (10, 20, 30, 40, 50, 60, 70, 80)),
    "supertuxkart": ({"domains": _TRACKS, "evaluation.splits": {}}, (5, 6, 7, 8, 9, 10, 15, 20, 30)),
}
_PUBLISHED_CORRELATIONS = {"planet": -0.8269, "rollout": -0.6709, "l2": -0.6711, "kl": -0.6366}
_SECTOR_AXIS_COUNT = 10


def compare_memory_sizes(context: ExperimentContext) -> Iterator[TableCell]:
    """One β-VAE for each environment, fitted once. Each row stores the given number of episodes, from the
    first, and trains a PlaNet on just those. All rows predict from the same 100 held-out starts. A sector is
    a sign pattern of the full memory's first 10 principal components, and coverage is the fraction of the
    1,024 sectors in which a memory has a step. These memories are implanted, so a decoded frame has its
    memory's mean residual added.
    """
    for recipe_name, (overrides, episode_counts) in context.limit_for_scale(list(_STUDIES.items())):
        full_variant = build_filter_variant(
            context, recipe_name, overrides | {"demonstrations.episodes": episode_counts[-1]}
        )
        variants_by_size = {
            episode_count: full_variant.apply_edit(
                ["first", episode_count], partial(_truncate_memories, episode_count)
            )
            for episode_count in (episode_counts if context.scale != "quick" else (1, 2))
        }
        for domain in full_variant.recipe.world_model_names:
            metrics_by_size = {
                episode_count: measure_variant_predictions(variant, domain)
                for episode_count, variant in variants_by_size.items()
            }
            for episode_count, metrics in metrics_by_size.items():
                yield from make_prediction_cells(
                    f"{domain}, by episodes remembered", episode_count, metrics, PREDICTORS
                )
            yield from _make_coverage_cells(
                domain,
                [_count_sectors(variant, full_variant, domain) for variant in variants_by_size.values()],
                metrics_by_size,
            )
        if recipe_name == "crafter":
            yield from _make_latency_cells(variants_by_size)


def _truncate_memories(episode_count: int, variant: RunVariant) -> None:
    """Rebuild each memory from its first `episode_count` episodes (one per file), with the same encoder."""
    run = variant.run
    for name in variant.recipe.world_model_names:
        run.remove_world_model(name)
        with create_scratch_directory(variant.context.directory) as subset_directory:
            for file in EpisodeDataset(run.episodes / name).files[:episode_count]:
                os.link(file, subset_directory / file.name)
            implant_world_model(run, EpisodeDataset(subset_directory), name, {})
    variant.method.build_agent(variant.context.allocator, variant.context.directory / STATES_DIRECTORY)


def _count_sectors(variant: RunVariant, full_variant: RunVariant, domain: str) -> int:
    latents, all_latents = (
        Memory.open(source.run.get_world_model(domain).memory_directory).latents.mean
        for source in (variant, full_variant)
    )
    center = all_latents.mean(0)
    axes = np.linalg.svd(all_latents - center, full_matrices=False)[2][:_SECTOR_AXIS_COUNT]
    return len(np.unique((latents - center) @ axes.T > 0, axis=0))


def _make_coverage_cells(
    domain: str, coverage: Sequence[int], metrics_by_size: Mapping[int, PredictionMetrics]
) -> Iterator[TableCell]:
    for episode_count, sector_count in zip(metrics_by_size, coverage, strict=True):
        estimates = {"%": Estimate(value=100 * sector_count / 2**_SECTOR_AXIS_COUNT)}
        table = "Coverage, by episodes remembered"
        yield TableCell(table=table, row=str(episode_count), column=domain, figures=estimates, samples=1)
    for predictor, column in PREDICTORS.items():
        errors = [np.mean(metrics.predictors[predictor].kl or ()) for metrics in metrics_by_size.values()]
        for sector_count, error in dict(zip(coverage, errors, strict=True)).items():
            table = f"{domain}, by sectors covered"
            estimates = {"KL over the 20 steps": Estimate(value=error)}
            yield TableCell(table=table, row=str(sector_count), column=column, figures=estimates, samples=1)
        if np.ptp(errors) and np.ptp(coverage):
            result = pearsonr(coverage, errors)
            estimate = Estimate(
                value=result.statistic,
                interval=result.confidence_interval(),
                published=_PUBLISHED_CORRELATIONS.get(predictor),
            )
            table = "Coverage against KL, averaged over the 20 steps"
            yield TableCell(
                table=table, row=domain, column=column, figures={"Pearson's r": estimate}, samples=len(errors)
            )


def _make_latency_cells(variants_by_size: Mapping[int, RunVariant]) -> Iterator[TableCell]:
    for horizon in (1, 20):
        for variant in variants_by_size.values():
            (domain,) = variant.recipe.world_model_names
            latencies = variant.run_measurement(
                "Timing", variant.recipe.prediction.starts, latency.imagining, domain, horizon
            )
            table = f"Time for a horizon of {horizon}, by steps in memory"
            step_count = variant.run.get_world_model(domain).manifest.steps
            for predictor, milliseconds in latencies.items():
                yield TableCell(
                    table=table,
                    row=str(step_count),
                    column=PREDICTORS[predictor],
                    figures={"ms": estimate_mean(milliseconds)},
                    samples=len(milliseconds),
                )
