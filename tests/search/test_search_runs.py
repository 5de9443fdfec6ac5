"""Search runs through the command line, on real Ray, in an environment that the product doesn't know."""

import json
import shutil
from contextlib import closing

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import trails
import wormi_ray
from trails import TRAILS
from wormi_ray.data.frame_dataset import FrameWriter
from wormi_ray.search import Memory


@pytest.fixture
def search_run_copy(search_run, tmp_path):
    return shutil.copytree(search_run, tmp_path / "moved")


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def collect_trail(run_cli, output_directory, trail, *options):
    run_cli(
        "collect",
        trails.ID,
        "--out",
        output_directory,
        "--episodes",
        3,
        "--env-arg",
        f"trail={trail}",
        "--json",
        *options,
    ).json()
    return output_directory


def test_agent_solves_each_trail_with_matching_memory(run_cli, search_run):
    summary = run_cli("show", search_run, "--json").json()
    for trail in TRAILS:
        metrics = summary["metrics"][trail]
        assert (metrics["success_rate"], metrics["attention"]) == (1, {trail: 1})
        assert metrics["mean_steps"] <= trails.LENGTH
        assert summary["comparison"]["planet"][trail]["protocol"]["planner"] == "planet"
    assert "SSIM at 5" in run_cli("show", search_run).stdout


def test_collection_stores_pre_action_frames_losslessly(search_run):
    rows = pd.read_parquet(search_run / "episodes" / "forest")
    rows = rows[rows.episode == rows.episode.min()].sort_values("step")
    env = trails.Trails()
    frame, _ = env.reset(seed=int(rows.episode.min()))
    for row in rows.itertuples():
        assert (row.observation, row.expert_action) == (frame.tobytes(), env.expert_action())
        frame, reward, *_ = env.step(row.action)
        assert reward == row.reward
    assert rows.next_observation.iloc[-1] == frame.tobytes() and (rows.action != rows.expert_action).any()


def test_memory_is_in_time_order_when_rows_are_shuffled(run_cli, search_run_copy, tmp_path):
    import pyarrow.parquet as pq

    table = pq.read_table(search_run_copy / "episodes" / "forest")
    shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
    (tmp_path / "mixed").mkdir()
    for name, part in {"a": shuffled[:100], "b": shuffled[100:]}.items():
        pq.write_table(part, tmp_path / "mixed" / f"{name}.parquet")
    run_cli("implant", search_run_copy, tmp_path / "mixed", "--name", "again", "--json").json()
    original, reordered = (
        Memory.open(search_run_copy / "library" / name / "memory") for name in ("forest", "again")
    )
    for name, array in original.arrays.items():
        assert np.allclose(reordered.arrays[name], array, atol=1e-3)


def test_implant_extend_remove_cycle_restores_run(run_cli, search_run_copy, tmp_path):
    def get_success_rate():
        return run_cli("evaluate", search_run_copy, "--env-arg", "trail=moor", "--json").json()[
            "success_rate"
        ]

    before = read_files(search_run_copy)
    assert get_success_rate() == 0
    run_cli(
        "implant",
        search_run_copy,
        collect_trail(run_cli, tmp_path / "moor", "moor"),
        "--name",
        "moor",
        "--json",
    ).json()
    assert get_success_rate() == 1
    run_cli("implant", search_run_copy, tmp_path / "moor", "--name", "moor", "--extend").assert_rejected(
        "another --seed"
    )
    new_episodes = collect_trail(run_cli, tmp_path / "more", "moor", "--seed", 2000)
    result = run_cli("implant", search_run_copy, new_episodes, "--name", "moor", "--extend", "--json").json()
    summary = result["world_models"]["moor"]
    episode_summary = run_cli("show", search_run_copy / "library" / "moor" / "episodes", "--json").json()
    assert (summary["episodes"], summary["steps"]) == (6, episode_summary["steps"])
    assert get_success_rate() == 1
    run_cli("remove", search_run_copy, "moor", "--json").json()
    assert read_files(search_run_copy) == before


def test_run_rejects_changed_episodes_when_domain_was_extended(run_cli, search_run_copy, tmp_path):
    run_cli(
        "implant",
        search_run_copy,
        collect_trail(run_cli, tmp_path / "more", "forest"),
        "--name",
        "forest",
        "--extend",
        "--json",
    ).json()
    run_cli("run", search_run_copy / "recipe.yaml", "--set", "demonstrations.episodes=5").assert_rejected(
        "forest extends"
    )


def test_rerun_rebuilds_only_changed_artifacts(run_cli, search_run_copy):
    def get_modification_times():
        directories = ("episodes", "held_out", "encoder", "library", "planet", "predictions", "evaluations")
        return {
            file: file.stat().st_mtime_ns
            for name in directories
            for file in (search_run_copy / name).rglob("*.*")
        }

    before = get_modification_times()
    run_cli("run", search_run_copy / "recipe.yaml", "--set", "search.kind=l2", "--json").json()
    assert {file.parent.name for file, time in get_modification_times().items() if before[file] != time} == {
        "predictions"
    }


def test_evaluation_is_independent_of_placement(run_cli, search_run):
    options = ("--set", "device=auto", "--set", "retrieval.k=2", "--json")
    fused, actors = (
        run_cli("evaluate", search_run, "--set", f"placement={placement}", *options).json()
        for placement in ("fused", "actors")
    )
    assert fused | {"protocol": None} == actors | {"protocol": None}


def test_predictions_beat_last_frame_baseline(run_cli, search_run):
    result = run_cli("predict", search_run, search_run / "held_out" / "desert", "--json").json()
    assert result == json.loads((search_run / "predictions.json").read_text())["desert"]
    ssim = {name: metrics["ssim"][-1] for name, metrics in result["predictors"].items()}
    assert min(ssim["search"], ssim["l2"]) > max(ssim["last_frame"], ssim["planet"]) + 0.2


def test_implanted_memory_decodes_unseen_background(run_cli, search_run_copy, tmp_path):
    wall = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    (tmp_path / "wall").mkdir()
    with closing(FrameWriter(tmp_path / "wall" / "0.parquet", 0, None)) as writer:
        writer.write(np.stack([wall] * 9), np.zeros(9, np.int64), np.zeros(9))
    run_cli("implant", search_run_copy, tmp_path / "wall", "--name", "wall", "--json").json()
    assert (
        np.abs(wormi_ray.load(search_run_copy).predict([wall], horizon=2).frames - wall.astype(int)).max()
        <= 1
    )


def test_python_agent_acts_and_predicts(search_run):
    agent = wormi_ray.load(search_run)
    env = gym.make(trails.ID, trail="desert")
    frame, info = env.reset(seed=0)
    action = agent.policy()(frame, info)
    prediction = agent.predict([frame], [action])
    real = agent.encoder.resize_frames(env.step(action)[0][None])
    assert action == trails.Trails("desert").forward_actions[env.unwrapped.position - 1]
    assert prediction.world_model == "desert" and np.abs(prediction.frames.astype(int) - real).mean() < 20
    with pytest.raises(wormi_ray.BadInput, match="uint8"):
        agent.policy()(frame / 255)
    with pytest.raises(wormi_ray.BadInput, match="not a tuple"):
        agent.policy()(env.reset())
    with pytest.raises(wormi_ray.BadInput, match="actions is a list"):
        agent.predict([frame], 1)


def test_report_renders_images_in_browser(search_run, open_page):
    page = open_page((search_run / "report.html").read_text())
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    # 2 videos, then strips for 2 trails × 2 samples × (real frames and 6 predictors).
    assert widths == [32] * 2 + [5 * 64] * (2 * 2 * 7)
    assert page.locator("#predictions svg").count() == 4


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("search.kind=kl", ["search.kind", "σ", "pca"]),
        ("comparison.planners.blind.search=kl", ["comparison.planners.blind.search", "σ"]),
        ("encoder.kind=pretrained", ["no decoder"]),
        ("planet.steps=0", ["planet.steps is 0"]),
        ("planner.reflex={actions: [1], step: 1}", ["did you mean steps?"]),
        ("planner.reflex={actions: [7]}", ["planner.reflex.actions", "7"]),
        ("comparison.planners.blind.horizn=1", ["did you mean horizon?"]),
        ("composer.heads=2", ["other method"]),
        ("method=serch", ["'implanting' or 'search'"]),
        ("env.id=errands:Errands-v0", ["Errands-v0"]),
        ("imported.mine=/no/such/directory", ["wormi import"]),
    ],
)
def test_run_writes_nothing_when_recipe_is_invalid(run_cli, search_recipe, tmp_path, setting, words):
    run_cli("run", search_recipe, "--out", tmp_path / "run", "--set", setting).assert_rejected(*words)
    assert not (tmp_path / "run").exists()


def test_commands_reject_unsupported_input(run_cli, search_run_copy, implanting_run, search_recipe):
    held_out = search_run_copy / "held_out" / "forest"
    run_cli("predict", implanting_run, held_out).assert_rejected("only memories")
    run_cli("predict", search_run_copy, implanting_run / "episodes" / "farm").assert_rejected("text")
    run_cli("predict", search_run_copy, held_out, "--horizon", 500).assert_rejected("horizon of 500")
    run_cli("run", search_recipe, "--out", implanting_run).assert_rejected("implanting")
    run_cli("implant", search_run_copy, held_out, "--name", "moon", "--extend").assert_rejected(
        "desert, forest"
    )
    file = search_run_copy / "library" / "forest" / "memory" / "mean.npy"
    file.write_bytes(file.read_bytes()[:-30])
    run_cli("evaluate", search_run_copy).assert_rejected(str(file.parent), "damaged")
