"""What a run may learn from: no failed episode, no test task, and no removed domain."""

import json

import pandas as pd
import pytest
import yaml

import wormi_ray
from wormi_ray.config.loader import dump_recipe, load_recipe
from wormi_ray.data.dataset import EpisodeDataset, write_rows
from wormi_ray.data.failures import find_failed_episodes
from wormi_ray.library.prototypes import Prototypes
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.agent import DecisionRequest

TERMINATED = {"terminated": True, "truncated": False}
TRUNCATED = {"terminated": False, "truncated": True}


def make_rows(episode, rewards, last_row, observation="camp. fetch map", action="go tent"):
    rows = [
        {"episode": episode, "step": step, "observation": observation, "action": action, "reward": reward}
        for step, reward in enumerate(rewards)
    ]
    rows[-1] |= last_row
    return rows


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        pytest.param([([None, None], {}), ([None], TRUNCATED)], set(), id="no rewards"),
        pytest.param([([0, 0], {}), ([0], TERMINATED)], set(), id="placeholder rewards"),
        pytest.param([([0, 0], TRUNCATED), ([0], {"truncated": True})], {0, 1}, id="all out of time"),
        pytest.param([([0, 1], {}), ([0, 0], {})], {1}, id="one unrewarded"),
        pytest.param([([0, 5], {"won": False}), ([0], {"won": True})], {0}, id="explicit signal"),
        pytest.param([([-1, -1], TERMINATED), ([-1, -1, -1], TRUNCATED)], {1}, id="step costs"),
        pytest.param([([-1, -1, -1, 1], TERMINATED)], set(), id="won with a negative return"),
        pytest.param([([0, 9, -100], TERMINATED), ([0, 9, 9], TERMINATED)], {0}, id="final penalty"),
        pytest.param([([1, 0], TRUNCATED), ([1, 1], TERMINATED)], {0}, id="partial score"),
        pytest.param([([1, 0], TRUNCATED), ([1, 1], TRUNCATED)], set(), id="continuing task"),
    ],
)
def test_find_failed_episodes_uses_episode_outcome(tmp_path, episodes, expected):
    rows = [row for index, episode in enumerate(episodes) for row in make_rows(index, *episode)]
    write_rows(tmp_path / "steps.parquet", rows[::-1])
    assert find_failed_episodes(EpisodeDataset(tmp_path)) == expected


def test_scripted_episodes_count_as_demonstrations_when_environment_has_no_rewards(tmp_path):
    write_rows(tmp_path / "steps.parquet", make_rows(0, [0, 0], TRUNCATED), env="Endless-v0")
    assert not find_failed_episodes(EpisodeDataset(tmp_path))


def test_implant_clones_only_successful_episodes(run_cli, run_copy, tmp_path):
    failed_rows = [row for index in range(9) for row in make_rows(index, [0, 0], TRUNCATED, action="go fire")]
    failed_rows += make_rows(10, [0], TRUNCATED, observation="mine. fetch coal")
    write_rows(tmp_path / "lost.parquet", failed_rows)
    assert run_cli("implant", run_copy, tmp_path / "lost.parquet", "--name", "camp").assert_rejected(
        "all 10 episodes", "failed"
    )

    write_rows(tmp_path / "mixed.parquet", failed_rows + make_rows(9, [1], TERMINATED))
    steps = "world_models.implanting.steps=40"
    assert (
        "10 of the 11 episodes"
        in run_cli("implant", run_copy, tmp_path / "mixed.parquet", "--name", "camp", "--set", steps).stderr
    )
    world_model = RunDirectory(run_copy).get_world_model("camp")
    assert world_model.manifest.episodes == 1
    assert Prototypes.load(world_model.prototypes_file)[0].mass.sum() == 2  # "camp" and "fetch map", once
    (decision,) = wormi_ray.load(run_copy).decide(
        [DecisionRequest(["camp. fetch map"], [], ["go fire", "go tent"])]
    )
    assert decision.action == "go tent"


def test_implant_reads_instruction_column_of_parquet_table(run_cli, run_copy, tmp_path):
    table = {
        "episode": [0, 1],
        "instruction": ["fetch map", "fetch wood"],
        "observation": "camp",
        "action": "go",
    }
    pd.DataFrame(table).assign(step=0, reward=1).to_parquet(file := tmp_path / "steps.parquet")
    run_cli(
        "implant", run_copy, file, "--name", "camp", "--set", "world_models.implanting.steps=0", "--json"
    ).json()
    stored = pd.read_parquet(run_copy / "library" / "camp" / "episodes")
    assert sorted(stored.observation) == ["fetch map\ncamp", "fetch wood\ncamp"]
    assert run_cli("run", run_copy / "recipe.yaml", "--set", f"imported.more={file}").assert_rejected(
        "instruction", "import"
    )


def test_run_rejects_overlapping_split_until_declared(run_cli, run_copy):
    split = ("--set", "evaluation.splits={test: {sites: [farm, camp]}, new: {sites: [camp]}}")
    assert run_cli("run", run_copy / "recipe.yaml", *split).assert_rejected(
        "split test shares 2 tasks", "evaluation.overlapping"
    )
    metrics = run_cli(
        "run", run_copy / "recipe.yaml", *split, "--set", "evaluation.overlapping=[test]", "--json"
    ).json()
    assert [split_metrics["protocol"]["training_overlap"] for split_metrics in metrics.values()] == [2, 0]


def test_run_rejects_split_that_shares_tasks_with_imported_episodes(run_cli, run_copy, tmp_path):
    write_rows(tmp_path / "camp.parquet", make_rows(0, [1], {"task": "map"}))
    result = run_cli("run", run_copy / "recipe.yaml", "--set", f"imported.camp={tmp_path / 'camp.parquet'}")
    assert result.assert_rejected("split new shares 1 tasks", "map")


@pytest.mark.parametrize(
    ("fixture", "name", "shared_model"),
    [("implanting_run", "farm", "primer"), ("search_run", "desert", "encoder")],
)
def test_removed_domain_stays_removed_until_restored(request, run_cli, tmp_path, fixture, name, shared_model):
    original = request.getfixturevalue(fixture)
    run = RunDirectory(original.copy(tmp_path / "run"))
    message = run_cli("remove", run.directory, name).stderr
    assert all(word in message for word in (shared_model, str(run.episodes / name), f"--restore {name}"))

    run_cli("run", run.recipe_file, "--json").json()
    assert name not in run.get_world_models()
    assert run_cli("show", run.directory, "--json").json()["removed"] == [name]
    assert run_cli("run", run.recipe_file, "--restore", "moon").assert_rejected("--restore is moon", name)
    restored = run_cli("run", run.recipe_file, "--restore", name, "--json").json()
    assert restored == json.loads((original / "metrics.json").read_text())


def test_stored_recipe_has_no_uri_credentials(tmp_path):
    tree = {
        "env": {"id": "A-v0", "args": {"servers": ["https://ada:hunter2@127.0.0.1/games"]}},
        "imported": {"a": "s3://ada:hunter2@bucket/a?endpoint_override=127.0.0.1:1"},
    }
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(tree))
    stored = yaml.safe_load(dump_recipe(load_recipe(file)))
    assert stored["env"]["args"] == {"servers": ["https://127.0.0.1/games"]}
    assert stored["imported"] == {"a": "s3://bucket/a?endpoint_override=127.0.0.1:1"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("imported: {a: x}\nseed: 1\nimported: {b: y}\n", "line 3 repeats the key imported of line 1"),
        ("domains:\n  a: {}\n  a: {}\n", "line 3 repeats the key a of line 2"),
    ],
)
def test_recipe_with_repeated_key_is_rejected(run_cli, tmp_path, text, words):
    (tmp_path / "recipe.yaml").write_text(text)
    assert run_cli("recipes", tmp_path / "recipe.yaml").assert_rejected(words)
