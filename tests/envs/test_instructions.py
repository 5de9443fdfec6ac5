"""Instructions other than single templates: human-written in ALFWorld, and composite in VirtualHome."""

import json
import os
from pathlib import Path

import gymnasium as gym
import pytest

from wormi_envs.alfworld.transcript import ALFWorldTranscript

ROOM = "You are in the middle of a room. Looking quickly around you, you see a desk 1.\n\nYour task is to: "
DESK = "On the desk 1, you see a tissuebox 1, a box 2, a pencil 1, a pen 3, and a soapbar 1."


def run_expert(env):
    terminated = False
    truncated = False
    while not (terminated or truncated):
        _, _, terminated, truncated, info = env.step(env.unwrapped.expert_action())
    return info["won"]


def test_human_instruction_replaces_only_the_template():
    template_env = gym.make(
        "wormi_envs:wormi/ALFWorld-v0", games="official", split="validation", instructions="template"
    )
    human_env = gym.make(
        "wormi_envs:wormi/ALFWorld-v0", games="official", split="validation", instructions="human"
    )
    for seed in range(5):
        template_observation, info = template_env.reset(seed=seed)
        human_observation, human_info = human_env.reset(seed=seed)
        (file,) = Path(os.environ["ALFWORLD_DATA"]).glob(f"*/train/{info['task_id']}/traj_data.json")
        annotations = [
            annotation["task_desc"].split()
            for annotation in json.loads(file.read_bytes())["turk_annotations"]["anns"]
        ]
        room, _, instruction = human_observation.partition("Your task is to: ")
        assert (
            template_observation.startswith(room)
            and info == human_info
            and instruction.split() in annotations
        )
        assert run_expert(human_env)
    with pytest.raises(ValueError, match="generated games"):
        gym.make("wormi_envs:wormi/ALFWorld-v0", instructions="human")


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("put some box on desk.", "box2"),
        ("put a pen in desk.", "pen3"),
        ("Move two boxes of tissues to the desk", "tissuebox1 box2"),
        ("Wash the SOAP.", "soapbar1"),
    ],
)
def test_transcript_retains_objects_that_the_instruction_mentions(instruction, expected):
    assert ALFWorldTranscript(ROOM + instruction).record("go to desk 1", DESK) == expected


@pytest.mark.parametrize("refusals", [True, False])
def test_expert_tries_inadmissible_commands_only_when_refusals_is_set(refusals):
    env = gym.make("wormi_envs:wormi/ALFWorld-v0", games="official", rooms="kitchen", refusals=refusals)
    observations = []
    for seed in range(200):
        env.reset(seed=seed)
        won = False
        truncated = False
        while not (won or truncated):
            observation, _, won, truncated, _ = env.step(env.unwrapped.expert_action())
            observations.append(observation)
        assert won
    assert ("Nothing happens." in observations) == refusals


def make_virtualhome(form, **args):
    return gym.make("wormi_envs:wormi/VirtualHome-v0", instructions=form, max_episode_steps=90, **args)


@pytest.mark.parametrize("form", ["sequence", "multiple"])
def test_expert_completes_three_tasks(form):
    env = make_virtualhome(form, split="validation")
    for seed in range(40):
        info = env.reset(seed=seed)[1]
        assert (info["task_type"], info["subgoals_done"], info["subgoals_total"]) == (form, 0, 3)
        assert run_expert(env)


@pytest.mark.parametrize(("form", "expected_count"), [("sequence", 1), ("multiple", 2)])
def test_out_of_order_task_counts_only_when_form_is_multiple(form, expected_count):
    env = make_virtualhome(form, houses=18, goals=["Turn on tv", "Open fridge"])
    observation = env.reset(seed=0)[0]
    commands_by_object = {"tv": ["walk tv", "switchon tv"], "fridge": ["walk fridge", "open fridge"]}
    reverse_order = sorted(commands_by_object, key=observation.index, reverse=True)
    for command in [
        "walk kitchen",
        "walk livingroom",
        "walk bedroom",
        *commands_by_object[reverse_order[0]],
        *commands_by_object[reverse_order[1]],
    ]:
        info = env.step(command)[4]
    assert (info["subgoals_done"], info["won"]) == (expected_count, expected_count == 2)
