"""The registry of experiments. Listing them imports none of their modules."""

from typing import Literal, NamedTuple

from wormi_ray.utils.errors import BadInput

Scale = Literal["quick", "cpu", "paper"]


class ExperimentSpec(NamedTuple):
    """An experiment's entry point, and the shipped recipes that it uses."""

    function: str
    """A path relative to this package. It takes a context and yields cells; its docstring is the protocol."""
    recipes: tuple[str, ...]
    summary: str
    splits: tuple[str, ...] = ()
    """The recipe's splits that it evaluates. It sets the environment arguments of any others itself."""


_VIRTUALHOME = ("virtualhome-cpu",)
_ALFWORLD_HELD_OUT = ("alfworld-held-out",)
_UNSEEN = ("unseen_tasks",)
_SEEN_AND_UNSEEN = ("seen", *_UNSEEN)
_ALL_SPLITS = ("seen", "unseen_scenes", *_UNSEEN)
EXPERIMENTS = {
    "alfworld": ExperimentSpec(
        "implanting.zero_shot.run_official_alfworld",
        ("alfworld-cpu",),
        "The official ALFWorld test games: also with no admissible commands, and with people's words",
    ),
    "zero-shot-virtualhome": ExperimentSpec(
        "implanting.zero_shot.run_virtualhome", _VIRTUALHOME, "WorMI's table 1, VirtualHome", _ALL_SPLITS
    ),
    "zero-shot-alfworld": ExperimentSpec(
        "implanting.zero_shot.run_alfworld", _ALFWORLD_HELD_OUT, "WorMI's table 1, ALFWorld", _ALL_SPLITS
    ),
    "few-shot-virtualhome": ExperimentSpec(
        "implanting.few_shot.run_virtualhome", _VIRTUALHOME, "WorMI's table 2, VirtualHome"
    ),
    "few-shot-alfworld": ExperimentSpec(
        "implanting.few_shot.run_alfworld", _ALFWORLD_HELD_OUT, "WorMI's table 2, ALFWorld"
    ),
    "new-domain": ExperimentSpec(
        "implanting.continual.run_new_domain",
        _ALFWORLD_HELD_OUT,
        "Implanting a new domain against fine-tuning, and removing it",
        _SEEN_AND_UNSEEN,
    ),
    "continual": ExperimentSpec(
        "implanting.continual.run_continual_learning",
        _ALFWORLD_HELD_OUT,
        "WorMI's figure 5, and what retrieval and attention add to the grown library",
    ),
    "retrieval": ExperimentSpec(
        "implanting.ablations.ablate_retrieval",
        _VIRTUALHOME,
        "WorMI's tables 3a, A.10 and A.11: -E, -R, -P and N = 12",
        _UNSEEN,
    ),
    "composition": ExperimentSpec(
        "implanting.ablations.ablate_composition",
        _VIRTUALHOME,
        "WorMI's tables 3b, 5 and A.12: -CONCAT, -ADD, -F, K, and Reptile against joint training",
        _SEEN_AND_UNSEEN,
    ),
    "objectives": ExperimentSpec(
        "implanting.ablations.ablate_objectives", _VIRTUALHOME, "Each training objective left out", _UNSEEN
    ),
    "untrained": ExperimentSpec(
        "implanting.ablations.ablate_training",
        _VIRTUALHOME,
        "WorMI's table A.9: untrained world models",
        _UNSEEN,
    ),
    "reasoners": ExperimentSpec(
        "implanting.ablations.compare_reasoners",
        _VIRTUALHOME,
        "WorMI's tables 4 and A.7: the reasoner's size, and one that sees pictures",
        _UNSEEN,
    ),
    "instructions": ExperimentSpec(
        "implanting.zero_shot.run_complex_instructions",
        _VIRTUALHOME,
        "WorMI's table 6: long-horizon and multiple instructions",
    ),
    "attention": ExperimentSpec(
        "implanting.attention.run_case_studies", _VIRTUALHOME, "WorMI's three case studies of appendix D.1"
    ),
    "resources": ExperimentSpec(
        "implanting.resource_usage.measure_resource_usage",
        _VIRTUALHOME,
        "WorMI's table A.8: time and memory",
        _UNSEEN,
    ),
    "predictions": ExperimentSpec(
        "search.prediction.compare_predictors",
        ("supertuxkart", "atari", "crafter"),
        "Search, figures 3 to 5 and 8: KL, L1 and SSIM, with and without actions",
    ),
    "trajectories": ExperimentSpec(
        "search.memory_size.compare_memory_sizes",
        ("supertuxkart", "crafter"),
        "Search, figures 7, 18 and 28 and table 2: error, coverage and time by memory size",
    ),
    "planning": ExperimentSpec(
        "search.planning.compare_planners",
        ("supertuxkart",),
        "Search, tables 1 and 3: returns in open and closed loop, and the time of a plan",
    ),
}


def find_experiment(name: str) -> ExperimentSpec:
    """Return the experiment registered as `name`, or raise `BadInput`."""
    if name not in EXPERIMENTS:
        raise BadInput(f"no experiment is named {name}: there are {', '.join(EXPERIMENTS)}")
    return EXPERIMENTS[name]
