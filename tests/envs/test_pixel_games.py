"""The image-based environments: SuperTuxKart (if its data is installed), Atari and Crafter."""

import json
import os
import subprocess
import sys

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from wormi_envs.assets.directories import get_default_directory
from wormi_envs.assets.supertuxkart import has_tracks

KART_ID = "wormi/SuperTuxKart-v0"
requires_tracks = pytest.mark.skipif(
    not has_tracks(get_default_directory("supertuxkart")), reason="no SuperTuxKart data"
)


def run_cli(*arguments, **variables):
    command = [sys.executable, "-c", "from wormi_ray.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@requires_tracks
def test_kart_expert_finishes_lap_with_expected_return():
    env = gym.make(KART_ID, track="olivermath")
    total_reward = 0
    terminated = False
    env.reset(seed=0)
    while not terminated:
        _, reward, terminated, truncated, info = env.step(env.unwrapped.expert_action())
        total_reward += reward
        assert not truncated
    assert info["won"] and total_reward == pytest.approx(20 + info["subgoals_total"] / 10)


@requires_tracks
def test_kart_seed_determines_start_pose():
    env = gym.make(KART_ID, track="olivermath").unwrapped

    def drive_and_get_location(seed):
        env.reset(seed=seed)
        for _ in range(15):
            env.step(6)
        return np.array(env._kart.location)

    first, other, repeated = map(drive_and_get_location, (0, 1, 0))
    assert np.linalg.norm(first - repeated) < 0.05 < 0.5 < np.linalg.norm(first - other)


@requires_tracks
def test_kart_rejects_concurrent_race_and_invalid_track():
    first, second = (gym.make(KART_ID, track="olivermath") for _ in range(2))
    first.reset(seed=0)
    second.reset(seed=0)
    with pytest.raises(RuntimeError, match="one race at a time"):
        first.step(0)
    for track, cause in [("moon", "choose from abyss"), ("mines", "crashes")]:
        with pytest.raises(ValueError, match=cause):
            gym.make(KART_ID, track=track)


@requires_tracks
@pytest.mark.slow
def test_kart_recipe_trains_and_evaluates_from_cli(tmp_path):
    one_track = "{olivermath: {track: olivermath}}"
    overrides = {
        "domains": one_track,
        "demonstrations.episodes": 6,
        "evaluation": f"{{splits: {one_track}, episodes: 2}}",
        "retrieval.k": 1,
        "planet.steps": 0,
        "prediction.episodes": 0,
        "comparison": "{}",
    }
    override_arguments = [part for key, value in overrides.items() for part in ("--set", f"{key}={value}")]
    result = run_cli(
        "run", "supertuxkart", "--out", tmp_path / "run", "--json", *override_arguments, HOME=str(tmp_path)
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["olivermath"]["subgoal_rate"] > 0.3
    assert not (tmp_path / ".config").exists() and not (tmp_path / ".local").exists()


def test_kart_error_names_the_fix_when_data_is_missing_or_engine_fails(tmp_path):
    def get_collect_error():
        result = run_cli("collect", KART_ID, "--out", tmp_path / "laps", SUPERTUXKART_DATADIR=str(tmp_path))
        assert result.returncode == 2
        return result.stderr

    assert "wormi fetch supertuxkart" in get_collect_error()
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "supertuxkart.1.5").touch()
    assert "apt-get install libegl1" in get_collect_error()


@pytest.mark.parametrize("env_id", [pytest.param(KART_ID, marks=requires_tracks), "wormi/Atari-v0"])
def test_env_passes_gymnasium_checker(env_id):
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)


def test_atari_matches_reference_env():
    gym.register_envs(ale_py)
    resized_env = gym.make("wormi/Atari-v0", game="SpaceInvaders")
    reference_env = gym.make("ALE/SpaceInvaders-v5", full_action_space=True)
    resized_env.reset(seed=3)
    reference_env.reset(seed=3)
    total_reward = 0
    for action in np.random.default_rng(0).integers(18, size=200):
        frame, reward, *_ = resized_env.step(action)
        screen, expected, *_ = reference_env.step(action)
        assert reward == expected and frame.mean() == pytest.approx(screen.mean(), abs=1)
        total_reward += reward
    assert total_reward > 0


def test_crafter_seed_determines_world_and_episode_terminates():
    env = gym.make("wormi_envs:wormi/Crafter-v0")
    first, other, repeated = (env.reset(seed=seed)[0] for seed in (0, 1, 0))
    assert first in env.observation_space and (first == repeated).all() and (first != other).any()
    assert any(env.step(0)[2] for _ in range(1000))
