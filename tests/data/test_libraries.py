"""Imports of Minari and RLlib datasets, and exports to Minari."""

import json
import pickle

import gymnasium as gym
import minari
import msgpack
import numpy as np
import pandas as pd
import pytest
from minari.data_collector import EpisodeBuffer

import errands
import trails
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.rollout.frame_collection import collect_frame_shard
from wormi_ray.rollout.text_collection import collect_text_shard
from wormi_ray.utils.progress import run_generator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
FRAMES = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
FRAME_SPACE = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)


@pytest.fixture
def write_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(observations, actions, spaces, infos=None, **options):
        steps = {"rewards": [0.0, 0.5, 1.0], "terminations": [False, False, True], "truncations": [False] * 3}
        buffers = [EpisodeBuffer(observations=observations, actions=actions, infos=infos, **steps)] * 2
        minari.create_dataset_from_buffers(
            "external-v0",
            buffers,
            observation_space=spaces[0],
            action_space=spaces[1],
            jpeg_encoding=False,
            **options,
        )
        return tmp_path / "external-v0"

    return write


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_import_reads_selected_key_of_minari_dict_observations(
    write_minari_dataset, import_episodes, assert_import_rejected, data_format
):
    observation_space = gym.spaces.Dict(image=FRAME_SPACE, mission=gym.spaces.Text(9))
    observations = {"image": FRAMES, "mission": list("abcd")}
    directory = write_minari_dataset(
        observations, np.arange(3), (observation_space, gym.spaces.Discrete(3)), data_format=data_format
    )
    assert_import_rejected(directory, "observes image, mission")
    rows = import_episodes(directory, "--column", "observation=image")
    assert "mission" in import_episodes.stderr
    assert (list(rows.action), list(rows.reward)) == ([0, 1, 2] * 2, [0, 0.5, 1] * 2)
    assert b"".join([*rows.observation[:3], rows.next_observation[2]]) == FRAMES.tobytes()


def test_import_reads_success_from_minari_infos(write_minari_dataset, import_episodes):
    text = gym.spaces.Text(9)
    rows = import_episodes(
        write_minari_dataset(list("abcd"), list("xyz"), (text, text), {"is_success": np.arange(4) == 3})
    )
    assert rows.won.dropna().to_dict() == {2: True, 5: True}


def test_import_rejects_minari_dataset_when_damaged_or_without_spaces(
    write_minari_dataset, assert_import_rejected
):
    directory = write_minari_dataset(FRAMES, np.arange(3), (FRAME_SPACE, gym.spaces.Discrete(3)))
    (file := directory / "data" / "main_data.hdf5").write_bytes(file.read_bytes()[:999])
    assert_import_rejected(directory, "can't read the Minari dataset")
    metadata = json.loads((file := directory / "data" / "metadata.json").read_text())
    file.write_text(json.dumps({key: value for key, value in metadata.items() if key != "action_space"}))
    assert_import_rejected(directory, "would run its environment's code")


@pytest.mark.parametrize(
    ("env_id", "collect_shard"), [(errands.ID, collect_text_shard), (trails.ID, collect_frame_shard)]
)
def test_export_round_trips_through_minari(
    run_cli, write_minari_dataset, import_episodes, tmp_path, env_id, collect_shard
):
    (source_directory := tmp_path / "source").mkdir()
    run_generator(
        collect_shard(
            EnvironmentFactory(env_id), range(3), 0.3, lambda seed: source_directory / f"{seed}.parquet"
        )
    )
    run_cli("export", source_directory, "--out", tmp_path / "demos-v1", "--json").json()
    rows = pd.read_parquet(source_directory)
    exported = minari.load_dataset("demos-v1")
    assert (exported.total_episodes, exported.total_steps) == (3, len(rows))
    assert list(exported[1].actions) == list(rows.action[rows.episode == 1])
    assert all(observation in exported.observation_space for observation in exported[1].observations)
    reimported = import_episodes(tmp_path / "demos-v1")
    pd.testing.assert_frame_equal(reimported[rows.columns], rows)
    run_cli("export", source_directory, "--out", tmp_path / "demos-v1").assert_rejected("already exists")


def test_export_round_trips_dict_actions_without_final_frame(run_cli, import_episodes, tmp_path):
    actions = np.array([([0.5, 1], "dirt"), ([0, 0], "none")] * 2, [("camera", "f4", 2), ("place", "U4")])
    np.savez(tmp_path / "a.npz", obs=FRAMES, actions=actions, timeouts=[0, 0, 0, 1])
    rows = import_episodes(tmp_path / "a.npz")
    run_cli("export", import_episodes.output_directory, "--out", tmp_path / "a-v0", "--json").json()
    reimported = import_episodes(tmp_path / "a-v0")
    assert reimported.next_observation.isna().all() and repr(list(reimported.action)) == repr(
        list(rows.action)
    )


def test_import_joins_rllib_chunks_without_duplicates(cluster, import_episodes, tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    config = PPOConfig().environment("Trails-v0").offline_data(output=str(tmp_path / "recorded"))
    runner = OfflineSingleAgentEnvRunner(config=config.rl_module(model_config={"conv_filters": [[4, 4, 4]]}))
    chunks = [chunk for _ in range(2) for chunk in runner.sample(num_timesteps=50, random_actions=True)]
    rows = import_episodes(tmp_path / "recorded")
    assert len(chunks) > rows.episode.nunique() > 1
    assert list(rows.action) == [action for chunk in chunks for action in chunk.get_actions()]
    assert list(rows.reward) == [reward for chunk in chunks for reward in chunk.get_rewards()]
    assert list(rows.observation) == [
        frame.tobytes() for chunk in chunks for frame in chunk.get_observations()[:-1]
    ]


def test_import_never_unpickles_rllib_data(assert_import_rejected, tmp_path, monkeypatch):
    monkeypatch.setattr(pickle, "loads", lambda *_: pytest.fail("unpickled"))
    pickled = {b"nd": True, b"kind": b"O", b"type": [["", "|O"]], b"shape": [1], b"data": pickle.dumps([1])}
    buffers = {"observations": [pickled] * 2, "actions": [0], "rewards": [0]}
    state = {"id_": "a", "t": 1, "t_started": 0, "is_terminated": True, "is_truncated": False}
    state |= {name: {"data": data, "lookback": 0} for name, data in buffers.items()}
    pd.DataFrame({"item": [msgpack.packb(state)]}).to_parquet(tmp_path / "a.parquet")
    assert_import_rejected(tmp_path / "a.parquet", "pickled")
    pd.DataFrame({"eps_id": ["a"], "obs": ["BCJN"]}).to_parquet(tmp_path / "a.parquet")
    assert_import_rejected(tmp_path / "a.parquet", "output_write_episodes=True")
