"""World-level attention when each world model covers a part of a task (appendix D.1)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from wormi_ray.evaluation.metrics import EpisodeResult, drop_replays
from wormi_ray.experiments.cells import TableCell, count_faults, estimate_mean
from wormi_ray.experiments.implanting.common import get_no_primer_overrides
from wormi_ray.experiments.variants import ExperimentContext

_OTHER_GOALS = ["Place breadslice in microwave", "Place milk in fridge", "Turn on tv"]
_MUG_GOALS = ["Put mug on sofa"]
_CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Object existence: Place pie in microwave": (
        {
            "A1-no-pie": {"houses": 18, "goals": _OTHER_GOALS},
            "A2-no-pie": {"houses": 22, "goals": _OTHER_GOALS},
            "A3-pie": {
                "houses": 20,
                "goals": [*_OTHER_GOALS, "Place pie in fridge", "Put pie on coffeetable"],
            },
        },
        {"goals": ["Place pie in microwave"]},
    ),
    "Object position: Put mug on sofa, with the mug in the living room": (
        {
            "B1-mug-in-bedroom": {"houses": 18, "goals": _MUG_GOALS},
            "B2-mug-in-kitchen": {"houses": 26, "goals": _MUG_GOALS},
            "B3-mug-in-living-room": {"houses": 22, "goals": _MUG_GOALS},
        },
        {"houses": [6, 7, 8], "goals": _MUG_GOALS},
    ),
    "Task decomposition: Place plum in cabinet": (
        {
            "C1-cabinet": {"goals": ["Place mug in cabinet", "Place paper in cabinet"]},
            "C2-neither": {"goals": ["Turn on tv", "Put book on desk"]},
            "C3-plum": {"goals": ["Place plum in fridge", "Put plum on sofa"]},
        },
        {"goals": ["Place plum in cabinet"]},
    ),
}


def run_case_studies(context: ExperimentContext) -> Iterator[TableCell]:
    """Three world models that share nothing, trained with no renaming in seen scenes, play one instruction in
    unseen scenes. A value is a world model's mean attention over a phase of an episode. Uniform is 33.3.
    """
    for table, (domains, target_args) in context.limit_for_scale(list(_CASES.items())):
        overrides = get_no_primer_overrides(context.load_recipe("virtualhome-cpu")) | {
            "domains": domains,
            "world_models.training.renaming": 0,
        }
        variant = context.build_variant("virtualhome-cpu", overrides)
        for sharpness in sorted({0, variant.recipe.retrieval.sharpness}):
            weighting = "weighted by distance" if sharpness else "learned alone"
            weighted_variant = variant.derive_variant({"retrieval.sharpness": sharpness})
            outcomes = weighted_variant.evaluate_split({"split": "unseen_tasks"} | target_args)
            for (phase, name), values in _collect_attention(outcomes, list(domains)).items():
                estimates = {"attention, %": estimate_mean(values)}
                yield TableCell(
                    table=table,
                    row=f"{phase}, {weighting}",
                    column=name,
                    figures=estimates,
                    samples=len(values),
                    lost_episodes=count_faults(outcomes),
                )


def _collect_attention(
    outcomes: Sequence[EpisodeResult], names: Sequence[str]
) -> dict[tuple[str, str], list[float]]:
    """Return each distinct episode's mean attention in percent, by (phase, world model name)."""
    percentages = defaultdict(list)
    for outcome in drop_replays(outcomes):
        decisions = outcome.decisions
        grab_end = next(
            (index + 1 for index, decision in enumerate(decisions) if decision.action.startswith("grab")),
            len(decisions),
        )
        for phase, phase_decisions in {
            "Until it grabs": decisions[:grab_end],
            "Afterwards": decisions[grab_end:],
        }.items():
            for name in names if phase_decisions else ():
                weights = (
                    model.attention
                    for decision in phase_decisions
                    for model in decision.world_models
                    if model.name == name
                )
                percentages[phase, name].append(100 * fmean(weights))
    return percentages
