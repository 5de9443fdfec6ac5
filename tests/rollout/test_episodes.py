"""Collection, validation and splitting of text episode datasets."""

import gymnasium as gym
import pandas as pd
import pyarrow.parquet as pq
import pytest

from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.implanting.data.splits import split_episodes
from wormi_ray.utils.errors import BadInput

ROWS = pd.DataFrame(
    {
        "episode": ["b", "a", "a"],
        "step": [0, 1, 0],
        "observation": ["z", "y", "x"],
        "action": ["3", "2", "1"],
        "reward": [1, 1, 0],
    }
)


def test_collect_writes_replayable_episodes(run_cli, cluster, tmp_path):
    output_directory = tmp_path / "episodes"
    arguments = ["--episodes", 120, "--seed", 7, "--noise", 0.1, "--env-arg", "rooms=bathroom", "--json"]
    summary = run_cli("collect", "wormi/ALFWorld-v0", "--out", output_directory, *arguments).json()
    table = pd.read_parquet(output_directory)
    assert (summary["episodes"], summary["steps"], summary["mean_return"]) == (120, len(table), 1)
    assert len(list(output_directory.glob("*.parquet"))) == 2 and set(table.episode) == set(range(7, 127))
    assert 0.08 < (table.action != table.expert_action).mean() < 0.2
    env = gym.make("wormi_envs:wormi/ALFWorld-v0", rooms="bathroom")
    for seed, steps in table.groupby("episode"):
        observation, info = env.reset(seed=int(seed))
        for row in steps.itertuples():
            assert (row.observation, list(row.admissible_commands)) == (
                observation,
                info["admissible_commands"],
            )
            observation, reward, _, _, info = env.step(row.action)
            assert (row.next_observation, row.reward) == (observation, reward)
    run_cli("collect", "wormi/ALFWorld-v0", "--out", output_directory).assert_rejected("already exists")


def test_collect_rejects_invalid_game_file(run_cli, tmp_path):
    (tmp_path / "game.tw-pddl").write_text("{")
    result = run_cli(
        "collect", "wormi/ALFWorld-v0", "--out", tmp_path / "out", "--env-arg", f"games={tmp_path}"
    )
    result.assert_rejected("game.tw-pddl")
    assert not (tmp_path / "out").exists()


def test_dataset_reads_unordered_rows_with_only_required_columns(tmp_path):
    ROWS[:2].to_parquet(tmp_path / "one.parquet")
    ROWS[2:].to_parquet(tmp_path / "two.parquet")
    episodes = EpisodeDataset(tmp_path)
    episodes.validate()
    transitions = [
        [(step.observation, step.action, step.next_observation) for step in episode]
        for episode in episodes.read_episodes(episodes.get_episode_ids())
    ]
    assert transitions == [[("x", "1", "y"), ("y", "2", None)], [("z", "3", None)]]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (ROWS.drop(columns="action"), "lacks the column action"),
        (ROWS.assign(action=1), "action holds whole numbers, not text"),
        (ROWS.assign(reward="high"), "reward holds text, not numbers"),
        (ROWS.assign(admissible_commands="a, b"), "admissible_commands holds text, not lists of text"),
        (ROWS.assign(observation=["z", None, "x"]), "observation has empty cells"),
        (ROWS.assign(step=0), "episode a has steps that are missing or repeated"),
        (ROWS.assign(step=[0, 2, 0]), "episode a has steps that are missing or repeated"),
        (ROWS[:0], "holds no steps"),
    ],
)
def test_dataset_rejects_invalid_table(tmp_path, rows, cause):
    rows.to_parquet(tmp_path / "steps.parquet")
    with pytest.raises(BadInput, match=cause):
        EpisodeDataset(tmp_path).validate()


def test_split_episodes_keeps_start_keys_disjoint(tmp_path):
    rows = {"episode": range(160), "step": 0, "action": "a", "reward": 0}
    rows |= {"task": [str(n % 20) for n in range(160)], "observation": [str(n % 8) for n in range(160)]}
    pd.DataFrame(rows).to_parquet(tmp_path / "steps.parquet")
    training, held_out = split_episodes(tmp_path, max_held_out=24, seed=0)
    assert (len(training.ids), len(held_out.ids)) == (152, 8)
    assert not {n % 40 for n in training.ids} & {n % 40 for n in held_out.ids}


def test_dataset_rejects_truncated_or_newer_file(tmp_path):
    file = tmp_path / "steps.parquet"
    ROWS.to_parquet(file)
    pq.write_table(pq.read_table(file).replace_schema_metadata({"wormi_format_version": "99"}), file)
    with pytest.raises(BadInput, match="format version 99"):
        EpisodeDataset(tmp_path)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(BadInput, match="not a whole Parquet file"):
        EpisodeDataset(tmp_path)
