"""Architectures with unusual heads, masks and rotary embeddings, against transformers' own forward pass."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tiny_models import write_model
from wormi_ray.implanting.config import TrainingConfig, WorldModelConfig
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.world_models.trainer import WorldModelTrainer
from wormi_ray.lm.batch_layout import CachedLayerOutput, PackedLayout, PaddedLayout
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import run_generator

FP32 = DeviceConfig("cpu", "fp32")
LONG_TOKENS = list(range(20, 60))
SHORT_TOKENS = list(range(100, 109))
SWITCH_LENGTH = 16
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": SWITCH_LENGTH,
}
GROUPED = {"num_key_value_heads": 2}
WINDOW = GROUPED | {"sliding_window": 12}  # longer than the sequence that a model is verified on
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
SHARED_KEYS = {
    "head_dim": 8,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": 400,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CASES = {
    "falcon_h1": (PaddedLayout, GROUPED | MAMBA | {"lm_head_multiplier": 0.2, "embedding_multiplier": 3.0}),
    "phi3": (PackedLayout, {"rope_parameters": LONGROPE, "original_max_position_embeddings": SWITCH_LENGTH}),
    "stablelm": (PaddedLayout, GROUPED | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 1.0}}),
    "llama": (
        PackedLayout,
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}},
    ),
    "phimoe": (PackedLayout, WINDOW | EXPERTS),
    "qwen2_moe": (PackedLayout, WINDOW | QWEN_EXPERTS | {"use_sliding_window": True, "max_window_layers": 4}),
    "mistral": (PackedLayout, WINDOW),
    "gemma2": (PaddedLayout, WINDOW | {"final_logit_softcapping": 1.0}),
    "gemma4_text": (PackedLayout, WINDOW | SHARED_KEYS | {"final_logit_softcapping": 1.0}),
    "granite": (
        PackedLayout,
        {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    ),
    "hyperclovax": (PackedLayout, {"logits_scaling": 4.0}),  # multiplies, where Granite divides
    "cohere2": (PackedLayout, WINDOW | {"logit_scale": 0.25}),
    "diffllama": (PaddedLayout, GROUPED),  # calls attention twice in each layer
    "llama4_text": (
        PaddedLayout,
        GROUPED | EXPERTS | {"head_dim": 8, "intermediate_size_mlp": 64, "attention_chunk_size": 12},
    ),
}
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        name: write_model(tmp_path_factory.mktemp(name), name, layer_count=4, **config)
        for name, (_, config) in CASES.items()
    }


def load_reference(source):
    model = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    return lambda tokens, **options: model(torch.tensor([tokens]), use_cache=False, **options)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_logits_equal_transformers_with_any_batch_and_cache(sources, name):
    runner = ModelRunner(sources[name], FP32)
    reference = load_reference(sources[name])
    first = TokenSequence(LONG_TOKENS[:10])
    second = TokenSequence(LONG_TOKENS[:25], first, 10)
    third = TokenSequence(LONG_TOKENS, second, 25)
    rewound = TokenSequence([*LONG_TOKENS[:5], 7], third, 5)
    for sequences in (
        [TokenSequence(LONG_TOKENS), TokenSequence(SHORT_TOKENS), first],
        [TokenSequence(SHORT_TOKENS), second],
        [third, rewound],
    ):
        expected = torch.cat(
            [reference(sequence.tokens).logits[0, sequence.start :] for sequence in sequences]
        )
        hidden_states = runner.run(sequences)
        assert_close(runner.compute_logits(hidden_states), expected)
        assert_close(runner.compute_logits(hidden_states, torch.tensor([9, 300])), expected[:, [9, 300]])
        assert_close(runner.compute_logits_on_cpu(hidden_states[-1], [9, 300]), expected[-1, [9, 300]])


@pytest.mark.parametrize("name", CASES)
def test_model_runner_selects_one_layout_in_both_precisions(sources, name):
    layouts = [
        ModelRunner(sources[name], DeviceConfig("cpu", precision)).layout for precision in ("fp32", "bf16")
    ]
    assert layouts == [CASES[name][0]] * 2


@pytest.mark.parametrize("name", ["phi3", "stablelm", "gemma4_text"])
@torch.no_grad()
def test_composed_states_are_independent_of_the_cache(sources, name):
    runner = ModelRunner(sources[name], FP32)

    def compose(*ends):
        outputs = []
        world_model_sequence = None
        reasoner_sequence = None
        for start, end in zip((0, *ends), ends, strict=False):
            world_model_sequence = TokenSequence(LONG_TOKENS[:end], world_model_sequence, start)
            reasoner_sequence = TokenSequence(LONG_TOKENS[:end], reasoner_sequence, start)
            states = runner.compute_hidden_states([world_model_sequence], [1, 2])
            layer_hooks = {2: partial(torch.add, states[:, 1])}
            outputs.append(runner.run([reasoner_sequence], layer_hooks, CachedLayerOutput(1, states[:, 0])))
        return torch.cat(outputs)

    assert_close(compose(10, SWITCH_LENGTH, SWITCH_LENGTH + 1, 40), compose(40))
    assert_close(compose(10, 25, 40), compose(40))


@torch.no_grad()
def test_states_equal_transformers_on_each_prefix_when_frequencies_switch(sources):
    states = ModelRunner(sources["phi3"], FP32).compute_hidden_states([TokenSequence(LONG_TOKENS)], [0, 2])[
        :, 1
    ]
    reference = load_reference(sources["phi3"])
    for length in (3, SWITCH_LENGTH, SWITCH_LENGTH + 1, len(LONG_TOKENS)):
        expected = reference(LONG_TOKENS[:length], output_hidden_states=True).hidden_states[3][0, -1]
        assert_close(states[length - 1], expected)


@pytest.mark.parametrize("name", ["falcon_h1", "phi3", "phimoe", "qwen2_moe", "gemma4_text"])
def test_training_loss_equals_transformers(sources, name):
    episode = FormattedEpisode(["farm. fetch hay " * 5 + "\n", "go barn\t"], [True], [{}])
    tokens = get_tokenizer(sources[name]).encode_segments(episode.segments)
    prompt_length = len(get_tokenizer(sources[name]).encode_segments(episode.segments[:1]))
    logits = load_reference(sources[name])(tokens).logits[0, prompt_length - 1 : -1]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[prompt_length:])).item()
    config = WorldModelConfig(base=sources[name], shortlist=1000)  # samples the whole vocabulary
    loss_history = run_generator(
        WorldModelTrainer(config, FP32, None, 0).fit([episode], [], TrainingConfig(steps=2, batch_size=1))
    )
    assert prompt_length > SWITCH_LENGTH
    assert loss_history[0]["behaviour"] == pytest.approx(expected, abs=1e-3)


def test_model_runner_rejects_non_causal_model(tmp_path):
    with pytest.raises(BadInput, match="not supported: its hidden states without the later tokens differ"):
        ModelRunner(write_model(tmp_path, "llama", is_causal=False), FP32)
