"""Imports of frames from files that NumPy, Pillow and FFmpeg wrote."""

import zipfile

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from wormi_ray.data.frame_dataset import FrameDataset

FRAMES = np.random.default_rng(0).integers(256, size=(12, 10, 14, 3), dtype=np.uint8)
GRAY = FRAMES[..., :1].repeat(3, 3)
ACTIONS = np.arange(12) % 5
OPAQUE = np.concatenate([FRAMES, np.full_like(FRAMES[..., :1], 255)], 3)


def decode_frames(rows, shape=FRAMES.shape[1:]):
    cells = [*rows.observation, *rows.next_observation.dropna()[-1:]]
    return np.array([np.frombuffer(cell, np.uint8).reshape(shape) for cell in cells])


def write_npz(directory, **arrays):
    np.savez_compressed(directory / "steps.npz", **{"observations": FRAMES, "actions": ACTIONS} | arrays)
    return directory / "steps.npz"


def write_images(directory, frames=FRAMES, table=None):
    (directory / "frames").mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / "frames" / f"Frame{index}.png")
    (directory / "actions.csv").write_text(table or pd.DataFrame({"action": ACTIONS}).to_csv(index=False))
    return directory


def write_video(file, shades):
    with av.open(file, "w") as container:
        stream = container.add_stream("mpeg4", 20, width=640, height=320, bit_rate=10**7)
        for shade in shades:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((320, 640, 3), shade, np.uint8))))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (FRAMES, FRAMES),
        (FRAMES[..., 0], GRAY),
        (FRAMES[..., :1], GRAY),
        (OPAQUE, FRAMES),
        (FRAMES / np.float32(255), FRAMES),
        (FRAMES.astype(np.float64), FRAMES),
        (FRAMES.astype(np.int64), FRAMES),
        (FRAMES.transpose(0, 3, 1, 2) / 255, FRAMES),
    ],
    ids=["RGB", "grey", "one channel", "RGBA", "0 to 1", "0.0 to 255.0", "int64", "channels first"],
)
def test_import_gives_same_frames_for_any_array_layout(import_episodes, tmp_path, stored, expected):
    rows = import_episodes(write_npz(tmp_path, observations=stored))
    assert (decode_frames(rows) == expected).all() and list(rows.action) == list(ACTIONS)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"observations": FRAMES / 127.5 - 1}, ["pixels run from -1 to 1"]),
        ({"observations": np.where(FRAMES > 250, np.nan, 0.5)}, ["nan"]),
        ({"observations": FRAMES[:, :3]}, ["its first or its last axis"]),
        ({"observations": FRAMES[..., [0, 1, 2, 0]]}, ["a stack of frames"]),
        ({"observations": FRAMES[:, 0, 0]}, ["neither text nor a picture"]),
        ({"observations": FRAMES[:9]}, ["12 actions", "(9, 10, 14, 3)"]),
        ({"actions": np.where(ACTIONS == 3, np.nan, 0.0)}, ["NaN"]),
        ({"rewards": np.zeros(5)}, ["12 actions", "5 of reward"]),
        ({"actions": np.array([{}] * 12)}, ["pickled"]),
    ],
)
def test_import_rejects_ambiguous_or_invalid_arrays(assert_import_rejected, tmp_path, arrays, words):
    assert_import_rejected(write_npz(tmp_path, **arrays), "steps.npz", *words)


def test_import_splits_arrays_into_episodes_with_final_frames(import_episodes, tmp_path):
    actions = np.arange(20, dtype=np.float32).reshape(10, 2)
    rows = import_episodes(
        write_npz(tmp_path, actions=actions, dones=np.arange(10) == 3, rewards=np.arange(10)[:, None])
    )
    assert list(rows.episode) == [0] * 4 + [1] * 6 and list(rows.reward) == list(range(10))
    assert (np.concatenate([decode_frames(group) for _, group in rows.groupby("episode")]) == FRAMES).all()
    assert (np.stack(rows.action) == actions).all()


def test_import_reads_text_arrays(import_episodes, tmp_path):
    rows = import_episodes(
        write_npz(tmp_path, observations=["yard", "barn", "done"], actions=["go", "take"], instruction="hay")
    )
    assert (list(rows.observation), list(rows.next_observation)) == (["hay\nyard", "barn"], ["barn", "done"])


def test_import_rejects_array_when_header_claims_a_terabyte(assert_import_rejected, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("obs.npy", "w") as array:
        np.lib.format.write_array_header_1_0(
            array, {"descr": "|u1", "fortran_order": False, "shape": (2**40,)}
        )
    assert_import_rejected(tmp_path / "a.npz", "can't read")


def test_import_reads_mixed_images_in_natural_order(import_episodes, tmp_path):
    mixed = [
        OPAQUE[0],
        FRAMES[1, ..., 0],
        FRAMES[2, ..., 0] * np.uint16(257),
        np.full((20, 28, 3), 7, np.uint8),
    ]
    rows = import_episodes(write_images(tmp_path / "lap", [*mixed, *FRAMES[4:]]))
    expected = np.array([FRAMES[0], GRAY[1], GRAY[2], np.full_like(FRAMES[3], 7), *FRAMES[4:]])
    assert (
        decode_frames(rows) == expected
    ).all() and "1 frames were resized to 14×10" in import_episodes.stderr


def test_import_reads_named_images_with_multi_column_actions(import_episodes, tmp_path):
    table = "Lap 1\nFile;Steer;Gas\nC:\\lap\\frames\\frame10.png;-0,5;1\nframe2.PNG;0;1\n"
    rows = import_episodes(write_images(tmp_path / "lap", table=table), "--column", "action=steer,gas")
    assert (decode_frames(rows) == FRAMES[[2, 10]]).all() and np.stack(rows.action).tolist() == [
        [0, 1],
        [-0.5, 1],
    ]
    assert "10 images" in import_episodes.stderr


def test_import_rejects_missing_image_or_invalid_action(assert_import_rejected, tmp_path):
    assert_import_rejected(write_images(tmp_path / "a", FRAMES[:9]), "12 actions", "9 frames")
    assert_import_rejected(
        write_images(tmp_path / "b", table="action\n1\n2\nl\n"), "line 4", "'l'", "unlike 1"
    )
    (write_images(tmp_path / "c", [*FRAMES, FRAMES[0]]) / "frames" / "Frame5.png").unlink()
    assert_import_rejected(tmp_path / "c", "Frame6.png comes after frame 4")
    (file := write_images(tmp_path / "d") / "frames" / "Frame7.png").write_bytes(file.read_bytes()[:200])
    assert_import_rejected(tmp_path / "d", "can't read", "Frame7.png")
    Image.new("1", (5000, 5000)).save(file)
    assert_import_rejected(tmp_path / "d", "5000×5000")


@pytest.mark.parametrize(
    ("frames", "table", "words"),
    [
        (2, "frame,action\n1,0\n2,0\n", "is for frame 1, but frame 0"),
        (4, "episode,frame,action\n0,0,0\n1,1,0\n", "is for frame 1, but frame 2"),
        (3, "action,reward\n1,\n,\n2,\n", "follows an empty row"),
        (1, 'action\n"0,1"\n', "no number"),
        (1, "file,action\nframes/Frame1.png,0\n", "0 such images"),
    ],
)
def test_import_rejects_misaligned_frames(assert_import_rejected, tmp_path, frames, table, words):
    assert_import_rejected(write_images(tmp_path / "lap", FRAMES[:frames], table), words)


def test_import_reorders_lexicographically_sorted_frames(import_episodes, tmp_path):
    file_table = pd.DataFrame(
        {"file": [f"Frame{n}.png" for n in range(12)], "action_10": range(12), "action_9": 0}
    )
    rows = import_episodes(
        write_images(tmp_path / "a", table=file_table.sort_values("file").to_csv(index=False))
    )
    assert (decode_frames(rows) == FRAMES).all() and np.stack(rows.action).T.tolist() == [
        [0] * 12,
        list(range(12)),
    ]
    directory = write_images(tmp_path / "b", FRAMES[:3], "action\nTrue\nFalse\n") / "frames"
    for index, time in enumerate(["7.125", "7.25", "7.5"]):
        (directory / f"Frame{index}.png").rename(directory / f"{time}.png")
    rows = import_episodes(directory.parent)
    assert (decode_frames(rows) == FRAMES[:3]).all() and list(rows.action) == [1, 0]


def test_import_splits_episodes_when_next_frame_differs(import_episodes, tmp_path):
    steps = {"observations": FRAMES[[0, 1, 7, 8]], "next_obs": FRAMES[[1, 2, 8, 9]], "actions": range(4)}
    assert list(import_episodes(write_npz(tmp_path, **steps)).episode) == [0, 0, 1, 1]


def test_import_pairs_downscaled_videos_with_tables_by_name(
    import_episodes, assert_import_rejected, tmp_path
):
    (directory := tmp_path / "laps").mkdir()
    for name, actions in {"lap9": ["[0 1]"] * 5, "lap10": ["[0.5, 1]"] * 5}.items():
        write_video(directory / f"{name}.mp4", range(20, 200, 30))
        pd.DataFrame({"frame": range(5), "action": actions})[::-1].to_csv(
            directory / f"{name}.csv", index=False
        )
    rows = import_episodes(directory)
    assert FrameDataset(import_episodes.output_directory).shape == (128, 256, 3) and np.stack(rows.action)[
        ::5
    ].tolist() == [
        [0, 1],
        [0.5, 1],
    ]
    assert decode_frames(rows[:5], (-1,)).mean(1) == pytest.approx(range(20, 200, 30), abs=2.5)
    assert len(import_episodes(directory / "lap9.mp4")) == 5
    table = (directory / "lap9.csv").rename(tmp_path / "elsewhere.csv")
    assert_import_rejected(directory / "lap9.mp4", "needs a table")
    assert (
        len(import_episodes(directory / "lap9.mp4", "--actions", table, "--size", 32).observation[0])
        == 32 * 16 * 3
    )
    (directory / "lap10.mp4").write_text("ffconcat version 1.0\nfile lap9.mp4\n")
    assert_import_rejected(directory / "lap10.mp4", "can't read")
