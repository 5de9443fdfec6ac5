"""`.npz` files as Dreamer, Crafter, `imitation` and Stable-Baselines write them."""

import pickle

import numpy as np
import pytest
from PIL import Image

FRAMES = np.arange(5, dtype=np.uint8).reshape(5, 1, 1, 1) * np.ones((8, 8, 3), np.uint8)
"""Each frame's pixels are its index."""
ACTIONS = [2, 0, 1, 2]
REWARDS = [0, 0, 1, 0, 5]
IS_LAST = np.arange(5) == 4
FLAGS = {"is_first": np.arange(5) == 0, "is_last": IS_LAST, "is_terminal": IS_LAST}
ONE_HOT = np.eye(3, dtype=np.float32)[ACTIONS]
LAYOUTS = {
    "crafter": {"action": [0, *ACTIONS], "done": IS_LAST, "discount": [0.0, 1, 1, 1, 0]},
    "dreamer-v1": {"action": np.pad(ONE_HOT, [(1, 0), (0, 0)]), "discount": [1.0, 1, 1, 1, 0]},
    "dreamer-v2": {"action": np.pad(ONE_HOT, [(1, 0), (0, 0)]), **FLAGS},
    "dreamer-v3": {"action": [*ACTIONS, 0], "stepid": np.zeros((5, 20), np.uint8), **FLAGS},
    "dreamer-v3-one-hot": {"action": np.pad(ONE_HOT, [(0, 1), (0, 0)]), **FLAGS},
    "rlds": {"action": [*ACTIONS, 0], "reward": [*REWARDS[1:], 0], "discount": np.ones(5), **FLAGS},
}


def write_npz(file, **arrays):
    np.savez(file, **arrays)
    return file


def get_frame_indices(cells):
    return [cell[0] for cell in cells.dropna()]


@pytest.mark.parametrize("name", LAYOUTS)
def test_import_pairs_each_action_with_the_frame_before_it(import_episodes, tmp_path, name):
    rows = import_episodes(
        write_npz(tmp_path / "a.npz", **{"image": FRAMES, "reward": REWARDS} | LAYOUTS[name])
    )
    assert (get_frame_indices(rows.observation), get_frame_indices(rows.next_observation)) == (
        [0, 1, 2, 3],
        [4],
    )
    assert (list(rows.action), list(rows.reward)) == (ACTIONS, REWARDS[1:])
    assert list(rows.terminated) == [False, False, False, True]
    assert "0: frame 0 -> 2, reward 0" in import_episodes.stderr


def test_import_reads_a_recorder_directory_whose_episode_hit_the_time_limit(import_episodes, tmp_path):
    (directory := tmp_path / "logs").mkdir()
    (directory / "stats.jsonl").write_text('{"length": 4, "reward": 6.0}\n')
    arrays = LAYOUTS["crafter"] | {"discount": [0.0, 1, 1, 1, 1]}
    write_npz(directory / "a.npz", image=FRAMES, reward=REWARDS, **arrays)
    rows = import_episodes(directory)
    assert (list(rows.action), rows.terminated.any(), rows.truncated[3]) == (ACTIONS, False, True)


def test_import_rejects_npz_when_first_row_may_be_padding(import_episodes, assert_import_rejected, tmp_path):
    file = write_npz(tmp_path / "a.npz", image=FRAMES, action=[0, *ACTIONS], reward=REWARDS)
    assert_import_rejected(file, "--column next_observation=image", "--column observation=image")
    assert list(import_episodes(file, "--column", "next_observation=image").action) == ACTIONS
    assert list(import_episodes(file, "--column", "observation=image").action) == [0, *ACTIONS]


def test_import_splits_imitation_rollouts_without_unpickling_infos(import_episodes, tmp_path, monkeypatch):
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    arrays = {
        "acts": [2, 0, 1],
        "rews": [0, 1, 2],
        "infos": [{}] * 3,
        "terminal": [False, True],
        "indices": [1],
    }
    rows = import_episodes(write_npz(tmp_path / "a.npz", obs=FRAMES, **arrays))
    assert (get_frame_indices(rows.observation), get_frame_indices(rows.next_observation)) == (
        [0, 2, 3],
        [1, 4],
    )
    assert (list(rows.episode), list(rows.reward)) == ([0, 1, 1], [0, 1, 2])
    assert list(rows.terminated) == [False, False, True] and "infos" in import_episodes.stderr


def test_import_reads_the_images_that_stable_baselines_names(import_episodes, tmp_path):
    (images := tmp_path / "expert" / "recorded_images").mkdir(parents=True)
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(images / f"{index}.png")
    file = write_npz(
        images.parent / "a.npz",
        obs=[f"runs/expert/recorded_images/{index}.png" for index in range(4)],
        actions=np.reshape(ACTIONS, (4, 1)),
        episode_returns=[0, 0],
        success=[True, False],
        episode_starts=[True, False, True, False],
    )
    for arguments in ([file], [images.parent], [images, "--actions", file]):
        rows = import_episodes(*arguments)
        assert (get_frame_indices(rows.observation), list(rows.episode)) == ([0, 1, 2, 3], [0, 0, 1, 1])
        assert rows.action.dtype == np.int64 and list(rows.action) == ACTIONS


@pytest.mark.parametrize(
    "cell", ["array([0.5, 1. ], dtype=float32)", "[np.float32(0.5), 1]", "0.5 1", "0.5;1"]
)
def test_import_reads_an_action_in_any_spelling_beside_the_frame_after_it(import_episodes, tmp_path, cell):
    (directory := tmp_path / "lap").mkdir()
    for index in range(2):
        Image.fromarray(FRAMES[index]).save(directory / f"{index}.png")
    (directory / "a.csv").write_text(f'image,action\n0.png,\n1.png,"{cell}"\n')
    rows = import_episodes(directory, "--column", "next_observation=image")
    assert (get_frame_indices(rows.observation), np.stack(rows.action).tolist()) == ([0], [[0.5, 1]])
