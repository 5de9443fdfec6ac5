"""Packed and padded batch layouts for a causal LM, and the attention function of the packed one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers.masking_utils import causal_mask_function

from wormi_ray.lm.cpu_kernels import count_padding_rows
from wormi_ray.lm.sequences import TokenSequence, split_states

LayerHook = Callable[[Tensor], Tensor]
"""Maps a layer's output for the uncached tokens, [token_count, hidden_size], to the next layer's input."""

# Arguments that don't change attention's result. transformers' own attention reads the window from the mask.
_IGNORED_ARGUMENTS = {"dropout", "position_ids", "sliding_window", "use_cache"}


class UnsupportedModelError(Exception):
    """An execution mode would not reproduce the results of transformers' forward pass for a model."""


class CachedLayerOutput(NamedTuple):
    """A precomputed output of one layer, which lets a forward pass skip the layers up to it."""

    layer_index: int
    states: Tensor  # [token_count, hidden_size]


@dataclass(frozen=True)
class SlidingWindow:
    """Represents a causal attention mask under which a position attends to the last `size` positions."""

    size: int

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Accept an `index` that selects the whole mask."""
        if any(item not in (..., slice(None), slice(0, None)) for item in index):
            raise UnsupportedModelError("its attention uses a part of its mask")
        return self


class PackedLayout:
    """Concatenates the uncached tokens of all sequences in one row. Attention runs per sequence."""

    def __init__(self, sequences: Sequence[TokenSequence], device: torch.device, dtype: torch.dtype) -> None:
        self._token_count = sum(map(len, sequences))
        self._padding_count = count_padding_rows(self._token_count, device, dtype)
        if self._padding_count:
            sequences = [*sequences, TokenSequence([0] * self._padding_count)]
        self.sequences = sequences
        self.row_counts = [len(sequence) for sequence in sequences]
        tokens = [token for sequence in sequences for token in sequence.tokens[sequence.start :]]
        positions = [
            position for sequence in sequences for position in range(sequence.start, len(sequence.tokens))
        ]
        self.inputs = {
            "input_ids": torch.tensor([tokens], device=device),
            "position_ids": torch.tensor([positions], device=device),
            # Without it, transformers would fold the packing into the mask function.
            "attention_mask": torch.ones(1, len(tokens), dtype=torch.bool, device=device),
        }
        self._masks: dict[Hashable, Tensor | None] = {}

    def gather(self, hidden_states: Tensor) -> Tensor:
        """Select the uncached tokens of `hidden_states`, as [token_count, hidden_size]."""
        return hidden_states[0, : self._token_count]

    def scatter(self, key: Hashable, states: Tensor) -> Tensor:
        """Invert `gather` for `states` [token_count, hidden_size]."""
        return pad(states, (0, 0, 0, self._padding_count))[None]

    def get_mask(
        self, sequence: TokenSequence, window: int | None, group_size: int, reference: Tensor
    ) -> Tensor | None:
        """Return the additive mask [uncached tokens * group_size, all tokens], or None if it masks nothing.

        The mask has the device and dtype of `reference`.
        """
        if len(sequence) == 1 and window is None:
            return None
        if (key := (sequence.start, len(sequence.tokens), window, group_size)) not in self._masks:
            positions = torch.arange(len(sequence.tokens), device=reference.device)
            distances = positions[sequence.start :, None].repeat_interleave(group_size, dim=0) - positions
            self._masks[key] = (
                ((distances >= 0) & (distances < (window or len(positions)))).to(reference.dtype).log()
            )
        return self._masks[key]


class PaddedLayout:
    """One right-padded row per complete sequence, for architectures whose attention can't be replaced."""

    def __init__(self, sequences: Sequence[TokenSequence], device: torch.device, dtype: torch.dtype) -> None:
        self.sequences = sequences
        rows = pad_sequence([torch.tensor(sequence.tokens) for sequence in sequences], batch_first=True)
        self.row_counts = [rows.shape[1]] * len(sequences)
        self.inputs = {"input_ids": rows.to(device)}  # padding comes last, so causal attention hides it

    def gather(self, hidden_states: Tensor) -> Tensor:
        """Select the uncached tokens of `hidden_states`, as [token_count, hidden_size]."""
        rows = zip(hidden_states, self.sequences, strict=True)
        return torch.cat([row[sequence.start : len(sequence.tokens)] for row, sequence in rows])

    def scatter(self, key: Hashable, states: Tensor) -> Tensor:
        """Cache `states` [token_count, hidden_size] under `key`, and return the complete padded rows."""
        assert not any(sequence.is_leaf for sequence in self.sequences), (
            "leaf sequences would overwrite each other"
        )
        parts = zip(self.sequences, split_states(states, self.sequences), strict=True)
        return pad_sequence([sequence.append_cache(key, part) for sequence, part in parts], batch_first=True)


type Layout = PackedLayout | PaddedLayout


@dataclass
class ForwardContext:
    """The state of one forward pass. Layers whose index is not in `layers` return their input."""

    layout: Any
    view: Any
    """`layout`, or a `SegmentedLayout` over it. Gathers and scatters the states of the uncached tokens."""
    layers: range
    layer_hooks: Mapping[int, LayerHook]
    cached_output: CachedLayerOutput | None

    @cached_property
    def adapter_groups(self) -> tuple[list[str | None], list[int]]:
        """The adapter name and the row count of each group of consecutive sequences with one adapter."""
        pairs = zip(self.layout.sequences, self.layout.row_counts, strict=True)
        groups = [
            (name, sum(row_count for _, row_count in group))
            for name, group in groupby(pairs, lambda pair: pair[0].adapter)
        ]
        return [name for name, _ in groups], [row_count for _, row_count in groups]


forward_context: ContextVar[ForwardContext] = ContextVar("forward_context")
"""The current forward pass. It is local to a thread, so that several threads can share a model."""


def describe_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> SlidingWindow | None:
    """Reduce the mask that transformers asks for to its sliding window, or to None if it is only causal."""
    if mask_function is causal_mask_function:
        return None
    if local_size:
        query = torch.tensor(2 * local_size)
        distances = torch.tensor([-1, 0, local_size - 1, local_size])
        if mask_function(0, 0, query, query - distances).tolist() == [False, True, True, False]:
            return SlidingWindow(local_size)
    raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")


def compute_packed_attention(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: SlidingWindow | None,
    scaling: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Compute attention per sequence and update its KV cache, with transformers' attention interface.

    Maps inputs [1, head_count, token_count, head_size] to [1, token_count, head_count, head_size].
    """
    for name in arguments.keys() - _IGNORED_ARGUMENTS:
        if arguments[name] is not None and arguments[name] is not False:
            raise UnsupportedModelError(f"its attention takes the argument {name}")
    if isinstance(attention_mask, Tensor):
        raise UnsupportedModelError("its attention computes a mask of its own")
    sliding_window = attention_mask.size if attention_mask else None
    layout: PackedLayout = forward_context.get().layout
    dtype = torch.float32 if queries.is_cpu else queries.dtype  # the CPU's bf16 kernel is slower
    group_size = queries.shape[1] // keys.shape[1]
    head_sizes = [keys.shape[-1], values.shape[-1]]
    # Fold the query heads that share a key head into rows of one head, for fewer and larger matrix products.
    folded_queries = queries.to(dtype).unflatten(1, (-1, group_size)).transpose(2, 3).flatten(2, 3)
    outputs = []
    for sequence, query, keys_and_values in zip(
        layout.sequences,
        folded_queries.split([row_count * group_size for row_count in layout.row_counts], dim=2),
        torch.cat([keys, values], dim=-1).to(dtype).split(layout.row_counts, dim=2),
        strict=True,
    ):
        key, value = sequence.append_cache(module, keys_and_values).split_with_sizes(head_sizes, dim=-1)
        if sequence.start or sliding_window:
            mask = layout.get_mask(sequence, sliding_window, group_size, query)
            outputs.append(scaled_dot_product_attention(query, key, value, mask, scale=scaling))
        else:
            outputs.append(_attend_without_prefix(query, key, value, scaling))
    unfolded = torch.cat(outputs, dim=2).unflatten(2, (-1, group_size)).transpose(1, 2).flatten(2, 3)
    return unfolded.to(queries.dtype).contiguous(), None


def _attend_without_prefix(
    folded_queries: Tensor, key: Tensor, value: Tensor, scaling: float | None
) -> Tensor:
    """Use the causal kernel, which avoids a mask that is quadratic in the sequence length."""
    query = folded_queries.unflatten(2, (key.shape[2], -1)).transpose(2, 3).flatten(1, 2)
    outputs = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return outputs.unflatten(1, (key.shape[1], -1)).transpose(2, 3).flatten(2, 3)
