"""`wormi sweep`: artifact sharing, early stopping, resumption and input validation."""

import json
from pathlib import Path

import pandas as pd
import pytest
import yaml

import wormi_ray
from wormi_ray.config.loader import find_recipe, load_recipe
from wormi_ray.sweeps.config import SweepConfig, build_trial_recipe, load_sweep
from wormi_ray.sweeps.trial_store import TrialStore

VALIDATION = {"splits": {"moor": {"trail": "moor"}}, "episodes": 2}
ROUND_METRICS = dict.fromkeys(
    ("episodes", "success_rate", "success_low", "success_high", "subgoal_rate", "mean_steps", "mean_return"),
    1,
)


def write_sweep_file(directory, **tree):
    (directory / "sweep.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    return directory / "sweep.yaml"


def test_sweep_builds_best_run_from_shared_artifacts(run_cli, implanting_run, tmp_path, open_page):
    file = write_sweep_file(
        tmp_path,
        recipe=str(implanting_run),
        set={"evaluation.splits": {}, "composer.meta_steps": 1},
        space={"retrieval.k": [1, 3], "retrieval.n": [2, 3], "composer.alpha": [3e-3, 1e30]},
        validation={"splits": {"camp": {"sites": ["camp"]}}},
    )
    command = ("sweep", file, "--out", tmp_path / "out", "--json")
    output_directory = tmp_path / "out"
    trials = run_cli(*command).json()["trials"]
    assert len(trials) == 6 and all(
        trial["values"]["retrieval.k"] <= trial["values"]["retrieval.n"] for trial in trials
    )
    assert [trial["status"] == "complete" for trial in trials] == [True] * 3 + [False] * 3
    assert "learning rate" in trials[-1]["status"]

    weight_files = list(output_directory.glob("shared/*/library/farm/adapter_model.safetensors"))
    assert len({file.stat().st_ino for file in weight_files}) == 1 < len(weight_files)
    assert (
        weight_files[0].read_bytes()
        == (implanting_run / "library/farm/adapter_model.safetensors").read_bytes()
    )
    assert (
        len(list(output_directory.glob("shared/states/*.safetensors"))) == 3 * 4
    )  # domains, and models with the reasoner

    best = run_cli("show", output_directory / "best", "--json").json()
    assert (best["k"], len(best["world_models"])) == tuple(trials[0]["values"].values())[:2]
    reevaluated = run_cli(
        "evaluate", output_directory / "best", "--env-arg", "sites=[camp]", "--seed", 100_000, "--json"
    ).json()
    assert (reevaluated["success_rate"], reevaluated["mean_steps"]) == (
        trials[0]["success_rate"],
        trials[0]["mean_steps"],
    )
    assert list(pd.read_csv(output_directory / "trials.csv").status) == [trial["status"] for trial in trials]
    assert open_page((output_directory / "report.html").read_text()).locator("circle").count() == 3 * 3
    assert any(
        b"ray/tune/success_rate" in file.read_bytes()
        for file in output_directory.rglob("events.out.tfevents.*")
    )

    assert run_cli("show", output_directory, "--json").json()["finished_trials"] == 6
    trial_files = sorted((output_directory / "trials").iterdir())
    trial_files.pop().unlink()
    modification_times = [file.stat().st_mtime_ns for file in trial_files]
    assert sorted(map(json.dumps, run_cli(*command).json()["trials"])) == sorted(map(json.dumps, trials))
    assert modification_times == [file.stat().st_mtime_ns for file in trial_files]
    run_cli(*command, "--set", "metric=mean_steps").assert_rejected("other settings")


def test_asha_stops_low_scoring_trial(run_cli, search_run, tmp_path):
    file = write_sweep_file(
        tmp_path,
        recipe=str(search_run),
        set={"planet.steps": 0, "comparison.planners": {}},
        space={"encoder.width": [64, 1]},
        asha={"rounds": 2},
        at_once=1,
        metric="mean_steps",
        validation={"splits": {"desert": {"trail": "desert"}}, "episodes": 4},
    )
    trials = run_cli("sweep", file, "--out", tmp_path / "out", "--json").json()["trials"]
    assert [(trial["status"], trial["episodes"]) for trial in trials] == [
        ("complete", 4),
        ("stopped early", 2),
    ]
    assert wormi_ray.load(tmp_path / "out" / "best").encoder.settings.width == 64


def run_proposed_trials(directory, algorithm, max_trials=None):
    space = {"k": [1, 2, 3], "n": {"low": 1, "high": 3}, "x": {"low": 0.001, "high": 1, "log": True}}
    sweep = SweepConfig(recipe="", space=space, algorithm=algorithm, trials=40, validation=VALIDATION)
    store = TrialStore(sweep, directory, 0, lambda values: values["k"] <= values["n"])
    proposed = []
    while len(proposed) != max_trials and (values := store.propose_trial()):
        store.finish_trial(values, [ROUND_METRICS | {"round": 1, "score": values["x"]}])
        proposed.append(values)
    return proposed


def test_random_search_proposes_same_trials_when_resumed(tmp_path):
    uninterrupted = run_proposed_trials(tmp_path / "whole", "random")
    assert (
        run_proposed_trials(tmp_path / "cut", "random", 7) + run_proposed_trials(tmp_path / "cut", "random")
        == uninterrupted
    )
    assert len(uninterrupted) == 40 and all(values["k"] <= values["n"] for values in uninterrupted)


def test_optuna_uses_stored_trials_when_resumed(tmp_path):
    before_interruption = run_proposed_trials(tmp_path, "optuna", 30)
    after_interruption = run_proposed_trials(tmp_path, "optuna")
    assert len(after_interruption) == 10 and all(
        values["k"] <= values["n"] for values in before_interruption + after_interruption
    )
    assert pd.DataFrame(after_interruption).x.median() > 0.3  # the median of random samples is 0.03


@pytest.mark.parametrize(
    ("override", "expected_words"),
    [
        ("space.retreival.k=[1]", ["space", "did you mean retrieval?"]),
        ("space.retrieval.k=[1, 0]", ["retrieval.k", "greater than 0"]),
        ("space.retrieval.k=[4, 5]", ["no valid trial", "retrieval.k exceeds"]),
        ("space.retrieval.n=[9]", ["3 domains"]),
        ("space.composer.heads=[8, 7]", ["composer.heads"]),
        ("space.composer.alpha={low: 0.1, high: 1}", ["grid needs a list"]),
        ("space.evaluation.seed=[1]", ["scored on"]),
        ("validation.splits={a: {sites: [farm]}}", ["shares the task", "training"]),
        ("evaluation.splits={test: {sites: [camp]}}", ["shares the task", "test"]),
        ("asha.rounds=3", ["only 2 episodes"]),
        ("recipe=nowhere", ["recipe", "not a run"]),
    ],
)
def test_sweep_writes_nothing_when_config_is_invalid(
    run_cli, recipe_file, tmp_path, override, expected_words
):
    file = write_sweep_file(
        tmp_path,
        recipe=str(recipe_file),
        set={"evaluation.splits": {}},
        space={"retrieval.k": [1]},
        validation={"splits": {"camp": {"sites": ["camp"]}}},
    )
    run_cli("sweep", file, "--out", tmp_path / "out", "--set", override).assert_rejected(*expected_words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[2].glob("tune_configs/*.yaml")), ids=lambda file: file.stem
)
def test_shipped_sweep_values_give_distinct_recipes(file):
    sweep = load_sweep(file, {})
    base_recipe = load_recipe(find_recipe(sweep.recipe), sweep.set)
    recipes = {
        build_trial_recipe(base_recipe, values).model_dump_json() for values in sweep.generate_examples()
    }
    assert len(recipes) == 1 + sum(len(parameter.examples) - 1 for parameter in sweep.space.values())
