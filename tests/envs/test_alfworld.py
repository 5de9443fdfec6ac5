"""ALFWorld's splits, game files, expert and transcript."""

import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from wormi_envs.alfworld import ALFWorldEnv
from wormi_envs.alfworld.game_dataset import GameDataset, find_official_directory
from wormi_envs.alfworld.game_generator import GameGenerator
from wormi_envs.alfworld.splits import GameFilter
from wormi_envs.alfworld.tasks import TASK_TYPES

requires_data = pytest.mark.skipif(not os.environ.get("ALFWORLD_DATA"), reason="ALFWORLD_DATA is not set")
parametrize_game_sources = pytest.mark.parametrize(
    "games", [None, pytest.param("official", marks=requires_data)]
)

TEST_PLANS = {10, 219, 308, 424}
OPENING = (
    "-= Welcome to TextWorld, ALFRED! =-\n\nYou are in the middle of a room. Looking quickly around you, you "
    "see a cabinet 2, a cabinet 1, a microwave 1, a shelf 2, and a shelf 1.\n\n"
    "Your task is to: put a hot apple in shelf."
)


def collect_reset_infos(env, count):
    return [env.reset(seed=seed)[1] for seed in range(count)]


def parse_plan_number(info):
    return int(info["task_id"].split("/")[0].rsplit("-", 1)[1])


def run_expert(env, seed, noise=0.0):
    """Yield the admissible commands, the command, the observation and the success flag of each step."""
    rng = np.random.default_rng(seed)
    _, info = env.reset(seed=seed)
    assert not info["won"]
    for _ in range(50):
        admissible = info["admissible_commands"]
        command = env.expert_action()
        assert command in admissible or command.replace("go to", "examine") in admissible
        assert command == env.expert_action()
        if rng.random() < noise:
            command = str(rng.choice(admissible))
        observation, _, won, _, info = env.step(command)
        yield admissible, command, observation, won
        if won:
            return


def save_game(directory, task="pick"):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "game.tw-pddl").write_text(
        json.dumps(GameGenerator(GameFilter(tasks=(task,))).load_game(0).source)
    )
    return directory / "game.tw-pddl"


@parametrize_game_sources
def test_env_passes_gymnasium_checker(games):
    env = gym.make("wormi_envs:wormi/ALFWorld-v0", games=games)
    check_env(env.unwrapped, skip_render_check=True)
    assert env.spec.max_episode_steps == 50


def test_generated_games_match_across_processes_and_write_nothing_to_home(tmp_path):
    code = (
        "import sys; from wormi_envs.alfworld import ALFWorldEnv; env = ALFWorldEnv(); env.reset(seed=3);"
        "print(env.step(env.expert_action())); assert not {'alfworld', 'torch', 'ray'} & set(sys.modules)"
    )
    variables = {"HOME": str(tmp_path), "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    env = ALFWorldEnv()
    env.reset(seed=3)
    assert (result.returncode, result.stdout) == (0, f"{env.step(env.expert_action())}\n")
    assert not list(tmp_path.iterdir())


def test_generated_splits_have_disjoint_floor_plans():
    splits = ("train", "fit", "validation", "valid_seen", "valid_unseen")
    plans = {
        split: set(map(parse_plan_number, collect_reset_infos(ALFWorldEnv(split=split), 120)))
        for split in splits
    }
    assert plans["valid_unseen"] == TEST_PLANS
    assert not TEST_PLANS & (plans["train"] | plans["fit"] | plans["validation"] | plans["valid_seen"])
    assert len(plans["validation"]) == 8
    assert not plans["fit"] & plans["validation"]
    assert ALFWorldEnv(split="valid_seen").reset(seed=0) != ALFWorldEnv(split="train").reset(seed=0)


def test_generated_task_types_are_balanced_and_filtered():
    assert ALFWorldEnv().task_count is None
    assert Counter(info["task_type"] for info in collect_reset_infos(ALFWorldEnv(), 18)) == dict.fromkeys(
        TASK_TYPES, 3
    )
    infos = collect_reset_infos(ALFWorldEnv(rooms=["bedroom"], tasks="look, pick_two,heat"), 10)
    assert {info["task_type"] for info in infos} == {"look", "pick_two"}
    assert {parse_plan_number(info) // 100 for info in infos} == {3}


@requires_data
def test_official_splits_have_expected_sizes_and_floor_plans():
    splits = ("train", "fit", "validation", "valid_seen", "valid_unseen")
    entries = {split: GameDataset(find_official_directory(), GameFilter(split)).entries for split in splits}
    plans = {split: {entry.plan for entry in entries[split]} for split in splits}
    assert [len(entries[split]) for split in splits] == [3553, 3341, 212, 140, 134]
    assert not plans["fit"] & plans["validation"]
    assert plans["valid_unseen"] == TEST_PLANS
    assert not plans["train"] & TEST_PLANS
    assert {entry.task_type for entry in entries["validation"][:40]} == set(TASK_TYPES)


@requires_data
def test_consecutive_seeds_cover_each_official_game_once():
    env = ALFWorldEnv("official", "valid_unseen", tasks="look")
    task_ids = [info["task_id"] for info in collect_reset_infos(env, 2 * env.task_count)]
    assert len(set(task_ids)) == env.task_count == 18
    assert task_ids[:18] == task_ids[18:]


def test_training_splits_exclude_test_floor_plans_when_games_is_a_plain_directory(tmp_path):
    for plan in (1, 8, 10):
        save_game(tmp_path / f"pick_and_place_simple-Mug-None-Shelf-{plan}" / "trial")
    save_game(tmp_path / "unknown_plan", "heat")
    expected = {None: 4, "valid_unseen": 4, "valid_seen": 4, "train": 2, "fit": 1, "validation": 1}
    assert {split: ALFWorldEnv(tmp_path, split).task_count for split in expected} == expected
    assert ALFWorldEnv(tmp_path, tasks="heat").reset()[1]["task_type"] == "heat"


def test_split_defaults_to_train_when_games_is_a_data_root(tmp_path, monkeypatch):
    save_game(tmp_path / "json_2.1.1/train/pick_and_place_simple-Mug-None-Shelf-1/a")
    save_game(tmp_path / "json_2.1.1/valid_unseen/pick_and_place_simple-Mug-None-Shelf-10/b")
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    for games in ("official", tmp_path, str(tmp_path / "json_2.1.1")):
        assert parse_plan_number(ALFWorldEnv(games).reset()[1]) == 1
        assert parse_plan_number(ALFWorldEnv(games, "valid_unseen").reset()[1]) == 10


def test_expert_wins_when_games_is_one_file(tmp_path):
    assert list(run_expert(ALFWorldEnv(save_game(tmp_path, "cool")), 0))[-1][-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "test"}, "split 'test'.*valid_unseen"),
        ({"rooms": "garage"}, "room 'garage'.*kitchen"),
        ({"rooms": 3}, "room '3'.*kitchen"),
        ({"tasks": ["pick", "fry"]}, "task 'fry'.*pick_two"),
        ({"tasks": []}, "no task.*pick_two"),
        ({"engine": "turbo"}, "engine 'turbo'.*stock"),
        ({"rooms": "bedroom", "tasks": "heat"}, "rooms=bedroom and tasks=heat"),
    ],
)
def test_env_error_lists_choices_when_argument_is_invalid(arguments, message):
    with pytest.raises(ValueError, match=message):
        ALFWorldEnv(**arguments)


def test_env_error_names_the_fix_when_data_or_package_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="wormi fetch alfworld"):
        ALFWorldEnv("official")
    with pytest.raises(FileNotFoundError, match="absent"):
        ALFWorldEnv(tmp_path / "absent")
    with pytest.raises(ValueError, match="No game in"):
        ALFWorldEnv(tmp_path)
    game = save_game(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'wormi-ray\[alfworld\]'"):
        ALFWorldEnv()
    assert list(run_expert(ALFWorldEnv(game), 0))[-1][-1], "games on disk need no package"


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xfe", b"[]", b"{}", b'{"pddl_domain": "", "grammar": "", "pddl_problem": ""}']
)
def test_env_error_names_the_file_when_game_is_corrupt(content, tmp_path):
    game = save_game(tmp_path / "pick_and_place_simple-Mug-None-Shelf-1" / "trial")
    game.write_bytes(content)
    with pytest.raises(ValueError, match=str(game)):
        ALFWorldEnv(tmp_path).reset()


@parametrize_game_sources
@pytest.mark.parametrize(("noise", "min_wins", "max_mean_steps"), [(0.0, 149, 9), (0.1, 145, 12)])
def test_expert_wins_within_step_budget(games, noise, min_wins, max_mean_steps):
    env = ALFWorldEnv(games)
    episodes = [list(run_expert(env, seed, noise)) for seed in range(150)]
    assert sum(episode[-1][-1] for episode in episodes) >= min_wins
    assert np.mean([len(episode) for episode in episodes]) < max_mean_steps


def test_expert_searches_a_class_in_descending_order():
    env = ALFWorldEnv(tasks="pick")
    checked_pair_count = 0
    for seed in range(100):
        commands = [command for _, command, _, _ in run_expert(env, seed)]
        search = commands[
            : next(index for index, command in enumerate(commands) if command.startswith("take"))
        ]
        visits = [command.split()[-2:] for command in search if not command.startswith("open")]
        for (name, number), next_visit in pairwise(visits):
            if number != "1":
                assert next_visit == [name, str(int(number) - 1)]
                checked_pair_count += 1
    assert checked_pair_count > 20


def test_subgoal_count_increases_until_success():
    env = ALFWorldEnv(tasks="heat")
    done = [sum(env.game.check_subgoals()) for _ in run_expert(env, 0)]
    assert list(dict.fromkeys(done)) == [0, 1, 3]


@parametrize_game_sources
def test_transcript_round_trips_admissible_commands(games):
    env = ALFWorldEnv(games)
    for seed in range(30):
        transcript = env.transcript(env.reset(seed=seed)[0])
        for admissible, command, observation, _ in run_expert(env, seed, noise=0.3):
            assert [
                transcript.expand(transcript.shorten(candidate)) for candidate in admissible
            ] == admissible
            transcript.record(command, observation)


@pytest.mark.parametrize(
    ("arrival", "put"), [("loc 7", "put apple 2 in/on shelf 1"), ("shelf 1", "move apple 2 to shelf 1")]
)
def test_transcript_is_identical_for_both_grammar_versions(arrival, put):
    transcript = ALFWorldEnv.transcript(OPENING)
    assert transcript.opening == "put a hot apple in shelf. cabinet2 microwave1 shelf2"
    contents = "you see a apple 2, a apple 1, and a mug 1."
    for command, observation, written in [
        ("go to cabinet 2", f"You arrive at {arrival}. The cabinet 2 is closed.", ("go cabinet2", "closed")),
        ("open cabinet 2", f"The cabinet 2 is open. In it, {contents}", ("open cabinet2", "apple2 apple1")),
        ("take apple 2 from cabinet 2", "You pick up the apple 2 from the cabinet 2.", ("take apple2", "")),
        ("go to shelf 2", f"You arrive at {arrival}. On the shelf 2, you see a cd 1.", ("go shelf2", "")),
        ("go to shelf 1", "Nothing happens.", ("go shelf1", "fail")),
        (put, "Nothing happens.", ("put apple2 shelf1", "fail")),
        ("examine shelf 1", "On the shelf 1, you see nothing.", ("go shelf1 here", "")),
        ("examine shelf 1", "On the shelf 1, you see nothing.", ("examine shelf1", "")),
    ]:
        assert (transcript.shorten(command), transcript.record(command, observation)) == written
    assert transcript.expand("put apple2") == put
    assert transcript.shows(put)
    assert not transcript.shows("take mug 1 from cabinet 2")


@pytest.mark.parametrize("text", ["", " ", "go", "take 1", "put apple1", "a\tb\nc", "é 1", "go x" + "9" * 50])
def test_transcript_accepts_arbitrary_text(text):
    transcript = ALFWorldEnv.transcript(text)
    written = transcript.shorten(text) + transcript.record(text, text)
    assert not {"\t", "\n"} & set(written)
    assert isinstance(transcript.expand(text), str)


def test_transcript_extracts_object_classes_and_instruction():
    objects = ALFWorldEnv.transcript.objects
    assert objects(OPENING) == ["cabinet", "microwave", "shelf"]
    assert ALFWorldEnv.transcript.instruction(OPENING) == "put a hot apple in shelf."
    assert objects("You arrive at loc 3. On the desk 1, you see a cd 2, and a cd 1.") == ["desk", "cd"]
