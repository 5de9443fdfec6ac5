"""Experiments run on the real environments with tiny models, and their tables report the measurements."""

import json
import math

import pytest
from PIL import Image
from scipy.stats import binomtest, ttest_1samp

from tiny_models import write_model, write_vision_language_model
from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.experiments.cells import estimate_mean, make_result_cell
from wormi_ray.experiments.implanting import ablations, attention, continual, few_shot, zero_shot
from wormi_ray.experiments.implanting.common import build_seed_variants
from wormi_ray.experiments.registry import EXPERIMENTS
from wormi_ray.experiments.scales import load_experiment_recipe
from wormi_ray.experiments.search import planning, prediction
from wormi_ray.experiments.tables import ExperimentResults
from wormi_ray.experiments.variants import ExperimentContext, RunVariant
from wormi_ray.utils.errors import BadInput

EXPECTED_ROWS = {
    "alfworld": "Not shown the admissible commands",
    "zero-shot-virtualhome": "SayCanPay",
    "zero-shot-alfworld": "LLM-Planner",
    "few-shot-virtualhome": "WorMI, the composer alone",
    "few-shot-alfworld": "WorMI, by implanting",
    "new-domain": "LLM+FT, twice the steps",
    "continual": "Remove heat",
    "retrieval": "WorMI-R, N = 12",
    "composition": "WorMI-CONCAT",
    "objectives": "Without affordance",
    "untrained": "3",
    "reasoners": "SmolVLM-256M, with pictures",
    "instructions": "WorMI, trained on single tasks only",
    "attention": "Until it grabs, learned alone",
    "resources": "ZSP",
    "predictions": "crafter",
    "trajectories": "2",
    "planning": "Replay-KL",
}


@pytest.fixture(scope="module")
def run_quick_experiment(tmp_path_factory, run_cli, cluster, models):
    directory = tmp_path_factory.mktemp("experiments")
    model = write_model(directory / "model", layer_count=2, context_length=8192)
    tiny_model_overrides = [
        f"world_models.base={model}",
        f"composer.reasoner={model}",
        f"retrieval.embedder={models['embedder']}",
    ]

    def run(name):
        is_search = EXPERIMENTS[name].function.startswith("search")
        overrides = ["device=cpu"] if is_search else ["device=cpu", *tiny_model_overrides]
        options = [part for override in overrides for part in ("--set", override)]
        return run_cli(
            "experiment", name, "--scale", "quick", "--out", run.output_directory, "--json", *options
        ).json()

    run.output_directory = directory / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ablations,
            "VISION_LANGUAGE_MODEL",
            write_vision_language_model(directory / "vision-language-model"),
        )
        yield run


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_quick_experiment_writes_tables_and_plot(run_quick_experiment, name, monkeypatch):
    evaluate_split = RunVariant.evaluate_split

    def evaluate_registered_split(variant, split):
        assert not isinstance(split, str) or split in EXPERIMENTS[name].splits
        return evaluate_split(variant, split)

    monkeypatch.setattr(RunVariant, "evaluate_split", evaluate_registered_split)
    result = run_quick_experiment(name)
    assert result["complete"] and result == json.loads(
        (run_quick_experiment.output_directory / f"{name}.json").read_text()
    )
    cell_keys = [(cell["table"], cell["row"], cell["column"]) for cell in result["cells"]]
    assert len(set(cell_keys)) == len(cell_keys)
    assert all(
        math.isfinite(estimate["value"]) for cell in result["cells"] for estimate in cell["figures"].values()
    )
    assert (
        f"\n| {EXPECTED_ROWS[name]} | " in (run_quick_experiment.output_directory / f"{name}.md").read_text()
    )
    assert (
        len(Image.open(run_quick_experiment.output_directory / f"{name}.png").convert("RGB").getcolors(2**24))
        > 2
    )


def test_new_domain_reuses_results_in_which_removal_restores_actions(run_quick_experiment, monkeypatch):
    first = run_quick_experiment("new-domain")
    monkeypatch.setattr(RunVariant, "_record_build_time", lambda *_: pytest.fail("built again"))
    monkeypatch.setattr(
        "wormi_ray.pipeline.evaluate.run_episode_tasks", lambda *_: pytest.fail("played again")
    )
    assert run_quick_experiment("new-domain") == first
    removal_estimates = [cell["figures"] for cell in first["cells"] if cell["row"].endswith("removed")]
    assert [
        estimates["episodes with every action as before, %"]["value"] for estimates in removal_estimates
    ] == [100, 100]


@pytest.mark.parametrize(
    ("overrides", "expected_episodes"),
    [
        ({}, 4),
        ({"evaluation.episodes": 7}, 7),
        ({"evaluation": {"episodes": 7}}, 7),
        ({"evaluation": {"batch_size": 2}}, 4),
    ],
)
def test_load_recipe_prefers_user_episode_count(tmp_path, overrides, expected_episodes):
    recipe = ExperimentContext(tmp_path, "cpu", overrides, None).load_recipe("supertuxkart", 4)
    assert recipe.evaluation.episodes == expected_episodes


def test_experiment_recipe_applies_user_overrides_last():
    recipe = load_experiment_recipe("cpu", "crafter", {"encoder.epochs": 3, "prediction.starts": 2})
    assert (recipe.encoder.kind, recipe.encoder.epochs, recipe.prediction.starts) == ("vae", 3, 2)


class EvaluationReached(Exception):
    pass


def get_first_evaluated_recipe(monkeypatch, tmp_path, experiment, overrides):
    def evaluate_split(variant, split):
        raise EvaluationReached(variant.recipe)

    monkeypatch.setattr(RunVariant, "build_run", lambda variant, _: variant)
    monkeypatch.setattr(RunVariant, "apply_edit", lambda variant, *_: variant)
    monkeypatch.setattr(few_shot, "implant_demonstrations", lambda variant, *_: variant)
    monkeypatch.setattr(RunVariant, "evaluate_split", evaluate_split)
    with pytest.raises(EvaluationReached) as exception_info:
        next(experiment(ExperimentContext(tmp_path, "cpu", overrides, None)))
    return exception_info.value.args[0]


@pytest.mark.parametrize(
    ("experiment", "expected_by_default", "expected_for_twenty"),
    [
        (zero_shot.run_official_alfworld, None, 20),
        (few_shot.run_alfworld, 50, 10),
        (ablations.ablate_training, 25, 5),
    ],
)
def test_cell_uses_requested_episode_count(
    monkeypatch, tmp_path, experiment, expected_by_default, expected_for_twenty
):
    for overrides, expected_episodes in (
        ({}, expected_by_default),
        ({"evaluation.episodes": 20}, expected_for_twenty),
    ):
        assert (
            get_first_evaluated_recipe(monkeypatch, tmp_path, experiment, overrides).evaluation.episodes
            == expected_episodes
        )


@pytest.mark.parametrize(
    ("experiment", "overrides", "expected_message"),
    [
        (prediction.compare_predictors, {"search.kind": "kl"}, "can't change search.kind"),
        (prediction.compare_predictors, {"search": {"kind": "kl"}}, "can't change search.kind"),
        (attention.run_case_studies, {"domains.mine.houses": 18}, "can't change domains"),
        (planning.compare_planners, {"planner.k": 3}, "can't change planner"),
        (continual.run_new_domain, {"evaluation.episodes": 121}, "would reach the demonstrations"),
        (few_shot.run_alfworld, {"evaluation.episodes": 241}, "would reach the demonstrations"),
        (ablations.ablate_training, {"evaluation.episodes": None}, "must be a number"),
    ],
)
def test_experiment_rejects_conflicting_override_before_training(
    monkeypatch, tmp_path, experiment, overrides, expected_message
):
    monkeypatch.setattr(RunVariant, "build_run", lambda *_: pytest.fail("trained"))
    with pytest.raises(BadInput, match=expected_message):
        next(experiment(ExperimentContext(tmp_path, "cpu", overrides, None)))


def test_seed_variants_start_at_user_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(RunVariant, "build_run", lambda variant, _: variant)
    variants = build_seed_variants(ExperimentContext(tmp_path, "cpu", {"seed": 5}, None), "alfworld-held-out")
    assert [variant.recipe.seed for variant in variants] == [5, 6, 7]


@pytest.mark.parametrize("name", sorted({recipe for spec in EXPERIMENTS.values() for recipe in spec.recipes}))
def test_paper_scale_loads_paper_recipe(name):
    assert load_experiment_recipe("paper", name, {}).device == ("auto" if name == "alfworld-cpu" else "cuda")


def test_experiment_writes_nothing_when_input_is_invalid(run_cli, tmp_path):
    assert list(run_cli("experiment", "--json").json()) == list(EXPERIMENTS)
    run_cli("experiment", "table-1").assert_rejected("no experiment is named table-1", "zero-shot-alfworld")
    run_cli("experiment", "predictions", "--out", tmp_path, "--set", "serch.k=1").assert_rejected("search?")
    one_split = ("--set", "evaluation.splits={seen: {split: seen}}")
    run_cli("experiment", "composition", "--out", tmp_path, *one_split).assert_rejected(
        "dropped", "unseen_tasks"
    )
    unused_split = ("--set", "evaluation.splits.zengarden.track=lighthouse")
    run_cli("experiment", "planning", "--out", tmp_path, *unused_split).assert_rejected(
        "zengarden", "no effect"
    )
    (tmp_path / "thesis.tex").write_text("mine")
    run_cli("experiment", "predictions", "--out", tmp_path).assert_rejected(
        "something other than experiments"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def make_outcome(game, won):
    return EpisodeResult(
        seed=game,
        task_id=str(game),
        task_type="all",
        won=won,
        subgoal_rate=1 if won else 0.5,
        episode_return=won,
        pending_steps=4 if won else 30,
        start=0,
        retrievals={},
        attention={},
    )


def test_interval_does_not_narrow_when_seeds_share_games():
    outcomes_by_seed = [
        [make_outcome(game, game < win_count) for game in range(20)] for win_count in (14, 16)
    ]
    cell = make_result_cell("Table", "Ours", "seen", *outcomes_by_seed, published={"success": 66.12})
    expected = binomtest(15, 20).proportion_ci(method="wilson")
    assert cell.figures["success"].interval == pytest.approx((100 * expected.low, 100 * expected.high))
    text = ExperimentResults(
        name="n", command="c", protocol="p", cluster="2 CPU", cells=[cell]
    ).render_markdown()
    assert "| Ours | 75.0 (53.1 to 88.8) [66.1] / 87.5 / 10.5; success by seed 70.0, 80.0 |" in text


def render_cell(cell):
    return ExperimentResults(
        name="n", command="c", protocol="p", cluster="2 CPU", cells=[cell]
    ).render_markdown()


def test_table_marks_lost_episodes():
    complete = [make_outcome(game, True) for game in range(4)]
    cell = make_result_cell(
        "Table", "Ours", "seen", complete, [*complete[:3], EpisodeResult.from_fault(3, "crash", 30, 0)]
    )
    expected = binomtest(7, 8).proportion_ci(method="wilson")
    assert cell.figures["success"].value == 87.5
    assert cell.figures["success"].interval[0] < 100 * expected.low  # 4 games, not 8
    assert "success by seed 100, 75.0; **1 lost to a simulator fault** |" in render_cell(cell)
    assert "fault" not in render_cell(make_result_cell("Table", "Ours", "seen", complete))


def test_cell_has_the_return_when_there_is_no_signal():
    outcomes = [
        make_outcome(game, True).model_copy(
            update={"won": None, "subgoal_rate": None, "episode_return": game}
        )
        for game in range(3)
    ]
    cell = make_result_cell("Table", "Ours", "seen", outcomes, outcomes, published={"success": 66.12})
    assert (list(cell.figures), cell.by_seed) == (["return", "steps"], [])
    assert cell.figures["return"].interval == pytest.approx(ttest_1samp([0, 1, 2], 0).confidence_interval())


def test_estimate_mean_returns_student_interval():
    values = [1.0, 4.0, 2.5, 7.0]
    assert estimate_mean(values).interval == pytest.approx(
        tuple(ttest_1samp(values, 0).confidence_interval())
    )
