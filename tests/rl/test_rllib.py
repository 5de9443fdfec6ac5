"""RLlib's algorithms and env runners, on the test cluster."""

import os

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import trails
import wormi_ray
from wormi_ray.rl import ImaginedEnv, RealEnv, planner_spec, write_transitions
from wormi_ray.search import Memory

DESERT = {"trail": "desert"}
LOW_CPU_OPTIONS = {"map_batches_kwargs": {"concurrency": 1, "num_cpus": 0}}


@pytest.fixture(autouse=True)
def restore_torch_determinism():
    yield
    torch.use_deterministic_algorithms(False)  # RLlib's seed turns it on for the whole process


def build_ppo_config(env, env_config, runner_count=0, **training):
    settings = {"train_batch_size_per_learner": 64, "minibatch_size": 64, "num_epochs": 1} | training
    return (
        PPOConfig()
        .environment(env, env_config=env_config)
        .env_runners(num_env_runners=runner_count)
        .training(**settings)
        .debugging(seed=0)
    )


def collect_with_checkpoint(run_cli, algorithm, directory, *arguments):
    algorithm.save_to_path(directory / "checkpoint")
    algorithm.stop()
    options = ("--episodes", 2, "--noise", 0, "--policy", directory / "checkpoint", "--json")
    return run_cli("collect", *arguments, "--out", directory / "episodes", *options)


@pytest.mark.parametrize(
    ("env_id", "runner_count", "data_variable"),
    [
        ("wormi/ALFWorld-v0", 0, None),
        ("wormi/VirtualHome-v0", 0, "VIRTUALHOME_DATA"),
        ("wormi/Atari-v0", 0, None),
        pytest.param("wormi/SuperTuxKart-v0", 1, "SUPERTUXKART_DATADIR", marks=pytest.mark.slow),
    ],
)
def test_collect_runs_ppo_checkpoint_in_each_environment(
    run_cli, cluster, tmp_path, env_id, runner_count, data_variable
):
    if data_variable and data_variable not in os.environ:
        pytest.skip(f"{data_variable} is not set")
    algorithm = build_ppo_config(
        RealEnv, {"id": env_id, "args": {"max_episode_steps": 20}}, runner_count
    ).build_algo()
    result = algorithm.train()
    assert result["env_runners"]["num_episodes"] >= 2
    assert np.isfinite(result["learners"]["default_policy"]["total_loss"])
    summary = collect_with_checkpoint(
        run_cli, algorithm, tmp_path, env_id, "--env-arg", "max_episode_steps=5"
    ).json()
    assert (summary["episodes"], summary["steps"]) == (2, 10)


def test_bc_learns_trail_from_written_transitions(run_cli, search_run, tmp_path):
    write_transitions(search_run, "desert", tmp_path / "rows")
    env = RealEnv({"run": search_run, "args": DESERT})
    config = BCConfig().environment(observation_space=env.observation_space, action_space=env.action_space)
    config.offline_data(input_=[str(tmp_path / "rows")], dataset_num_iters_per_learner=60, **LOW_CPU_OPTIONS)
    algorithm = config.training(train_batch_size_per_learner=128, lr=3e-3).debugging(seed=0).build_algo()
    algorithm.train()
    env_arguments = (trails.ID, "--env-arg", "trail=desert")
    collect_with_checkpoint(run_cli, algorithm, tmp_path, *env_arguments).assert_rejected("--encoder")
    options = (
        "--policy",
        tmp_path / "checkpoint",
        "--encoder",
        search_run,
        "--noise",
        0,
        "--episodes",
        3,
        "--json",
    )
    run_cli("collect", *env_arguments, "--out", tmp_path / "episodes", *options).json()
    assert pd.read_parquet(tmp_path / "episodes").groupby("episode").terminated.any().all()
    (weights,) = tmp_path.glob("checkpoint/learner_group/learner/rl_module/default_policy/module_state.*")
    os.truncate(weights, weights.stat().st_size // 2)
    run_cli("collect", *env_arguments, "--out", tmp_path / "more", *options).assert_rejected("damaged")


def test_planner_spec_matches_python_policy(search_run, cluster):
    config = build_ppo_config(trails.ID, DESERT).rl_module(rl_module_spec=planner_spec(search_run))
    algorithm = config.copy().evaluation(evaluation_num_env_runners=1, evaluation_duration=2).build_algo()
    assert algorithm.evaluate()["env_runners"]["episode_return_min"] >= trails.LENGTH - 2
    algorithm.stop()
    config.environment(env_config={"trail": "moor"})  # unknown, so that every action depends on the history
    runner = SingleAgentEnvRunner(config=config.env_runners(num_envs_per_env_runner=2))
    for episode in runner.sample(num_episodes=3, explore=False):
        policy = wormi_ray.load(search_run).policy()
        assert [policy(frame) for frame in episode.get_observations()[:-1]] == list(episode.get_actions())


def test_imagined_env_follows_stored_transitions(search_run):
    env = ImaginedEnv({"run": search_run, "world_model": "desert"})
    memory = Memory.open(search_run / "library/desert/memory")
    check_env(env, skip_render_check=True)
    real_env = gym.make(trails.ID, **DESERT).unwrapped
    outcomes = set()
    encoder = wormi_ray.load(search_run).encoder
    positions = ((memory.latents.mean[:, None] - encoder.encode(real_env.views).mean) ** 2).sum(-1).argmin(1)
    for seed in range(30):
        row = env.reset(seed=seed)[1]["row"]
        terminated = False
        while not terminated:
            action = real_env.forward_actions[positions[row]] if seed % 2 else env.np_random.integers(3)
            _, reward, terminated, _, info = env.step(action)
            assert info["lost"] or reward == positions[info["row"]] - positions[row]
            row = info["row"]
        outcomes.add((seed % 2, info["lost"]))
    assert (0, True) in outcomes and (1, True) not in outcomes


def test_ppo_transfers_from_imagined_env_to_real_env(run_cli, search_run, tmp_path):
    training = {"train_batch_size_per_learner": 500, "minibatch_size": 125, "num_epochs": 6, "lr": 1e-3}
    algorithm = build_ppo_config(
        ImaginedEnv, {"run": search_run, "world_model": "desert"}, gamma=0.5, **training
    ).build_algo()
    for _ in range(6):
        algorithm.train()
    result = collect_with_checkpoint(
        run_cli, algorithm, tmp_path, trails.ID, "--env-arg", "trail=desert", "--encoder", search_run
    )
    assert result.json()["mean_return"] > 20  # a random policy gets about 0
