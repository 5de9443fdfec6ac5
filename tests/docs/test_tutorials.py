"""Both tutorials as written, with fewer games and steps, from a directory not on `sys.path`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest

from processes import BIN_DIRECTORY, find_free_port, get_subprocess_environment, start_process

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
SCALED_DOWN_ARGUMENTS = {
    "cooking": (
        ["4"],
        [
            "precision=fp32",
            "world_models.primer.steps=12",
            "world_models.training.steps=0",
            "composer.meta_steps=0",
        ],
    ),
    "racing": (
        ["3", "250"],
        ["env.args.max_episode_steps=200", "evaluation.episodes=2", "prediction.starts=2"],
    ),
}


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory, read_commands):
    directory = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("tutorials") / "examples")
    for words in read_commands("docs/tutorials.md"):
        name = Path(words[1 if words[0] == "python" else 2]).stem
        if words[0] == "python":
            command = [sys.executable, words[1], *SCALED_DOWN_ARGUMENTS[name][0]]
        elif words[:2] == ["wormi", "run"]:
            command = [
                *words,
                *(part for setting in SCALED_DOWN_ARGUMENTS[name][1] for part in ("--set", setting)),
            ]
        elif words[:2] == ["wormi", "import"]:
            command = words
        else:
            continue
        result = subprocess.run(
            command, cwd=directory, env=get_subprocess_environment(), capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    return directory


def read_mean_return(directory, name):
    return json.loads((directory / "runs" / name / "metrics.json").read_text())["unseen"]["mean_return"]


def compute_random_return(env, sample_action, seeds):
    returns = []
    for seed in seeds:
        _, info = env.reset(seed=seed)
        episode_return = 0
        is_done = False
        while not is_done:
            _, reward, terminated, truncated, info = env.step(sample_action(info))
            episode_return += reward
            is_done = terminated or truncated
        returns.append(episode_return)
    return fmean(returns)


def test_cooking_agent_beats_random_policy(tutorial_directory, monkeypatch, read_code_blocks):
    monkeypatch.syspath_prepend(tutorial_directory)
    env = gym.make("cooking:Cooking-v0", games=tutorial_directory / "games" / "test")
    rng = np.random.default_rng(0)
    random_return = compute_random_return(
        env, lambda info: str(rng.choice(info["admissible_commands"])), range(10)
    )
    assert read_mean_return(tutorial_directory, "cooking") > random_return + 1.5  # of 4 points
    assert read_code_blocks("docs/tutorials.md", "yaml") == [(EXAMPLES / "cooking.yaml").read_text()]


def test_racing_agent_beats_random_policy(tutorial_directory):
    env = gym.make("CarRacing-v3", continuous=False, max_episode_steps=200)
    rng = np.random.default_rng(0)
    assert (
        read_mean_return(tutorial_directory, "racing")
        > compute_random_return(env, lambda _: int(rng.integers(5)), range(2)) + 40
    )


def test_server_hosts_both_tutorial_agents(tutorial_directory, read_commands):
    port = find_free_port()
    serve_command = (
        BIN_DIRECTORY / "wormi",
        "serve",
        "runs/cooking",
        "runs/racing",
        "--port",
        port,
        "--replicas",
        1,
        "--json",
    )
    with start_process(*serve_command, cwd=tutorial_directory, env=get_subprocess_environment()) as server:
        assert json.loads(server.stdout.readline())["agents"] == ["cooking", "racing"]
        (curl,) = [words for words in read_commands("docs/tutorials.md") if words[0] == "curl"]
        response = subprocess.check_output([word.replace(":8000", f":{port}") for word in curl])
        assert json.loads(response)["action"] == "examine cookbook"
