"""The HTML reports, as rendered by a browser."""

import itertools
import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from wormi_ray.evaluation.metrics import EpisodeResult, EvaluationResult
from wormi_ray.implanting.composer.metadata import ComposerMetadata
from wormi_ray.implanting.pipeline.excerpts import select_excerpts
from wormi_ray.implanting.pipeline.report import render_report
from wormi_ray.library.manifest import Manifest, ObjectiveMetrics
from wormi_ray.reports.charts import MAX_POINTS, Axis, build_line_chart
from wormi_ray.rollout.agent import Decision, RetrievedWorldModel
from wormi_ray.search.metadata import EncoderMetadata
from wormi_ray.search.pipeline.rendering import render_search_report

INITIAL_CHECKSUMS = itertools.count()
DECISIONS = [
    Decision(
        "open fridge", [RetrievedWorldModel("kitchen", 0.25, 0.7), RetrievedWorldModel("bedroom", 0.5, 0.3)]
    ),
    Decision(
        "take egg", [RetrievedWorldModel("kitchen", 0.125, 1.0), RetrievedWorldModel("garage", 0.75, 0.0)]
    ),
]


def make_outcome(task_type="heat", won=True, decisions=DECISIONS, observation="You see a fridge.", seed=0):
    return EpisodeResult(
        seed=seed,
        task_id=f"{task_type}-task",
        task_type=task_type,
        won=won,
        subgoal_rate=1 if won else 0.5,
        episode_return=won,
        pending_steps=len(decisions) if won else 50,
        start=next(INITIAL_CHECKSUMS),
        retrievals=Counter(model.name for decision in decisions for model in decision.world_models),
        attention=sum(
            (
                Counter({model.name: model.attention})
                for decision in decisions
                for model in decision.world_models
            ),
            Counter(),
        ),
        observations=[observation] * len(decisions) + ["It is over."],
        decisions=decisions,
    )


def make_evaluation(outcomes, **protocol):
    defaults = {
        "env": "House-v0",
        "env_args": {"split": "unseen"},
        "first_seed": 0,
        "step_limit": 50,
        "admissible_commands": True,
        "world_models": ["bedroom", "garage", "kitchen"],
        "k": 2,
        "placement": "fused",
    }
    return EvaluationResult(protocol=defaults | protocol, outcomes=outcomes)


def make_manifest(**fields):
    defaults = {"kind": "adapter", "base": "tiny", "episodes": 12, "verbs": [], "scores": {}, "curve": []}
    return Manifest(**defaults | fields)


def render_html(
    evaluations=None, world_models=None, primer=None, meta_losses=(), name="run", recipe="seed: 0"
):
    composer = ComposerMetadata(
        base="tiny", reasoner="tiny", world_width=8, width=8, heads=1, layers=[(0, 0)], curve=meta_losses
    )
    return render_report(name, recipe, evaluations or {}, world_models or {}, primer, composer)


def read_cells(table):
    return [
        [" ".join(text.split()) for text in row.locator("th, td").all_inner_texts()]
        for row in table.locator("tbody tr").all()
    ]


def test_report_shows_success_per_split_and_task_type(open_page):
    mixed = [make_outcome(), make_outcome(), make_outcome("cool"), make_outcome("cool", won=False)]
    page = open_page(
        render_html({"unseen": make_evaluation(mixed), "seen": make_evaluation([make_outcome(won=False)])})
    )
    unseen, seen = page.locator("#success table").all()
    assert read_cells(unseen) == [
        ["All", "4", "75.0% 30% to 95%", "", "87.5%", "14.0", "0.75 -0.05 to 1.55"],
        ["cool", "2", "50.0% 9% to 91%", "", "75.0%", "26.0", "0.50 -5.85 to 6.85"],
        ["heat", "2", "100.0% 34% to 100%", "", "100.0%", "2.0", "1.00 1.00 to 1.00"],
    ]
    assert read_cells(seen) == [["All", "1", "0.0% 0% to 79%", "", "50.0%", "50.0", "0.00"]]
    track, bar, whisker = (
        unseen.locator(part).first.evaluate("shape => shape.getBBox().width")
        for part in (".track", ".bar", ".whisker")
    )
    assert (bar / track, whisker / track) == pytest.approx((0.75, 0.954 - 0.301), abs=0.005)


def remove_signal(outcome):
    return outcome.model_copy(update={"won": None, "subgoal_rate": None})


def test_report_shows_no_result_when_there_is_no_signal(open_page):
    outcomes = [
        remove_signal(make_outcome()),
        remove_signal(make_outcome()),
        EpisodeResult.from_fault(7, "crash", 50, 1),
    ]
    page = open_page(render_html({"unseen": make_evaluation(outcomes)}))
    assert read_cells(page.locator("#success table")) == [
        ["All", "3", "2.0", "1.00 1.00 to 1.00"],
        ["heat", "2", "2.0", "1.00 1.00 to 1.00"],
        ["lost", "1", "–", "1.00"],
    ]
    assert page.locator("nav a").first.inner_text() == "Return"
    assert (page.locator("#episodes summary").count(), page.locator(".result").count()) == (2, 0)


def test_report_marks_a_split_that_overlaps_training(open_page):
    page = open_page(
        render_html(
            {
                "seen": make_evaluation([make_outcome()], training_overlap=3),
                "test": make_evaluation([make_outcome()]),
            }
        )
    )
    assert page.locator("#success h3").all_inner_texts() == ["seen overlaps training", "test"]
    expect(page.locator("#success")).to_contain_text("shares 3 of its tasks")


def test_search_report_compares_planners_by_return_when_a_split_has_no_signal(open_page):
    protocol = {"planner": "vote", "reflex": False}
    splits = {
        "seen": make_evaluation([make_outcome(), make_outcome()], training_overlap=1, **protocol),
        "test": make_evaluation([remove_signal(make_outcome())], **protocol),
    }
    compared = {"other": {name: split.compute_metrics() for name, split in splits.items()}}
    encoder = EncoderMetadata(settings={}, frames=1, curve=[])
    page = open_page(render_search_report("run", "", splits, compared, {}, {}, {}, encoder, {}))
    assert read_cells(page.locator("#planners table"))[1][1:] == ["1.0 1.0 to 1.0 2 of 2, 2 steps", "1.0"]
    assert page.locator("#planners th").all_inner_texts()[1:3] == ["seen overlaps training", "test"]
    expect(page.locator("#planners .note")).to_contain_text("with the episodes won")


def test_report_states_protocol_of_each_split(open_page):
    unconstrained = make_evaluation([make_outcome()], admissible_commands=False, step_limit=None, k=5)
    page = open_page(render_html({"listed": make_evaluation([make_outcome()]), "free": unconstrained}))
    first, second = page.locator(".protocol").all_inner_texts()
    assert first == (
        "House-v0, split = unseen. Seeds start at 0. An episode has at most 50 steps. "
        "The agent chose among the admissible commands that the environment listed. "
        "At each step it retrieved 2 of 3 world models (placement: fused)."
    )
    assert "Seeds start at 0. The agent wrote its commands freely" in second
    assert "retrieved 3 of 3" in second
    expect(page.locator("#success")).to_contain_text("are scripted")


def test_library_table_shows_retrieval_rates_and_scores(open_page):
    scores = {"dynamics": ObjectiveMetrics(questions=20, exact_match=0.85, commonest_answer=0.4, loss=0.1)}
    library = {
        "kitchen": make_manifest(scores=scores),
        "bedroom": make_manifest(episodes=3),
        "unused": make_manifest(),
        "later": make_manifest(implanted=True),
    }
    evaluation = make_evaluation([make_outcome()], world_models=["kitchen", "bedroom", "garage", "unused"])
    assert read_cells(open_page(render_html({"unseen": evaluation}, library)).locator("#library table")) == [
        ["kitchen from the recipe", "12", "100%", "–", "85% of 20 baseline 40%", "–"],
        ["bedroom from the recipe", "3", "50%", "–", "–", "–"],
        ["unused from the recipe", "12", "0%", "–", "–", "–"],
        ["later implanted", "12", "–", "–", "–", "–"],
    ]


def test_episode_details_show_attention_per_step(open_page):
    episode = open_page(render_html({"unseen": make_evaluation([make_outcome()])})).locator(
        "#episodes details"
    )
    expect(episode.locator(".heat")).to_be_hidden()
    episode.locator("summary").click()
    assert read_cells(episode.locator(".heat")) == [
        ["bedroom", "30", ""],
        ["garage", "", "0"],
        ["kitchen", "70", "100"],
    ]
    colors = episode.locator(".heat td").evaluate_all(
        "cells => cells.map(cell => getComputedStyle(cell).backgroundColor)"
    )
    assert len(set(colors)) == 5  # no attention looks different from no retrieval
    assert read_cells(episode.locator(".steps")) == [
        ["1", "You see a fridge.", "open fridge", "kitchen 0.250 70% bedroom 0.500 30%"],
        ["2", "You see a fridge.", "take egg", "kitchen 0.125 100% garage 0.750 0%"],
        ["end", "It is over."],
    ]


def test_report_escapes_markup(open_page):
    text = '"><script>console.log(1)</script><img src="missing.png">'
    outcome = make_outcome(
        text, decisions=[Decision(text, [RetrievedWorldModel(text, 0, 1)])], observation=text
    )
    splits = {text: make_evaluation([outcome], env=text, env_args={text: text}, world_models=[text])}
    page = open_page(
        render_html(splits, {text: make_manifest(base=text, curve=[{text: 1}])}, name=text, recipe=text)
    )
    for summary in page.locator("summary").all():
        summary.click()
    assert page.locator("script, img").count() == 0
    assert page.locator("h1").inner_text() == page.locator("pre").inner_text() == text
    assert read_cells(page.locator(".steps"))[0] == ["1", text, text, f"{text} 0.000 100%"]


def test_charts_render_when_loss_history_is_empty_or_sparse(open_page):
    primer = make_manifest(curve=[{"behaviour": 2}, {"behaviour": 1, "dynamics": 3}, {"behaviour": 0}])
    page = open_page(render_html(world_models={"kitchen": make_manifest()}, primer=primer, meta_losses=[0.0]))
    first, kitchen, composer = page.locator("figure").all()
    assert first.locator("path.behaviour").get_attribute("d") == "M 82.0,-100.0 164.0,-50.0 246.0,-0.0"
    assert first.locator("path.dynamics.dot").get_attribute("d") == "M 164.0,-150.0Z"
    expect(kitchen).to_contain_text("No training steps.")
    expect(composer).to_contain_text("meta step")
    assert composer.locator(".dot").count() == 1


def test_report_shows_placeholders_when_run_is_empty(open_page):
    text = open_page(render_html({"unplayed": make_evaluation([])})).inner_text("main")
    for message in ("No split was evaluated.", "The library is empty.", "No episode was played."):
        assert message in text
    assert "Primer" not in text


def test_report_marks_omissions_when_episode_is_long(open_page):
    outcome = make_outcome(decisions=[Decision("wait")] * 130, observation=f"Start {'x' * 5000} end")
    page = open_page(render_html({"unseen": make_evaluation([outcome])}))
    page.locator("#episodes summary").click()
    assert page.locator(".heat").count() == 0  # nothing was retrieved
    *_, last, omission, ending = page.locator(".steps td:nth-child(2)").all_inner_texts()
    assert re.fullmatch(r"Start x{174} … 4650 characters left out … x{176} end", last)
    assert (omission, ending) == ("… 30 steps left out …", "It is over.")


def test_report_fits_narrow_viewport(open_page):
    outcome = make_outcome("a_long_task_type" * 4, decisions=DECISIONS * 25, observation="x" * 300)
    library = {"kitchen" * 9: make_manifest(curve=[{"behaviour": 1}])}
    page = open_page(
        render_html({"unseen": make_evaluation([outcome, make_outcome()])}, library, recipe="x" * 300)
    )
    page.set_viewport_size({"width": 360, "height": 700})
    for summary in page.locator("summary").all():
        summary.click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(("task_types", "steps"), [(4, 30), (200, 30), (200, 1)])
def test_report_stays_under_2_mb_when_it_has_800_long_episodes(task_types, steps):
    names = [f"world-model-{index}" for index in range(6)]
    decisions = [
        Decision("walk kitchen", [RetrievedWorldModel(name, 0.5, 1 / 3) for name in names[:3]])
    ] * steps
    outcomes = [
        make_outcome(f"type {seed // 2 % task_types}", seed % 2 == 0, decisions, "(a, on, b) " * 500, seed)
        for seed in range(200)
    ]
    html = render_html({split: make_evaluation(outcomes, world_models=names) for split in "abcd"})
    assert len(html.encode()) < 2_000_000


def test_excerpts_cover_every_category_before_repeating_one():
    categories = [("heat", True)] * 5 + [("cool", False), ("heat", False), ("cool", True)]
    outcomes = [make_outcome(*category, seed=seed) for seed, category in enumerate(categories)]
    assert [excerpt.outcome.seed for excerpt in select_excerpts(outcomes, 1000)] == [7, 5, 0, 1, 6]
    assert [excerpt.outcome.seed for excerpt in select_excerpts(outcomes, 28)] == [7, 5, 0, 6]


def test_line_chart_downsamples_long_loss_history():
    line = build_line_chart([{"behaviour": 1 + (-1) ** step} for step in range(5000)]).lines["behaviour"]
    assert len(line) <= MAX_POINTS + 1
    assert (line[0][0], line[-1][0]) == (1, 5000)
    assert [loss for _, loss in line] == pytest.approx([1] * len(line), abs=0.05)


@pytest.mark.parametrize(
    ("maximum", "ticks"), [(0, [0, 1]), (3, [0, 1, 2, 3]), (7, [0, 2, 4, 6, 8]), (300, [0, 100, 200, 300])]
)
def test_axis_ends_on_round_number(maximum, ticks):
    assert Axis.from_maximum(maximum, min_interval=1).ticks == ticks
