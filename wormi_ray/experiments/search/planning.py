"""Control with each model's plans in SuperTuxKart (tables 1 and 3)."""

from collections.abc import Iterator
from typing import Any

from wormi_ray.evaluation.metrics import count_distinct_games, summarize_episodes
from wormi_ray.experiments.cells import TableCell, count_faults, estimate_mean, estimate_rate, estimate_return
from wormi_ray.experiments.search import latency
from wormi_ray.experiments.search.common import build_filter_variant
from wormi_ray.experiments.variants import ExperimentContext, RunVariant

_TRACKS = ("fortmagma", "lighthouse", "snowmountain", "volcano_island")
_PLANNERS: dict[str, tuple[dict[str, Any], tuple[float, ...], float]] = {
    "PlaNet": ({"kind": "planet"}, (0.088, 3.078, 5.322, 0.928), 44.48),
    "Rollout": ({"kind": "open_loop", "search": "rollout", "k": 15}, (5.81, 2.64, 5.556, 1.53), 2.48),
    "Replay-L2": ({"kind": "open_loop", "search": "l2", "k": 10}, (4.35, 5.114, 4.956, 3.348), 0.84),
    "Replay-KL": ({"kind": "open_loop", "search": "kl"}, (4.774, 0.32, 15.664, 4.478), 1.88),
}
"""Each planner's settings, its published returns on `_TRACKS`, and its published milliseconds per plan."""
_SMALL_CEM = {"candidates": 64, "elites": 8, "iterations": 3}
_CPU_LAP_COUNT = 4


def compare_planners(context: ExperimentContext) -> Iterator[TableCell]:
    """Each model plans 20 actions from 15 noisy scripted laps a track, in one β-VAE's latents. In open loop
    it executes them all, as in the paper, and in closed loop only the first. A race ends after 2,500 steps.
    On a CPU, PlaNet drives with CEM cut to 64 candidates and 3 iterations, and is timed with the published
    1,000 and 10. There the vote drives 100 races a track, and the others 4, unless
    `evaluation.episodes` is set. Only the vote searches two memories.
    """
    context.reserve_settings("planner")
    variant = build_filter_variant(context, "supertuxkart", {"comparison.planners": {}})
    is_paper_scale = context.scale == "paper"
    tracks = context.limit_for_scale(variant.recipe.world_model_names)
    planner_configs = {
        row: variant.derive_variant({"planner": settings}).recipe.planner
        for row, (settings, _, _) in _PLANNERS.items()
    }
    latencies = variant.run_measurement(
        "Timing", variant.recipe.prediction.starts, latency.planning, tracks[0], planner_configs
    )
    for row, milliseconds in latencies.items():
        estimates = {"ms": estimate_mean(milliseconds, _PLANNERS[row][2])}
        yield TableCell(
            table="Time for a plan", row=row, column=tracks[0], figures=estimates, samples=len(milliseconds)
        )
    voting_variant = variant.derive_variant(
        {"planner": {"kind": "vote", "reflex": {"actions": [3, 4, 5]}}, "retrieval.k": 2}
    )
    for track in tracks:
        yield _evaluate_track("Closed loop", "The vote, with its reflex", track, voting_variant, None)
    lap_count = context.load_recipe(variant.name, _CPU_LAP_COUNT).evaluation.episodes
    episode_overrides = {} if is_paper_scale else {"evaluation.episodes": lap_count}
    for table, executed in {"Open loop": None, "Closed loop": 1}.items():
        for row, (settings, published_returns, _) in _PLANNERS.items():
            planner = settings | {"executed": executed} | ({} if is_paper_scale else {"cem": _SMALL_CEM})
            planner_variant = variant.derive_variant({"planner": planner} | episode_overrides)
            for track in tracks:
                yield _evaluate_track(
                    table,
                    row,
                    track,
                    planner_variant,
                    None if executed else dict(zip(_TRACKS, published_returns, strict=True)).get(track),
                )


def _evaluate_track(
    table: str, row: str, track: str, variant: RunVariant, published: float | None
) -> TableCell:
    outcomes = variant.evaluate_split(variant.recipe.domains[track])
    game_count = count_distinct_games(outcomes)
    estimates = {"return": estimate_return(outcomes, game_count, published)}
    if (success_rate := summarize_episodes(outcomes)["success_rate"]) is not None:
        estimates["laps finished, %"] = estimate_rate(success_rate, game_count)
    return TableCell(
        table=table,
        row=row,
        column=track,
        figures=estimates,
        samples=len(outcomes),
        lost_episodes=count_faults(outcomes),
    )
