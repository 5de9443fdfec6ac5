"""Run any Hugging Face causal LM over token sequences, with hooks on the outputs of its layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from wormi_ray.lm.architectures import VISION_LANGUAGE_MODEL_TYPES
from wormi_ray.lm.batch_layout import (
    CachedLayerOutput,
    ForwardContext,
    LayerHook,
    Layout,
    PackedLayout,
    PaddedLayout,
    UnsupportedModelError,
    compute_packed_attention,
    describe_mask,
    forward_context,
)
from wormi_ray.lm.cpu_kernels import apply_linear
from wormi_ray.lm.rotary import SegmentedLayout, find_rotary_switch
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.lm.verification import ReferenceForwardPass, find_representatives, wrap_verification_errors
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.torch_utils.huggingface import load_config, load_model
from wormi_ray.utils.errors import BadInput

_PACKED_ATTENTION = "wormi_packed"
AttentionInterface.register(_PACKED_ATTENTION, compute_packed_attention)
AttentionMaskInterface.register(_PACKED_ATTENTION, describe_mask)


class _HeadReached(Exception):
    """Ends a forward pass before the output head, with the head's input as its argument."""


class ModelRunner:
    """A causal LM with prefix caching. Loading it fails if its results differ from transformers'."""

    def __init__(self, source: str, device_config: DeviceConfig) -> None:
        self.source = source
        self.device = device_config.device
        self.dtype = device_config.dtype
        is_multimodal = load_config(source).model_type in VISION_LANGUAGE_MODEL_TYPES
        auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        self.model: Any = load_model(auto_class, source, self.dtype)
        self.model.to(self.device).eval().requires_grad_(False)
        if self.device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a new plan for each sequence length
        config = self.model.config.get_text_config()
        self.context_length: int | None = getattr(config, "max_position_embeddings", None)
        self.layout: type[Layout] = PaddedLayout
        self._can_skip_layers = True
        self._extra_output_counts: dict[int, int] = {}  # for each representative layer that returns a tuple
        try:
            with wrap_verification_errors():
                self.hidden_size: int = config.hidden_size
                self.layers = _find_layers(self.model, config.num_hidden_layers)
                self._representatives = find_representatives(
                    self.layers, getattr(config, "layer_types", None)
                )
                # The layers above these repeat them, so verification skips them and stays cheap.
                layer_count = min(max(*self._representatives, 2) + 1, len(self.layers))
                for index, layer in enumerate(self.layers):
                    layer.forward = partial(self._run_layer, index, layer.forward)
                with forward_context.set(ForwardContext(None, None, range(layer_count), {}, None)):
                    reference = ReferenceForwardPass(self.model, layer_count, self.dtype)
                self._head = reference.head
                self._rotary_switch = (
                    find_rotary_switch(self.model, self.context_length) if self.context_length else None
                )
                self._patch_modules()
                self._select_layout(reference, layer_count)
        except UnsupportedModelError as error:
            raise BadInput(f"the model {source} is not supported: {error}") from error
        self.vocabulary_size = self._head.vocabulary_size
        if is_multimodal and (image_tokenizer := get_tokenizer(source).image_tokenizer):
            embedding = self.model.get_input_embeddings()
            embedding.forward = partial(image_tokenizer.embed, self.model, embedding.forward)

    def run(
        self,
        sequences: Sequence[TokenSequence],
        layer_hooks: Mapping[int, LayerHook] | None = None,
        cached_output: CachedLayerOutput | None = None,
        layer_count: int | None = None,
    ) -> Tensor:
        """Return the final hidden states of the uncached tokens of `sequences`: [token_count, hidden_size].

        `layer_hooks[i]` may read or replace the output of layer i. Where the architecture allows, only the
        first `layer_count` layers run, and of those only the ones above `cached_output`.
        """
        self.check_context_length(max(len(sequence.tokens) for sequence in sequences))
        layers = range(len(self.layers))
        if self._can_skip_layers:
            layers = layers[cached_output.layer_index + 1 if cached_output else 0 : layer_count]
        # Callers cache what they derive from layers' outputs, so later tokens must not change those.
        is_causal = bool(layer_hooks or cached_output)
        segments = self._rotary_switch and self._rotary_switch.split_sequences(sequences, is_causal)
        computed = [segment.computed for segment in segments] if segments else sequences
        layout = self.layout(computed, self.device, self.dtype)
        view = SegmentedLayout(segments, layout) if segments else layout
        try:
            with forward_context.set(ForwardContext(layout, view, layers, layer_hooks or {}, cached_output)):
                self.model(**layout.inputs, use_cache=False)
        except _HeadReached as reached:
            (hidden_states,) = reached.args
        for sequence in (*sequences, *computed):
            sequence.parent = None  # otherwise an episode would retain every earlier step's cache
        return view.gather(hidden_states)

    def count_layers_below(self, modules: Iterable[nn.Module]) -> int:
        """Return the number of layers that precede all `modules` and can run separately from the rest."""
        if self._rotary_switch or not self._can_skip_layers:
            return 0
        layer_indices = {
            module: index for index, layer in enumerate(self.layers) for module in layer.modules()
        }
        return min(layer_indices.get(module, 0) for module in modules)

    def check_context_length(self, token_count: int) -> None:
        """Raise `BadInput` if `token_count` exceeds the model's context length."""
        if self.context_length and token_count > self.context_length:
            raise BadInput(
                f"a transcript has {token_count} tokens, but {self.source} reads at most "
                f"{self.context_length}: use shorter episodes, or give the environment a Transcript that "
                "shortens them"
            )

    def compute_hidden_states(
        self,
        sequences: Sequence[TokenSequence],
        layers: Sequence[int],
        cached_output: CachedLayerOutput | None = None,
    ) -> Tensor:
        """Return the outputs of `layers` for the uncached tokens: [token_count, len(layers), hidden_size]."""
        outputs: dict[int, Tensor] = {}
        layer_hooks = {layer: partial(outputs.setdefault, layer) for layer in layers}
        self.run(sequences, layer_hooks, cached_output, max(layers) + 1)
        return torch.stack([outputs[layer] for layer in layers], dim=1)

    def compute_logits(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Map `hidden_states` [token_count, hidden_size] to logits [token_count, vocabulary_size].

        With `token_ids`, only those columns are computed.
        """
        return self._head.compute_logits(hidden_states, token_ids)

    def compute_logits_on_cpu(self, hidden_states: Tensor, token_ids: Sequence[int]) -> Tensor:
        """Map `hidden_states` [hidden_size] to the logits of `token_ids`, reading only their weights."""
        return self._head.compute_logits_on_cpu(hidden_states, token_ids)

    def _patch_modules(self) -> None:
        self._head.layer.register_forward_pre_hook(_stop_at_head)
        for module in self.layers.modules():
            if type(module) is nn.Linear and module.weight.is_cpu and self.dtype == torch.float32:
                module.forward = partial(apply_linear, module)  # type: ignore[method-assign]

    def _select_layout(self, reference: ReferenceForwardPass, layer_count: int) -> None:
        """Pack sequences, and skip layers, only if the results then equal those of `reference`."""
        run = partial(self.run, layer_count=layer_count)
        default_attention = self.model.config.get_text_config()._attn_implementation
        recording = None
        if self.model.is_backend_compatible() and self.model._supports_sdpa:
            with suppress(UnsupportedModelError), wrap_verification_errors():
                self._set_layout(PackedLayout, _PACKED_ATTENTION)
                recording = reference.verify_run(run, len(self.layers))
        if recording is None:
            self._set_layout(PaddedLayout, default_attention)
            recording = reference.verify_run(run, len(self.layers))
        try:
            with wrap_verification_errors():
                for layer_index in {max(layer_count // 2 - 1, 0), max(layer_count - 2, 0)}:
                    reference.verify_skipping(run, recording, layer_index)
        except UnsupportedModelError:
            self._can_skip_layers = False

    def _set_layout(self, layout: type[Layout], attention: str) -> None:
        self.layout = layout
        config = self.model.config
        if attention != config.get_text_config()._attn_implementation:
            is_nested = config.get_text_config() is not config
            self.model.set_attn_implementation({"text_config": attention} if is_nested else attention)

    def _run_layer(
        self, index: int, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        context = forward_context.get()
        representative = self._representatives[index]
        extra_outputs = [None] * self._extra_output_counts.get(representative, 0)
        if index in context.layers:
            hidden_states = forward(hidden_states, *args, **kwargs)
            if isinstance(hidden_states, tuple | list):
                hidden_states, *extra_outputs = hidden_states
                self._extra_output_counts[representative] = len(extra_outputs)
        cached_output = context.cached_output
        cached_states = cached_output.states if cached_output and cached_output.layer_index == index else None
        if cached_states is not None or index in context.layer_hooks:
            states = context.view.gather(hidden_states) if cached_states is None else cached_states
            hooked_states = context.layer_hooks[index](states) if index in context.layer_hooks else states
            if cached_states is not None or hooked_states is not states:
                hidden_states = context.view.scatter(index, hooked_states)
        return (
            (hidden_states, *extra_outputs) if representative in self._extra_output_counts else hidden_states
        )


def _find_layers(model: Any, layer_count: int) -> nn.ModuleList:
    for module in (*model.get_decoder().modules(), *model.modules()):
        if isinstance(module, nn.ModuleList) and len(module) == layer_count:
            return module
    raise UnsupportedModelError(f"it has no list of num_hidden_layers={layer_count} layers")


def _stop_at_head(_: nn.Module, inputs: tuple[Tensor]) -> None:
    raise _HeadReached(inputs[0])
