"""Packed, cached, branched and adapted batches, against transformers and PEFT without batching."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tiny_models import ARCHITECTURES, write_model
from wormi_ray.implanting.config import TrainingConfig, WorldModelConfig
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.world_models.trainer import WorldModelTrainer
from wormi_ray.lm.batch_layout import CachedLayerOutput, PackedLayout
from wormi_ray.lm.lora import attach_adapters
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.lm.shared_layers import run_shared_layers
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import run_generator

FP32 = DeviceConfig("cpu", "fp32")
FIRST_TOKENS = list(range(5, 17))
SECOND_TOKENS = list(range(40, 47))
EPISODE = FormattedEpisode(["farm. fetch hay\n", "go barn\t", " you see hay\n"], [True], [{"go": ["barn"]}])


@pytest.fixture(scope="module", params=ARCHITECTURES)
def source(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp(request.param), request.param)


def load_reference(source):
    return AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager").eval()


def assert_same_states(runner, sequences, references, cached_output=None):
    states = runner.run(sequences, cached_output=cached_output).split(
        [len(sequence) for sequence in sequences]
    )
    for sequence, state, reference in zip(sequences, states, references, strict=True):
        expected = reference(torch.tensor([sequence.tokens]), output_hidden_states=True).hidden_states[-1][0]
        torch.testing.assert_close(state, expected[sequence.start :], atol=1e-4, rtol=1e-4)


def test_run_equals_transformers_with_caches_and_branches(source):
    runner = ModelRunner(source, FP32)
    references = [load_reference(source)] * 3
    first = TokenSequence(FIRST_TOKENS[:8])
    second = TokenSequence(SECOND_TOKENS)
    assert_same_states(
        runner, [first, second, TokenSequence([*FIRST_TOKENS[:5], 90, 91], first, 5)], references
    )
    continuations = [
        TokenSequence(FIRST_TOKENS, first, 8),
        TokenSequence([*SECOND_TOKENS, 3], second, 7),
        TokenSequence([*SECOND_TOKENS[:2], 9], second, 2),
    ]
    assert_same_states(runner, continuations, references)


@torch.no_grad()
def test_run_isolates_sequences_with_the_same_parent(source):
    runner = ModelRunner(source, FP32)
    references = [load_reference(source)] * 2
    root = TokenSequence(FIRST_TOKENS[:3])
    runner.run([root, parent := TokenSequence(FIRST_TOKENS[:5], root, 3)])
    siblings = [TokenSequence([*FIRST_TOKENS[:5], token], parent, 5) for token in (90, 91)]
    assert_same_states(runner, siblings, references)
    assert_same_states(
        runner,
        [TokenSequence([*sibling.tokens, *SECOND_TOKENS * 9], sibling, 6) for sibling in siblings],
        references,
    )
    assert_same_states(
        runner, [TokenSequence([*sibling.tokens, 7], sibling, 6) for sibling in siblings], references
    )


@torch.no_grad()
def test_run_reuses_parent_cache_for_leaf_sequences(source):
    runner = ModelRunner(source, FP32)
    references = [load_reference(source)] * 3
    root = TokenSequence(FIRST_TOKENS[:3])
    runner.run([root, parent := TokenSequence(FIRST_TOKENS[:5], root, 3)])
    leaves = [
        TokenSequence([*FIRST_TOKENS[:5], *suffix], parent, 5, is_leaf=True)
        for suffix in ([90], [91, 92], SECOND_TOKENS * 9)
    ]
    assert_same_states(runner, leaves, references)
    assert_same_states(runner, [continuation := TokenSequence(FIRST_TOKENS, parent, 5)], references[:1])
    assert not any(leaf._buffers for leaf in leaves)
    assert all(buffer is parent._buffers[key] for key, buffer in continuation._buffers.items())


@torch.no_grad()
def test_shared_layers_run_once_for_all_adapters(source, tmp_path):
    directories = {name: tmp_path / name for name in "ab"}
    for seed, directory in enumerate(directories.values()):
        trainer = WorldModelTrainer(WorldModelConfig(base=source, adapted_layers=0.3), FP32, None, seed)
        with torch.enable_grad():
            run_generator(trainer.fit([EPISODE], ["go"], TrainingConfig(steps=3, learning_rate=0.005)))
        trainer.save(directory)
    runner = ModelRunner(source, FP32)
    prefix_cache = {}
    row_counts = []
    assert attach_adapters(runner, directories) == 2
    model_a, model_b = (
        PeftModel.from_pretrained(load_reference(source), directory) for directory in directories.values()
    )
    first = TokenSequence(FIRST_TOKENS[:8], adapter="a")
    sequences = [
        first,
        TokenSequence([*FIRST_TOKENS[:5], 90], first, 5, "a"),
        TokenSequence(FIRST_TOKENS[:8]),
    ]
    assert_same_states(
        runner,
        sequences,
        [model_a, model_a, load_reference(source)],
        run_shared_layers(runner, 2, sequences, ["one"] * 3, prefix_cache),
    )
    sequences = [
        TokenSequence(FIRST_TOKENS, first, 8, "a"),
        TokenSequence(FIRST_TOKENS, adapter="b"),
        TokenSequence(SECOND_TOKENS, adapter="b"),
    ]
    original_run = runner.run

    def record_run(batch, *args, **kwargs):
        row_counts.extend(map(len, batch))
        return original_run(batch, *args, **kwargs)

    runner.run = record_run
    cached_output = run_shared_layers(runner, 2, sequences, ["one", "one", None], prefix_cache)
    assert row_counts == [len(FIRST_TOKENS) - 8, len(SECOND_TOKENS)] and list(prefix_cache) == ["one"]
    assert_same_states(runner, sequences, [model_a, model_b, model_b], cached_output)


def test_run_with_cached_output_equals_run_with_layer_hook(source):
    runner = ModelRunner(source, FP32)
    replacement = runner.compute_hidden_states(
        [TokenSequence(FIRST_TOKENS), TokenSequence(SECOND_TOKENS)], [1]
    )[:, 0].flip(1)
    full_states = runner.run(
        [TokenSequence(FIRST_TOKENS), TokenSequence(SECOND_TOKENS)], {1: lambda _: replacement}
    )
    skipped_states = runner.run(
        [TokenSequence(FIRST_TOKENS), TokenSequence(SECOND_TOKENS)],
        cached_output=CachedLayerOutput(1, replacement),
    )
    torch.testing.assert_close(skipped_states, full_states)
    assert not torch.allclose(
        full_states, runner.run([TokenSequence(FIRST_TOKENS), TokenSequence(SECOND_TOKENS)]), atol=1e-2
    )


def test_batched_adapters_equal_peft(source, tmp_path):
    directories = {"narrow": tmp_path / "narrow", "wide": tmp_path / "wide"}
    for directory, rank, layer_fraction in zip(directories.values(), (2, 4), (0.5, 1), strict=True):
        trainer = WorldModelTrainer(
            WorldModelConfig(base=source, rank=rank, adapted_layers=layer_fraction), FP32, None, rank
        )
        run_generator(trainer.fit([EPISODE], ["go"], TrainingConfig(steps=3, learning_rate=0.005)))
        trainer.save(directory)
    runner = ModelRunner(source, FP32)
    assert attach_adapters(runner, directories) == 0
    adapted = [
        PeftModel.from_pretrained(load_reference(source), directory) for directory in directories.values()
    ]
    sequences = [
        TokenSequence(FIRST_TOKENS, adapter="narrow"),
        TokenSequence(SECOND_TOKENS, adapter="wide"),
        TokenSequence(FIRST_TOKENS),
    ]
    assert_same_states(runner, sequences, [*adapted, load_reference(source)])
    assert not torch.allclose(runner.run(sequences[:1]), runner.run(sequences[2:]), atol=1e-2)


def test_run_selects_adapter_by_name_when_library_is_large(implanting_run, models):
    names = ["farm", "port", "mine"]
    runner = ModelRunner(models["base"], FP32)
    attach_adapters(
        runner, {str(index): implanting_run / "library" / names[index % 3] for index in range(12)}
    )
    adapted = [
        PeftModel.from_pretrained(load_reference(models["base"]), implanting_run / "library" / name)
        for name in names
    ]
    for indices in ([0, 10], [10, 5], [5]):
        sequences = [TokenSequence(FIRST_TOKENS, adapter=str(index)) for index in indices]
        assert_same_states(runner, sequences, [adapted[index % 3] for index in indices])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.2)])
def test_logits_equal_transformers_for_smollm2(precision, tolerance):
    source = "HuggingFaceTB/SmolLM2-135M"
    runner = ModelRunner(source, DeviceConfig("cpu", precision))
    tokens = [0, 504, 3575, 282, 4649, 314, 7042, 30]
    assert runner.layout is PackedLayout and runner.count_layers_below([runner.layers[20]]) == 20
    first = TokenSequence(tokens[:5])
    logits = runner.compute_logits(
        torch.cat([runner.run([first]), runner.run([TokenSequence(tokens, first, 5)])])
    )
    expected = load_reference(source).float()(torch.tensor([tokens])).logits[0]
    assert (logits.softmax(-1) - expected.softmax(-1)).abs().max() < tolerance


def test_run_rejects_sequence_longer_than_context(models):
    with pytest.raises(BadInput, match=r"513 tokens.*at most 512"):
        ModelRunner(models["base"], FP32).run([TokenSequence([1] * 513)])
