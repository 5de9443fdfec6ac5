"""WorMI's baselines and its few-shot learning, in complete runs, compared with transformers' forward pass."""

import gymnasium as gym
import pytest
import torch
from transformers import AutoModelForCausalLM

import errands
import wormi_ray
from wormi_ray.implanting.baselines.prompts import PromptBuilder
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.rollout.agent import DecisionRequest

FEW_SHOT_OVERRIDE = "few_shot={env_args: {sites: [camp]}, episodes: 4, steps: 150, alpha: 0.003}"


def measure_success_rates(run_cli, run_directory, *overrides):
    arguments = [argument for override in overrides for argument in ("--set", override)]
    metrics_by_split = run_cli("run", run_directory / "recipe.yaml", *arguments, "--json").json()
    return {split: metrics["success_rate"] for split, metrics in metrics_by_split.items()}


def create_first_request(seed):
    observation, info = gym.make(errands.ID).reset(seed=seed)
    return DecisionRequest([observation], [], info["admissible_commands"])


def compute_command_probabilities(source, segments, commands):
    """Return the probability of each of `commands` after `segments`, under trie-constrained sampling."""
    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = get_tokenizer(source)
    paths = {command: tokenizer.encode(f"{command}\t") for command in commands}
    probabilities = dict.fromkeys(commands, 1.0)
    for command, tokens in paths.items():
        logits = model(torch.tensor([[*tokenizer.encode_segments(segments), *tokens]])).logits[
            0, -len(tokens) - 1 :
        ]
        for depth, token in enumerate(tokens):
            allowed = sorted({path[depth] for path in paths.values() if path[:depth] == tokens[:depth]})
            probabilities[command] *= logits[depth, allowed].softmax(-1)[allowed.index(token)].item()
    return probabilities


def test_llm_ft_learns_new_domain_when_given_demonstrations(run_cli, run_copy):
    success_rates = measure_success_rates(run_cli, run_copy, "baseline.kind=llm_ft")
    assert success_rates["known"] == 1 > success_rates["new"]
    assert run_cli("implant", run_copy, run_copy / "episodes" / "farm", "--name", "twin").assert_rejected(
        "few_shot"
    )
    assert measure_success_rates(run_cli, run_copy, FEW_SHOT_OVERRIDE)["new"] == 1


def test_few_shot_adapts_copy_of_composer(run_cli, run_copy, implanting_run):
    assert measure_success_rates(run_cli, run_copy, FEW_SHOT_OVERRIDE)["new"] == 1
    assert measure_success_rates(run_cli, run_copy, "few_shot=null")["new"] < 1
    weights_path = "composer/weights.safetensors"
    assert (run_copy / weights_path).read_bytes() == (implanting_run / weights_path).read_bytes()


def test_saycanpay_succeeds_with_beam_matching_transformers(run_cli, run_copy, models):
    override = "baseline={kind: saycanpay, candidates: 9, examples: 2}"
    assert measure_success_rates(run_cli, run_copy, override)["known"] == 1
    agent = wormi_ray.load(run_copy)
    request = create_first_request(2)
    prompt = PromptBuilder(run_copy / "baseline" / "prompts", 2)("port. fetch rope")
    assert "port. fetch rope\ngo dock\t you see rope\ntake rope\t" in "".join(prompt)
    agent._decode = agent._run_beam_search
    (beam,) = agent.decide([request])
    expected = compute_command_probabilities(
        models["base"], [*prompt, "port. fetch rope\n"], request.admissible_commands
    )
    actual = {decoding.text: torch.tensor(score).exp().item() for decoding, score in beam}
    assert actual == pytest.approx(expected, abs=1e-4)

    (run_copy / "baseline" / "pay" / "pay.json").unlink()
    assert run_cli("evaluate", run_copy).assert_rejected("unfinished")


@pytest.mark.parametrize(("kind", "example_count"), [("zsp", 0), ("llm_planner", 3)])
def test_prompted_baseline_matches_transformers(run_cli, run_copy, models, kind, example_count):
    measure_success_rates(run_cli, run_copy, f"baseline.kind={kind}")
    requests = [create_first_request(seed) for seed in range(4)]
    build_prompt = PromptBuilder(run_copy / "baseline" / "prompts", example_count)
    for request, decision in zip(requests, wormi_ray.load(run_copy).decide(requests), strict=True):
        prompt = build_prompt(request.observations[0])
        assert "".join(prompt).count("fetch") == example_count
        segments = [*prompt, f"{request.observations[0]}\n"]
        expected = compute_command_probabilities(models["base"], segments, request.admissible_commands)
        assert decision.action == max(expected, key=expected.get)
