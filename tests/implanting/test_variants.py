"""Entity substitution, the retrieval prior, fusion variants, and reasoners other than the base model."""

import random
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

import errands
import wormi_ray
from tiny_models import VOCABULARY_SIZE, write_model, write_vision_language_model
from wormi_envs.alfworld.augmentation import SYNTHETIC_TASKS
from wormi_envs.alfworld.transcript import ALFWorldTranscript
from wormi_envs.virtualhome.transcript import VirtualHomeTranscript
from wormi_ray.implanting.composer.compound_attention import CompoundAttention
from wormi_ray.implanting.composer.initialization import fit_projection
from wormi_ray.implanting.data.augmentation import EntitySubstitution
from wormi_ray.implanting.data.formatting import EpisodeFormatter
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.lm.batch_layout import CachedLayerOutput
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.lm.vision import FIRST_IMAGE_TOKEN
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.torch_utils.device import DeviceConfig

CPU = DeviceConfig("cpu", "fp32")


def test_substitution_permutes_whole_names_consistently_within_type():
    types = {"pen": "object", "pencil": "object", "mug": "object", "desk": "receptacle", "bed": "receptacle"}
    segments = ["put a pen and a pencil in desk. desk2\n", "open pen1\t", " pencil3\n"]
    episode = FormattedEpisode(segments, [True], [{"open": ["pen1"]}], types)
    augment = EntitySubstitution([episode], 1, random.Random(0))
    combinations = set()
    for augmented in (augment(episode) for _ in range(100)):
        _, _, first, _, _, second, _, receptacle, _ = augmented.segments[0].replace(".", "").split()
        assert first != second
        assert [types[name] for name in (first, second, receptacle)] == ["object", "object", "receptacle"]
        assert augmented.segments == [
            f"put a {first} and a {second} in {receptacle}. {receptacle}2\n",
            f"open {first}1\t",
            f" {second}3\n",
        ]
        assert augmented.affordances == [{"open": [f"{first}1"]}]
        combinations.add((first, second, receptacle))
    assert len(combinations) == 12 and EntitySubstitution([episode], 0, random.Random(0))(episode) is episode


def test_analogy_substitutes_one_synthetic_task_that_is_not_held_out():
    def format_task(state, verb, appliance, shelf):
        opening = f"put a {state} mug in {shelf}. {shelf}1 {appliance}1\n"
        return [opening, f"go {appliance}1\t", "\n", f"{verb} mug1\t"], [{verb: ["mug1"]}]

    segments, affordances = format_task("clean", "clean", "sinkbasin", "shelf")
    episode = FormattedEpisode(
        segments,
        [True] * 2,
        affordances,
        {"shelf": "receptacle"},
        "put a clean mug in shelf.",
        ALFWorldTranscript,
    )
    augment = EntitySubstitution([episode], 0.5, random.Random(0))
    appliances = [task[2] for task in SYNTHETIC_TASKS]
    results = [(result.segments, result.affordances) for result in (augment(episode) for _ in range(200))]
    changed = [result for result in results if result != (segments, affordances)]
    expected = [
        format_task(*task, distractor)
        for task in SYNTHETIC_TASKS
        for distractor in appliances
        if distractor != task[2]
    ]
    assert 120 < len(changed) < 180 and all(result in expected for result in changed)
    human_annotated = replace(episode, instruction="Rinse the mug in the sink.")
    assert all(augment(human_annotated).segments == segments for _ in range(20))
    assert len(set(appliances)) == len(SYNTHETIC_TASKS)
    assert not {word for task in SYNTHETIC_TASKS for word in task} & {
        "hot",
        "heat",
        "cool",
        "microwave",
        "fridge",
    }


@pytest.mark.parametrize(
    ("fusion", "coefficients"), [("attention", [0.8, 0.2]), ("add", [1, 1]), ("concat", [1 / 3, 1 / 3])]
)
def test_fusion_initially_matches_formula_when_padded(fusion, coefficients):
    torch.manual_seed(0)
    world_states = torch.randn(5, 3, 8)
    attention = CompoundAttention(8, 8, 2, 1.0, fusion, slot_count=3)
    prior = torch.tensor([[1, 0.25, 0]] * 5)
    _, values, weights = attention.integrate_world_models(torch.randn(5, 8), world_states, prior)
    normalized = world_states.double() / world_states.double().square().mean(-1, keepdim=True).sqrt()
    expected = coefficients[0] * normalized[:, 0] + coefficients[1] * normalized[:, 1]
    assert torch.allclose(values.double(), expected, atol=1e-5)
    assert not weights[:, 2].any()


def test_attention_ignores_nearest_world_model_when_its_state_equals_reasoner_state():
    reasoner_states, other_states = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    attention = CompoundAttention(8, 8, 2, 1.0, is_same_model=True)
    world_states = torch.stack([reasoner_states, other_states], dim=1)
    _, _, weights = attention.integrate_world_models(
        reasoner_states, world_states, torch.tensor([[1, 1e-3]] * 5)
    )
    assert weights[:, 1].min() > 0.99


def test_prior_selects_nearest_world_model_when_sharpness_is_high(implanting_run):
    request = DecisionRequest(["port. fetch rope"], [], [f"go {location}" for location in errands.LOCATIONS])
    nearest, other = (
        wormi_ray.load(implanting_run, {"retrieval.sharpness": 500}).decide([request])[0].world_models
    )
    assert nearest.distance < other.distance and nearest.attention > 0.99


def test_random_retrieval_samples_once_per_episode(implanting_run):
    agent = wormi_ray.load(implanting_run, {"retrieval.by": "random"})

    def retrieve_names(*observations):
        request = DecisionRequest(observations, ["go hut"] * (len(observations) - 1), ["go hut", "go barn"])
        return frozenset(model.name for model in agent.decide([request])[0].world_models)

    assert retrieve_names("port. fetch rope") == retrieve_names("port. fetch rope", "you see hay")
    subsets = {retrieve_names(f"port. fetch rope {index}") for index in range(20)}
    assert [len(subset) for subset in subsets] == [2, 2, 2]


def test_fit_projection_preserves_logits(tmp_path, models):
    base = ModelRunner(models["base"], CPU)
    reasoner = ModelRunner(write_model(tmp_path, hidden_size=128), CPU)
    base_states = torch.randn(20, 64, generator=torch.Generator().manual_seed(0))
    used_tokens = list(range(260, 300))

    def compute_logits(runner, states):
        hidden = runner.run([TokenSequence([0]) for _ in states], cached_output=CachedLayerOutput(2, states))
        return runner.compute_logits(hidden)[:, used_tokens]

    expected = compute_logits(base, base_states)
    actual = compute_logits(reasoner, base_states @ fit_projection(base, reasoner, set(used_tokens)).T)
    assert min(np.corrcoef(*pair)[0, 1] for pair in zip(expected, actual, strict=True)) > 0.99


def test_vision_reasoner_matches_transformers(tmp_path):
    source = write_vision_language_model(tmp_path)
    env = gym.make("wormi_envs:wormi/VirtualHome-v0")
    env.reset(seed=0)
    observations = [env.step(f"walk {room}")[0] for room in ("kitchen", "bedroom")]
    formatter = EpisodeFormatter.from_history(VirtualHomeTranscript, observations, ["walk bedroom"])
    tokens = get_tokenizer(source).encode_segments(formatter.segments)
    assert sum(token >= FIRST_IMAGE_TOKEN for token in tokens) == 8
    images = np.stack([VirtualHomeTranscript.picture(observation) for observation in observations])
    assert (images[0] != images[1]).any()
    expected = AutoModelForImageTextToText.from_pretrained(source)(
        input_ids=torch.tensor([tokens]).clamp(max=VOCABULARY_SIZE - 1),
        pixel_values=(torch.tensor(images).permute(0, 3, 1, 2)[None] / 255 - 0.5) / 0.5,
    ).logits[0]
    runner = ModelRunner(source, CPU)
    assert torch.allclose(runner.compute_logits(runner.run([TokenSequence(tokens)])), expected, atol=1e-4)
