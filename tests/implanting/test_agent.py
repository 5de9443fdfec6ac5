"""The composed agent, loaded from trained runs."""

import json
from dataclasses import replace

import gymnasium as gym
import pytest
import torch

import errands
import wormi_ray
from wormi_ray.implanting.decoding import Candidate, TrieDecodingState, generate_tokens
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.rollout.agent import DecisionRequest

COMMANDS = [f"go {location}" for location in errands.LOCATIONS] + ["take hay", "take rope"]
# The episode moves between sites, so that the retrieved world models change along it.
OBSERVATIONS = [
    "farm. fetch hay",
    "nothing",
    "mine. fetch coal. you see coal, you see lamp",
    "port. fetch rope. you see rope, you see fish",
    "you see hay",
]
ACTIONS = ["go coop", "go shaft", "go dock", "go barn"]
REQUESTS = [
    DecisionRequest(OBSERVATIONS[: step + 1], ACTIONS[:step], COMMANDS, episode="one") for step in range(5)
]


@pytest.fixture(scope="module", params=["implanting_run", "mixed_architecture_run"])
def run_directory(request):
    return request.getfixturevalue(request.param)


def flatten_decisions(decisions):
    return [
        value
        for decision in decisions
        for value in (
            decision.action,
            *(field for model in decision.world_models for field in vars(model).values()),
        )
    ]


def run_episode(agent, seed, sites=("farm", "port", "mine"), **options):
    env = gym.make(errands.ID, sites=sites)
    policy = agent.policy(**options)
    observation, info = env.reset(seed=seed)
    won = False
    truncated = False
    while not (won or truncated):
        observation, _, won, truncated, info = env.step(policy(observation, info))
    return won, policy.decisions


def test_agent_succeeds_in_training_domains(run_directory):
    agent = wormi_ray.load(run_directory)
    assert all(run_episode(agent, seed)[0] for seed in range(6))


def test_agent_succeeds_with_unconstrained_decoding(implanting_run):
    agent = wormi_ray.load(implanting_run, {"decoding.constrained": False})
    assert all(run_episode(agent, seed)[0] for seed in range(6))
    assert agent.policy()("farm. fetch hay", {"admissible_commands": ["go dock"]}) == "go barn"


def test_agent_fails_when_domain_world_model_is_excluded(implanting_run):
    agent = wormi_ray.load(implanting_run)
    results = [run_episode(agent, seed, sites=["farm"], exclude=["farm"]) for seed in range(2)]
    assert not all(won for won, _ in results)
    assert {model.name for _, decisions in results for model in decisions[0].world_models} == {"port", "mine"}


def test_decide_depends_only_on_request(run_directory):
    uncached = [wormi_ray.load(run_directory).decide([request])[0] for request in REQUESTS]
    assert len({frozenset(model.name for model in decision.world_models) for decision in uncached}) > 1
    expected = pytest.approx(flatten_decisions(uncached), abs=1e-4)
    agent = wormi_ray.load(run_directory)
    stepwise = [agent.decide([request])[0] for request in REQUESTS]
    assert flatten_decisions(stepwise) == expected
    # All in one batch, with one episode id, together with a request that has fewer world models.
    batched = agent.decide([*reversed(REQUESTS), replace(REQUESTS[3], exclude=["farm", "port"])])
    assert flatten_decisions(batched[4::-1]) == expected
    assert [(model.name, model.attention) for model in batched[5].world_models] == [("mine", 1.0)]


def test_decide_reuses_cached_steps(implanting_run, monkeypatch):
    agent = wormi_ray.load(implanting_run, {"retrieval.k": 3})
    agent.decide([REQUESTS[3]])
    starts = []
    original_run = ModelRunner.run

    def record_starts(runner, sequences, *args, **kwargs):
        starts.extend(sequence.start for sequence in sequences)
        return original_run(runner, sequences, *args, **kwargs)

    monkeypatch.setattr(ModelRunner, "run", record_starts)
    agent.decide([REQUESTS[4]])
    assert min(starts) >= len(" ".join(OBSERVATIONS[:4]).split())


@pytest.mark.parametrize("k", [1, 2, 3])
def test_composer_supports_any_k(implanting_run, k):
    won, decisions = run_episode(wormi_ray.load(implanting_run, {"retrieval.k": k}), seed=0)
    retrieved = decisions[0].world_models
    assert won and len(retrieved) == k and retrieved[0].name == "farm"
    assert sum(model.attention for model in retrieved) == pytest.approx(1, abs=1e-5)


def test_sampling_is_seeded_by_episode_text(implanting_run):
    agent = wormi_ray.load(implanting_run, {"decoding.temperature": 100})
    requests = [DecisionRequest([f"farm. fetch hay {index}"], [], COMMANDS) for index in range(12)]
    actions = [decision.action for decision in agent.decide(requests)]
    assert len(set(actions)) > 3 and actions == [agent.decide([request])[0].action for request in requests]


def test_reptile_reduces_loss(run_directory):
    loss_history = json.loads((run_directory / "composer" / "composer.json").read_text())["curve"]
    assert loss_history[-1] < 0.8 * loss_history[0]


def test_world_model_predicts_without_reasoner(run_directory):
    predictor = wormi_ray.load(run_directory).world_model("farm")
    assert predictor.next_observation(["farm. fetch hay"], [], "go barn") == "you see hay"
    moves = {f"go {location}" for location in errands.LOCATIONS}
    assert set(predictor.feasible_actions(["farm. fetch hay"], [])) == moves
    assert set(predictor.feasible_actions(["farm. fetch hay", "you see hay"], ["go barn"])) == moves | {
        "take hay"
    }


def test_trie_decoding_runs_model_only_at_branches():
    class TokenIdRunner:
        def compute_logits_on_cpu(self, hidden, tokens):
            return torch.tensor(tokens)

    candidates = {
        (1, 2, 3, 0): Candidate("a"),
        (1, 5, 6, 7, 0): Candidate("b"),
        (1, 5, 6, 8, 0): Candidate("c"),
    }
    state = TrieDecodingState(candidates)
    prefixes = []

    def forward(rows):
        prefixes.append(state.tokens)
        return torch.zeros(len(rows), 1)

    generate_tokens([state], forward, TokenIdRunner())
    assert (state.text, prefixes) == ("c", [[1], [1, 5, 6]])


def test_repetition_penalty_selects_every_command_before_repeating(implanting_run):
    def collect_commands(penalty):
        policy = wormi_ray.load(implanting_run, {"decoding.repetition_penalty": penalty}).policy()
        observations = ["farm. fetch hay", *["nothing"] * (len(COMMANDS) - 1)]
        return {policy(observation, {"admissible_commands": COMMANDS}) for observation in observations}

    assert collect_commands(0) < collect_commands(1000) == set(COMMANDS)


def test_agent_reports_cause_when_request_is_invalid(implanting_run):
    agent = wormi_ray.load(implanting_run)
    for options, cause in [
        ({"exclude": ["moon"]}, "moon"),
        ({"exclude": ["farm", "port", "mine"]}, "no world model"),
    ]:
        with pytest.raises(wormi_ray.BadInput, match=cause):
            agent.policy(**options)("farm. fetch hay", {})
    with pytest.raises(wormi_ray.BadInput, match="observations must be"):
        agent.policy()(("farm. fetch hay", {}))
    with pytest.raises(wormi_ray.BadInput, match="one action fewer"):
        DecisionRequest(["a"], ["b"])
    with pytest.raises(wormi_ray.BadInput, match="observations"):
        agent.world_model("farm").next_observation("farm. fetch hay", [], "go barn")
