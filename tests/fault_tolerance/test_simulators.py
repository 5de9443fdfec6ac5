"""Simulators that crash, hang or raise an exception."""

import json
import shutil

import pandas as pd
import yaml

TEXT_ENV_ID = "flaky:FlakyErrands-v0"
FRAME_ENV_ID = "flaky:FlakyTrails-v0"


def set_env_id(run, env_id):
    recipe = yaml.safe_load((run / "recipe.yaml").read_text())
    (run / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"env": {"id": env_id}}))
    return run


def test_collect_skips_only_episodes_that_crash_or_hang(run_cli, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("WORMI_SIMULATOR_SECONDS", "4")
    command = ("collect", FRAME_ENV_ID, "--episodes", 5, "--seed", 0, "--json", "--out")
    run_cli(*command, tmp_path / "baseline").json()
    result = run_cli(*command, tmp_path / "faulty", "--env-arg", "faults=[[1, crash], [3, hang]]")
    baseline, faulty = (pd.read_parquet(tmp_path / name) for name in ("baseline", "faulty"))
    pd.testing.assert_frame_equal(faulty, baseline[baseline.episode % 2 == 0].reset_index(drop=True))
    assert "seed 1: it crashed" in result.stderr and "within 4 s" in result.stderr
    assert json.loads((tmp_path / "faulty" / "_episodes.json").read_text())["lost"].keys() == {"1", "3"}


def test_collect_stores_remaining_episodes_once_when_shard_fails(run_cli, cluster, tmp_path):
    run_cli(
        "collect",
        TEXT_ENV_ID,
        "--episodes",
        40,
        "--env-arg",
        "faults=[[7, raise]]",
        "--out",
        tmp_path / "e",
        "--json",
    ).json()
    rows = pd.read_parquet(tmp_path / "e")
    assert sorted(rows.episode[rows.step == 0]) == [seed for seed in range(40) if seed != 7]


def test_collect_fails_when_too_many_episodes_fail(run_cli, cluster, tmp_path):
    faults = [[seed, "raise"] for seed in range(1, 6)]
    result = run_cli(
        "collect", TEXT_ENV_ID, "--episodes", 8, "--env-arg", f"faults={faults}", "--out", tmp_path / "e"
    )
    assert result.status == 1 and "at least 5 of 8 episodes: RuntimeError: the <b>door" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_evaluate_counts_crashed_episode_as_failure(run_cli, search_run, tmp_path):
    run = set_env_id(shutil.copytree(search_run, tmp_path / "run"), FRAME_ENV_ID)
    baseline = run_cli("evaluate", run, "--episodes", 4, "--json").json()
    faulty = run_cli("evaluate", run, "--episodes", 4, "--env-arg", "faults=[[1, crash]]", "--json").json()
    assert (baseline["success_rate"], faulty["success_rate"], faulty["episodes"]) == (1, 0.75, 4)
    assert (baseline["lost"], list(faulty["lost"])) == ({}, ["1"])


def test_report_escapes_error_message_of_failed_episode(run_cli, recipe_file, cluster, tmp_path, open_page):
    overrides = {
        "env.id": TEXT_ENV_ID,
        "domains": "{farm: {sites: [farm]}}",
        "retrieval.k": 1,
        "evaluation": "{episodes: 3, splits: {known: {faults: [[0, raise]]}}}",
        **dict.fromkeys(
            ["world_models.primer.steps", "world_models.training.steps", "composer.meta_steps"], 1
        ),
    }
    options = [part for key, value in overrides.items() for part in ("--set", f"{key}={value}")]
    result = run_cli("run", recipe_file, "--out", tmp_path / "run", *options)
    expected_message = "failed at seed 0, which counts as a failure: RuntimeError: the <b>door</b> fell off"
    assert expected_message in result.stdout and expected_message in open_page(
        (tmp_path / "run" / "report.html").read_text()
    ).inner_text("body")
