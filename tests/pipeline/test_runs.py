"""Whole runs on real Ray: what they write, what they rebuild, and implanting and removing."""

import json
import shutil
from unittest.mock import Mock

import pandas as pd
import pytest
from filelock import FileLock
from scipy.stats import binomtest

from wormi_ray.config.loader import load_recipe
from wormi_ray.evaluation.metrics import EpisodeResult, compute_wilson_interval, summarize_episodes
from wormi_ray.pipeline.run_directory import RunDirectory

SITES = ["farm", "mine", "port"]
WORLD_MODELS = {f"library/{site}" for site in SITES}
EVALUATIONS = {"evaluations/known.json", "evaluations/new.json"}


def get_artifact_mtimes(run):
    """Return the modification time of each artifact of the run, by relative path."""
    patterns = [
        "episodes/*/_episodes.json",
        "*/world_model.json",
        "library/*/world_model.json",
        "composer/*.json",
    ]
    marker_files = {file.parent: file for pattern in patterns for file in run.glob(pattern)}
    marker_files |= {
        file: file for pattern in ["evaluations/*", "library/*/prototypes.*"] for file in run.glob(pattern)
    }
    return {
        str(artifact.relative_to(run)): file.stat().st_mtime_ns for artifact, file in marker_files.items()
    }


def find_rebuilt_artifacts(run, before):
    changed = {
        artifact for artifact, mtime in get_artifact_mtimes(run).items() if before.get(artifact) != mtime
    }
    return {
        artifact
        for artifact in changed
        if artifact.removesuffix("/prototypes.safetensors") not in changed - {artifact}
    }


def test_run_writes_documented_files(run_cli, implanting_run, recipe_file):
    metrics = json.loads((implanting_run / "metrics.json").read_text())
    known = metrics["known"]
    assert (known["episodes"], known["success_rate"], known["mean_return"], known["mean_steps"]) == (
        6,
        1,
        1,
        2,
    )
    assert metrics["new"]["success_rate"] < 1 and metrics["new"]["mean_steps"] >= 3
    assert load_recipe(implanting_run / "recipe.yaml") == load_recipe(recipe_file)
    assert pd.read_parquet(implanting_run / "episodes").episode.nunique() == 3 * 64
    assert run_cli("show", implanting_run / "episodes", "--json").json()["episodes"] == 3 * 64
    assert run_cli("evaluate", implanting_run, "--json").json() == known
    assert "farm" in (implanting_run / "report.html").read_text()
    assert {file.suffix for file in implanting_run.rglob("*.*")} == {
        "",
        ".json",
        ".yaml",
        ".html",
        ".parquet",
        ".safetensors",
    }
    scores = run_cli("show", implanting_run, "--json").json()["world_models"]["farm"]["scores"]
    assert set(scores) == {"behaviour", "dynamics", "affordance"}
    assert all(score["exact_match"] > score["commonest_answer"] for score in scores.values())


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("description=same", set()),
        ("evaluation.splits.known.sites=[farm]", {"evaluations/known.json"}),
        ("retrieval.k=1", EVALUATIONS),
        ("composer.beta=1", {"composer", *EVALUATIONS}),
        (
            "retrieval.prototypes=2",
            {f"{directory}/prototypes.safetensors" for directory in WORLD_MODELS} | EVALUATIONS,
        ),
        ("world_models.training.steps=1", {*WORLD_MODELS, "composer", *EVALUATIONS}),
    ],
)
def test_run_rebuilds_only_dependents_when_setting_changes(run_cli, run_copy, setting, expected):
    before = get_artifact_mtimes(run_copy)
    run_cli("run", run_copy / "recipe.yaml", "--set", setting, "--json").json()
    assert find_rebuilt_artifacts(run_copy, before) == expected


def test_run_resumes_to_same_weights_when_interrupted(run_cli, run_copy, implanting_run, recipe_file):
    for directory_name in ("composer", "evaluations"):
        shutil.rmtree(run_copy / directory_name)
    (run_copy / "library" / "port").rename(run_copy / "library" / ".unfinished-0")
    assert run_cli("evaluate", run_copy).assert_rejected("unfinished")
    before = get_artifact_mtimes(run_copy)
    run_cli("run", recipe_file, "--out", run_copy, "--json").json()
    assert find_rebuilt_artifacts(run_copy, before) == {"library/port", "composer", *EVALUATIONS}
    assert sorted(path.name for path in (run_copy / "library").iterdir()) == SITES
    for file in ("library/port/adapter_model.safetensors", "metrics.json"):
        assert (run_copy / file).read_bytes() == (implanting_run / file).read_bytes()


def test_implant_solves_new_site_until_removed(run_cli, run_copy, tmp_path):
    def evaluate_split(split):
        return run_cli("evaluate", run_copy, "--split", split, "--json").json()

    baseline_metrics = evaluate_split("new")
    before = get_artifact_mtimes(run_copy)
    camp = tmp_path / "camp"
    run_cli(
        "collect",
        "errands:Errands-v0",
        "--out",
        camp,
        "--episodes",
        10,
        "--env-arg",
        "sites=[camp]",
        "--json",
    ).json()
    library = run_cli(
        "implant", run_copy, camp, "--name", "camp", "--set", "world_models.implanting.steps=200", "--json"
    ).json()
    assert library["world_models"]["camp"]["implanted"] and find_rebuilt_artifacts(run_copy, before) == {
        "library/camp"
    }
    assert run_cli("implant", run_copy, camp, "--name", "camp").assert_rejected("already has camp")
    assert (
        baseline_metrics["success_rate"]
        < evaluate_split("new")["success_rate"]
        == evaluate_split("known")["success_rate"]
        == 1
    )

    shutil.rmtree(camp)
    before = get_artifact_mtimes(run_copy)
    run_cli("run", run_copy / "recipe.yaml", "--json").json()
    assert find_rebuilt_artifacts(run_copy, before) == EVALUATIONS

    assert list(run_cli("remove", run_copy, "camp", "--json").json()["world_models"]) == SITES
    assert evaluate_split("new") == baseline_metrics


def test_run_rebuilds_implanted_world_model(run_cli, run_copy):
    quick_options = ["--set", "world_models.implanting.steps=1"]
    run_cli(
        "implant", run_copy, run_copy / "episodes" / "farm", "--name", "twin", *quick_options, "--json"
    ).json()
    settings = ["--set", "world_models.rank=2", "--set", "world_models.training.steps=3"]
    run_cli("run", run_copy / "recipe.yaml", *settings, "--json").json()
    steps = {
        name: len(world_model.manifest.curve)
        for name, world_model in RunDirectory(run_copy).get_world_models().items()
    }
    assert steps == dict.fromkeys(SITES, 3) | {"twin": 1}
    assert json.loads((run_copy / "library" / "twin" / "adapter_config.json").read_text())["r"] == 2
    assert run_cli("show", run_copy / "library" / "twin" / "episodes", "--json").json()["episodes"] == 64


def test_run_keeps_composer_when_implant_has_domain_name(run_cli, run_copy):
    run_cli("remove", run_copy, "farm", "--json").json()
    run_cli(
        "implant",
        run_copy,
        run_copy / "episodes" / "port",
        "--name",
        "farm",
        "--set",
        "world_models.implanting.steps=1",
        "--json",
    ).json()
    before = get_artifact_mtimes(run_copy)
    run_cli("run", run_copy / "recipe.yaml", "--json").json()
    assert find_rebuilt_artifacts(run_copy, before) == EVALUATIONS


def test_evaluate_rejects_run_when_composer_is_outdated(run_cli, run_copy, monkeypatch):
    monkeypatch.setattr(
        "wormi_ray.implanting.pipeline.composer.build_composer", Mock(side_effect=KeyboardInterrupt)
    )
    assert run_cli("run", run_copy / "recipe.yaml", "--set", "world_models.training.steps=1").status == 130
    assert (
        run_cli("evaluate", run_copy).assert_rejected("unfinished")
        and not (run_copy / "metrics.json").exists()
    )


def test_commands_reject_invalid_arguments(run_cli, run_copy, tmp_path):
    farm = run_copy / "episodes" / "farm"
    assert run_cli("implant", run_copy, farm, "--name", "../x").assert_rejected("not a name")
    assert run_cli("implant", run_copy, tmp_path / "nothing", "--name", "x").assert_rejected("does not exist")
    assert run_cli("implant", run_copy, farm, "--name", "x", "--set", "world_models.rank=2").assert_rejected(
        "world_models.rank"
    )
    run_cli("collect", "wormi/ALFWorld-v0", "--out", tmp_path / "alfworld", "--episodes", 1, "--json").json()
    assert run_cli("implant", run_copy, tmp_path / "alfworld", "--name", "x").assert_rejected(
        "wormi/ALFWorld-v0", "Errands"
    )
    assert run_cli("evaluate", run_copy, "--set", "composer.beta=1").assert_rejected("only `wormi run`")
    assert run_cli("evaluate", run_copy, "--set", "retrieval.k=4").assert_rejected("N = 3")
    assert run_cli("evaluate", run_copy, "--split", "old").assert_rejected("known, new")
    assert run_cli("evaluate", tmp_path).assert_rejected("not a run")
    assert run_cli("remove", run_copy, "moon").assert_rejected("farm, mine, port")
    with FileLock(run_copy / ".lock"):
        assert run_cli("remove", run_copy, "farm").assert_rejected("another wormi command")
    for site in SITES:
        run_cli("remove", run_copy, site, "--json").json()
    assert run_cli("evaluate", run_copy).assert_rejected("is empty")


@pytest.mark.parametrize(
    "file",
    [
        "library/farm/adapter_model.safetensors",
        "library/farm/prototypes.safetensors",
        "library/farm/world_model.json",
        "composer/weights.safetensors",
    ],
)
def test_evaluate_names_truncated_file(run_cli, run_copy, file):
    (run_copy / file).write_bytes((run_copy / file).read_bytes()[:-30])
    assert run_cli("evaluate", run_copy).assert_rejected(str((run_copy / file).parent), "damaged")


def test_success_interval_is_unchanged_when_games_repeat():
    shared_fields = {"task_type": "a", "subgoal_rate": 0, "episode_return": 0, "pending_steps": 1, "start": 0}
    outcomes = [
        EpisodeResult(
            seed=seed, task_id=str(seed), won=seed < 3, retrievals={}, attention={}, **shared_fields
        )
        for seed in range(4)
    ]
    assert summarize_episodes(outcomes * 10)["success_interval"] == pytest.approx(
        compute_wilson_interval(3, 4)
    )


@pytest.mark.parametrize(("wins", "episodes"), [(0, 10), (7, 10), (134, 134)])
def test_wilson_interval_matches_scipy(wins, episodes):
    assert compute_wilson_interval(wins, episodes) == pytest.approx(
        list(binomtest(wins, episodes).proportion_ci(method="wilson"))
    )
