"""Differential tests of ALFWorld's fast engine against the reference engine."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from wormi_envs.alfworld import ALFWorldEnv
from wormi_envs.alfworld.package_data import load_domain_rules
from wormi_envs.alfworld.tasks import TASK_TYPES

requires_data = pytest.mark.skipif(not os.environ.get("ALFWORLD_DATA"), reason="ALFWORLD_DATA is not set")

INADMISSIBLE_COMMANDS = [
    "",
    "dance",
    "go to moon 1",
    "take apple 9 from fridge 1",
    "LOOK",
    "open shelf 1",
    "go to",
]

# Two shelves share a location, the apple is in both, and the fridge's lettuce starts cool.
PANTRY_PROBLEM = """(define (problem pantry) (:domain alfred)
(:objects agent1 - agent
  Apple_bar_1 Knife_bar_1 Bowl_bar_1 Lettuce_bar_1 DeskLamp_bar_1 - object
  Shelf_bar_1 Shelf_bar_2 Fridge_bar_1 Microwave_bar_1 Sink_bar_1_bar_SinkBasin - receptacle
  loc_bar_0 loc_bar_1 loc_bar_2 loc_bar_3 - location
  AppleType KnifeType BowlType LettuceType DeskLampType - otype
  ShelfType FridgeType MicrowaveType SinkBasinType - rtype)
(:init (atLocation agent1 loc_bar_0)
  (receptacleType Shelf_bar_1 ShelfType) (receptacleAtLocation Shelf_bar_1 loc_bar_1)
  (receptacleType Shelf_bar_2 ShelfType) (receptacleAtLocation Shelf_bar_2 loc_bar_1)
  (receptacleType Fridge_bar_1 FridgeType) (receptacleAtLocation Fridge_bar_1 loc_bar_2)
  (receptacleType Microwave_bar_1 MicrowaveType) (receptacleAtLocation Microwave_bar_1 loc_bar_3)
  (receptacleType Sink_bar_1_bar_SinkBasin SinkBasinType)
  (receptacleAtLocation Sink_bar_1_bar_SinkBasin loc_bar_3)
  (openable Fridge_bar_1) (openable Microwave_bar_1)
  (objectType Apple_bar_1 AppleType) (pickupable Apple_bar_1) (sliceable Apple_bar_1)
  (heatable Apple_bar_1) (coolable Apple_bar_1) (cleanable Apple_bar_1)
  (inReceptacle Apple_bar_1 Shelf_bar_1) (inReceptacle Apple_bar_1 Shelf_bar_2)
  (objectAtLocation Apple_bar_1 loc_bar_1)
  (objectType Knife_bar_1 KnifeType) (pickupable Knife_bar_1) (cleanable Knife_bar_1)
  (inReceptacle Knife_bar_1 Shelf_bar_1) (objectAtLocation Knife_bar_1 loc_bar_1)
  (objectType Bowl_bar_1 BowlType) (pickupable Bowl_bar_1) (isReceptacleObject Bowl_bar_1)
  (inReceptacleObject Knife_bar_1 Bowl_bar_1)
  (inReceptacle Bowl_bar_1 Shelf_bar_2) (objectAtLocation Bowl_bar_1 loc_bar_1)
  (objectType Lettuce_bar_1 LettuceType) (pickupable Lettuce_bar_1) (coolable Lettuce_bar_1)
  (isCool Lettuce_bar_1) (inReceptacle Lettuce_bar_1 Fridge_bar_1) (objectAtLocation Lettuce_bar_1 loc_bar_2)
  (objectType DeskLamp_bar_1 DeskLampType) (toggleable DeskLamp_bar_1)
  (inReceptacle DeskLamp_bar_1 Shelf_bar_1) (objectAtLocation DeskLamp_bar_1 loc_bar_1)
  (canContain ShelfType AppleType) (canContain ShelfType KnifeType) (canContain ShelfType BowlType)
  (canContain FridgeType AppleType) (canContain FridgeType LettuceType) (canContain MicrowaveType AppleType))
(:goal (exists (?o - object ?r - receptacle)
  (and (objectType ?o AppleType) (receptacleType ?r FridgeType) (isHot ?o) (inReceptacle ?o ?r)))))"""

PANTRY_COMMANDS = """look; help; go to shelf 1; go to shelf 2; examine shelf 2;
use desklamp 1; use desklamp 1;
take bowl 1 from shelf 1; examine bowl 1; inventory; move bowl 1 to shelf 2; look; take knife 1 from shelf 2;
slice apple 1 with knife 1; move knife 1 to shelf 2; take apple 1 from shelf 1; examine apple 1;
go to microwave 1; look; clean apple 1 with sinkbasin 1; examine apple 1; go to fridge 1;
cool apple 1 with fridge 1; examine apple 1; move apple 1 to fridge 1; open fridge 1;
move apple 1 to fridge 1; take lettuce 1 from fridge 1; examine lettuce 1; cool lettuce 1 with fridge 1;
move lettuce 1 to fridge 1; take apple 1 from fridge 1; close fridge 1; go to sinkbasin 1;
heat apple 1 with microwave 1; examine apple 1; go to fridge 1; open fridge 1; move apple 1 to fridge 1"""


class EnginePair:
    """Steps both engines with the same commands, and asserts that their results are equal."""

    def __init__(self, **arguments):
        self.fast = ALFWorldEnv(**arguments)
        self.reference = ALFWorldEnv(**arguments, engine="stock")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.reference.close()

    def reset(self, seed):
        result = self.fast.reset(seed=seed)
        self.info = result[1]
        assert result == self.reference.reset(seed=seed)

    def step(self, command):
        result = self.fast.step(command)
        observation, *_, self.info = result
        assert result == self.reference.step(command), command
        return observation

    def take_random_steps(self, step_count, rng):
        """Take random actions, sampling the verb uniformly because most admissible commands are `go to`."""
        for _ in range(step_count):
            commands = self.info["admissible_commands"]
            verb = rng.choice(sorted({command.split()[0] for command in commands}))
            self.step(str(rng.choice([command for command in commands if command.startswith(verb)])))

    def run_episode(self, seed):
        rng = np.random.default_rng(seed)
        self.reset(seed)
        self.take_random_steps(2, rng)
        assert self.step(INADMISSIBLE_COMMANDS[seed % len(INADMISSIBLE_COMMANDS)]) == "Nothing happens."
        for _ in range(50):
            self.step(self.fast.expert_action())
            if self.info["won"]:
                break
        assert self.info["subgoals_done"] == self.info["subgoals_total"]
        self.take_random_steps(3, rng)


def write_game(directory, problem, instruction, domain=None):
    source = {
        "pddl_domain": domain or load_domain_rules().domain,
        "grammar": load_domain_rules().grammar.replace("UNKNOWN GOAL", instruction),
        "pddl_problem": problem,
    }
    (directory / "game.tw-pddl").write_text(json.dumps(source))
    return directory / "game.tw-pddl"


def test_engines_agree_on_every_rule(tmp_path):
    with EnginePair(games=write_game(tmp_path, PANTRY_PROBLEM, "put a hot apple in fridge")) as engines:
        engines.reset(0)
        observations = [engines.step(command) for command in PANTRY_COMMANDS.split(";")]
        assert observations.count("Nothing happens.") == 2
        assert "You are facing the shelf 2, and shelf 1. Next to it, you see a bowl 1." in observations
        assert engines.info["won"]
        for command in INADMISSIBLE_COMMANDS:
            engines.step(command)
        engines.reset(0)
        engines.take_random_steps(120, np.random.default_rng(0))


@pytest.mark.parametrize("task", TASK_TYPES)
def test_engines_agree_on_generated_games(task):
    with EnginePair(tasks=task, split="valid_unseen") as engines:
        engines.run_episode(TASK_TYPES.index(task))


@requires_data
@pytest.mark.parametrize("task", ["pick_two", "clean", "look"])
def test_engines_agree_on_official_games(task):
    with EnginePair(games="official", tasks=task, rooms="bedroom,bathroom") as engines:
        engines.run_episode(TASK_TYPES.index(task))


@requires_data
@pytest.mark.parametrize("task", ["pick", "cool"])
def test_engines_agree_on_official_games_when_grammar_is_current(task, tmp_path):
    observation, info = ALFWorldEnv("official", "valid_unseen", tasks=task).reset(seed=0)
    (path,) = Path(os.environ["ALFWORLD_DATA"]).glob(f"**/valid_unseen/{info['task_id']}/game.tw-pddl")
    instruction = observation.partition("Your task is to: ")[2].rstrip(".")
    game = write_game(tmp_path, json.loads(path.read_text())["pddl_problem"], instruction)
    with EnginePair(games=game) as engines:
        engines.run_episode(0)
        assert "help" in engines.info["admissible_commands"]


def test_reference_engine_preserves_argv_and_names_an_invalid_game(tmp_path):
    arguments = list(sys.argv)
    game = write_game(tmp_path, PANTRY_PROBLEM, "put a hot apple in fridge", domain="(define (domain")
    with ALFWorldEnv(game, engine="stock") as env, pytest.raises(ValueError, match=str(game)):
        env.reset()
    with ALFWorldEnv(
        write_game(tmp_path, PANTRY_PROBLEM, "put a hot apple in fridge"), engine="stock"
    ) as env:
        env.reset()
    assert sys.argv == arguments
