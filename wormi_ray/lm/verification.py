"""A short forward pass of transformers' own, and the comparison of `ModelRunner.run` with it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wormi_ray.lm.batch_layout import CachedLayerOutput, LayerHook, UnsupportedModelError
from wormi_ray.lm.head import Head
from wormi_ray.lm.sequences import TokenSequence

RunFunction = Callable[[list[TokenSequence], Mapping[int, LayerHook], CachedLayerOutput | None], Tensor]

_SEQUENCE_LENGTH = 3
_COMPARED_COLUMN_COUNT = 64
# Substituted for the head's outputs. The first gives its scale, the last its cap, and the others verify both.
_HEAD_OUTPUTS = (2.0**-20, -100.0, -5.0, 1.0, 30.0, 2.0**60)


class Recording(NamedTuple):
    """A cached prefix, and each layer's output [token_count, hidden_size] for its continuation."""

    prefix: TokenSequence
    outputs: list[Tensor]


class ReferenceForwardPass:
    """The final states and the head of `model`, from transformers' pass through `layer_count` layers."""

    def __init__(self, model: Any, layer_count: int, dtype: torch.dtype) -> None:
        self._embedding = model.get_input_embeddings()
        self._hidden_size = model.config.get_text_config().hidden_size
        # Spread out, since the first and last ids are often special tokens with untrained embeddings.
        stride = len(self._embedding.weight) // 32
        self._tokens = [stride * (index + 1) for index in range(2 * _SEQUENCE_LENGTH)]
        self._nan_token = self._tokens[-1] + 1
        head_layer = model.get_output_embeddings()
        with head_layer.register_forward_hook(self._intercept_head):
            logits = model(
                input_ids=torch.tensor([self._tokens], device=model.device), use_cache=False
            ).logits
        if dtype == torch.bfloat16:
            self._tolerance = 0.02 * math.sqrt(layer_count)  # rounding errors add up as a random walk
        else:
            self._tolerance = 1e-3 if logits.is_cpu else 1e-2  # CUDA kernels may round to TF32
        self.head = self._measure_head(head_layer, logits[0])

    def verify_run(self, run: RunFunction, layer_count: int) -> Recording:
        """Verify `run` on a prefix and then on its continuation, with a no-op hook on each layer."""
        outputs: list[Tensor] = []

        def copy_output(output: Tensor) -> Tensor:
            outputs.append(output)
            return output.clone()

        prefix = TokenSequence(self._tokens[:_SEQUENCE_LENGTH])
        layer_hooks = dict.fromkeys(range(layer_count), copy_output)
        states = run([prefix], layer_hooks, None)
        self._verify_close("hidden states without the later tokens", states, self._states[:_SEQUENCE_LENGTH])
        if [output.shape for output in outputs] != [(_SEQUENCE_LENGTH, self._hidden_size)] * layer_count:
            raise UnsupportedModelError(
                f"its layers do not each output one vector of hidden_size={self._hidden_size} per token"
            )
        self._verify_continuation(run, prefix, layer_hooks, None)
        return Recording(prefix, outputs[layer_count:])

    def verify_skipping(self, run: RunFunction, recording: Recording, layer_index: int) -> None:
        """Verify that `run` needs nothing from the layers up to `layer_index` but that layer's output."""
        self._verify_continuation(
            run, recording.prefix, {}, CachedLayerOutput(layer_index, recording.outputs[layer_index])
        )

    def _verify_continuation(
        self,
        run: RunFunction,
        prefix: TokenSequence,
        layer_hooks: Mapping[int, LayerHook],
        cached_output: CachedLayerOutput | None,
    ) -> None:
        """Continue `prefix` after an unrelated sequence of NaN embeddings: a leak shows at any precision."""
        sequences = [
            TokenSequence([self._nan_token] * _SEQUENCE_LENGTH),
            TokenSequence(self._tokens, prefix, _SEQUENCE_LENGTH),
        ]
        with self._embedding.register_forward_hook(self._embed_nan):
            states = run(sequences, layer_hooks, cached_output)[_SEQUENCE_LENGTH:]
        if not states.isfinite().all():
            raise UnsupportedModelError("its hidden states depend on the other sequences of a batch")
        self._verify_close("hidden states after a cached prefix", states, self._states[_SEQUENCE_LENGTH:])

    def _verify_close(self, name: str, actual: Tensor, expected: Tensor) -> None:
        """Compare rows by their median relative error: rounding may route one token to another expert."""
        errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
        if not (error := errors.median().item()) <= self._tolerance:
            raise UnsupportedModelError(
                f"its {name} differ from transformers' by {error:.1%}, expected at most {self._tolerance:.1%}"
            )

    def _measure_head(self, layer: nn.Module, logits: Tensor) -> Head:
        """Derive the head's scale and cap from `logits` [token_count, vocabulary_size], and verify them."""
        rescaled = logits[-1, : len(_HEAD_OUTPUTS)]
        scale = rescaled[0].item() / _HEAD_OUTPUTS[0]
        largest = rescaled[-1].item()
        cap = largest if largest < scale * _HEAD_OUTPUTS[-1] / 2 else math.inf
        head = Head(layer, logits.shape[-1], scale, cap)
        if not torch.allclose(head.rescale(rescaled.new_tensor(_HEAD_OUTPUTS)), rescaled, rtol=1e-3):
            raise UnsupportedModelError("it transforms its logits by more than a scale and a tanh cap")
        columns = torch.arange(logits.shape[-1], device=logits.device)[:_COMPARED_COLUMN_COUNT]
        self._verify_close("logits", head.compute_logits(self._states[:-1], columns), logits[:-1, columns])
        return head

    def _intercept_head(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        self._states = inputs[0][0]
        output = output.float()
        output[0, -1, : len(_HEAD_OUTPUTS)] = output.new_tensor(_HEAD_OUTPUTS)
        return output

    def _embed_nan(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.masked_fill((inputs[0] == self._nan_token)[..., None], math.nan)


def find_representatives(layers: nn.ModuleList, layer_types: list[str] | None) -> list[int]:
    """Return for each of `layers` the index of the first one with the same modules and scalar settings."""
    first_indices: dict[tuple[object, ...], int] = {}
    return [
        first_indices.setdefault((layer_types and layer_types[index], *_describe_layer(layer)), index)
        for index, layer in enumerate(layers)
    ]


def _describe_layer(layer: nn.Module) -> Iterator[object]:
    for module in layer.modules():
        yield type(module)
        for name, value in vars(module).items():
            if isinstance(value, int | float | str) and name != "layer_idx":
                yield name, value


@contextmanager
def wrap_verification_errors() -> Iterator[None]:
    """Report any error as `UnsupportedModelError`: a model that breaks an assumption may raise anything."""
    try:
        with torch.no_grad():
            yield
    except UnsupportedModelError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        raise UnsupportedModelError(f"a forward pass raised {type(error).__name__}: {message}") from error
