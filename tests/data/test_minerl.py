"""Imports of synthetic trajectories in MineRL's format. No real MineRL data is tested."""

import shutil

import av
import numpy as np
import pandas as pd
import pytest

import wormi_ray

LEADING_FRAME_COUNT = 7


def get_gray_level(frame):
    return 20 + frame * 5 % 200


def write_trajectory(directory, steps, frames=None, **extra_arrays):
    directory.mkdir(parents=True)
    with av.open(directory / "recording.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 20, width=64, height=64, bit_rate=10**7)
        for frame in range(frames or LEADING_FRAME_COUNT + steps + 1):
            video_frame = av.VideoFrame.from_ndarray(
                np.full((64, 64, 3), get_gray_level(frame), np.uint8), format="rgb24"
            )
            video.mux(stream.encode(video_frame))
        video.mux(stream.encode())
    arrays = {
        "action$camera": np.arange(2 * steps, dtype=np.float32).reshape(steps, 2),
        "action$forward": np.arange(steps) % 2,
        "action$place": np.array(["none", "dirt", "none"])[np.arange(steps) % 3],
        "observation$compassAngle": np.zeros(steps + 1),
        "reward": np.arange(steps),
    }
    np.savez(directory / "rendered.npz", **arrays | extra_arrays)
    (directory / "metadata.json").write_text("{}")


def test_import_aligns_minerl_frames_from_the_end(run_cli, tmp_path):
    write_trajectory(tmp_path / "data" / "long", 600)
    summary = run_cli("import", tmp_path / "data", "--out", tmp_path / "episodes", "--json").json()
    rows = pd.read_parquet(tmp_path / "episodes")
    assert (summary["episodes"], summary["steps"], list(rows.reward)) == (1, 600, list(range(600)))
    gray_levels = [
        np.frombuffer(frame, np.uint8).mean() for frame in [*rows.observation, rows.next_observation.iloc[-1]]
    ]
    assert gray_levels == pytest.approx(
        [get_gray_level(LEADING_FRAME_COUNT + step) for step in range(601)], abs=2.4
    )
    action = rows.action[514]
    assert (list(action["camera"]), action["forward"], action["place"]) == ([1028, 1029], 0, "dirt")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"frames": 10}, ["10 frames", "need 11"]),
        ({"action$jump": np.zeros(3)}, ["action$jump", "(3,)"]),
        ({"action$jump": np.array([{}] * 10)}, ["rendered.npz", "pickle"]),
        ({"action$jump": np.zeros(10)}, ["import each task by itself"]),
        ("recording.mp4", ["can't read", "recording.mp4"]),
        ("rendered.npz", ["can't read", "rendered.npz"]),
    ],
)
def test_import_rejects_invalid_minerl_trajectory(run_cli, tmp_path, fault, words):
    write_trajectory(tmp_path / "data" / "a", 10)
    write_trajectory(tmp_path / "data" / "b", 10, **fault if isinstance(fault, dict) else {})
    if isinstance(fault, str):
        file = tmp_path / "data" / "b" / fault
        file.write_bytes(file.read_bytes()[:200])
    run_cli("import", tmp_path / "data", "--out", tmp_path / "episodes").assert_rejected("data/b", *words)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_minerl_paper_recipe_runs_on_imported_data(run_cli, cluster, tmp_path):
    for name in "abc":
        write_trajectory(tmp_path / "data" / name, 30)
        write_trajectory(tmp_path / "other" / name, 30, **{"action$jump": np.zeros(30, np.int8)})
    for source, output_name in {"data": "episodes", "other": "jumps"}.items():
        run_cli("import", tmp_path / source, "--out", tmp_path / output_name, "--json").json()
    overrides = {
        "device": "cpu",
        "imported": f"{{treechop: {tmp_path / 'episodes'}, jumping: {tmp_path / 'jumps'}}}",
        "encoder.epochs": 1,
        "planet.steps": 2,
        "prediction": "{episodes: 1, starts: 2}",
    }
    options = [part for key, value in overrides.items() for part in ("--set", f"{key}={value}")]
    run_cli("run", "minerl-paper", "--out", tmp_path / "run", "--json", *options).json()
    summary = run_cli("show", tmp_path / "run", "--json").json()
    assert summary["world_models"]["treechop"]["steps"] == 60
    divergence = {
        name: curves["kl"][-1] for name, curves in summary["predictions"]["treechop"]["predictors"].items()
    }
    assert divergence["reconstruction"] == 0 and {"kl", "rollout", "l2", "planet"} < divergence.keys()
    shutil.rmtree(tmp_path / "episodes")
    run_cli("run", tmp_path / "run" / "recipe.yaml", "--json").json()
    internal_copy = f"imported.treechop={tmp_path / 'run' / 'episodes' / 'treechop'}"
    run_cli("run", tmp_path / "run" / "recipe.yaml", "--set", internal_copy).assert_rejected("inside the run")
    action = wormi_ray.load(tmp_path / "run").policy()(np.zeros((64, 64, 3), np.uint8))
    assert action["camera"].shape == (2,) and action["place"] in ("none", "dirt")
