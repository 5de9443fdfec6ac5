"""Rotary embeddings, such as LongRoPE, that switch to other frequencies when a sequence exceeds a length.

transformers switches by the largest position of a whole batch. Here each sequence switches by its own length,
and keys and values are cached separately for the two sets of frequencies.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from wormi_ray.lm.batch_layout import Layout, UnsupportedModelError, forward_context
from wormi_ray.lm.sequences import TokenSequence, split_states


class Segment(NamedTuple):
    """A prefix of `sequence` that runs as `computed`, and outputs the states from `output_start` on."""

    sequence: TokenSequence
    computed: TokenSequence
    output_start: int


class RotarySwitch:
    """Makes `modules` use their long frequencies for exactly the sequences longer than `length`."""

    def __init__(self, modules: Sequence[nn.Module], length: int) -> None:
        self._length = length
        self._lock = Lock()  # the modules overwrite their frequencies in place
        self._computed: WeakKeyDictionary[TokenSequence, dict[bool, TokenSequence]] = WeakKeyDictionary()
        for module in modules:
            module.forward = partial(self._embed_positions, module.forward)

    def split_sequences(self, sequences: Sequence[TokenSequence], causal: bool) -> list[Segment]:
        """Split `sequences` into segments that reuse only caches with the same frequencies.

        With `causal`, the positions before the switch keep the short frequencies in a long sequence too, so
        that a state is the same whether it is computed now or was cached when the sequence was short.
        """
        segments = []
        for sequence in sequences:
            cached = {} if sequence.parent is None else self._computed.get(sequence.parent, {})
            self._computed[sequence] = {}
            bounds = [(sequence.start, len(sequence.tokens))]
            if causal and sequence.start < self._length < len(sequence.tokens):
                bounds = [(sequence.start, self._length), (self._length, len(sequence.tokens))]
            for output_start, end in bounds:
                is_long = end > self._length
                parent = cached.get(is_long)
                start = 0 if parent is None else min(sequence.start, len(parent.tokens))
                computed = TokenSequence(
                    sequence.tokens[:end], parent, start, sequence.adapter, sequence.is_leaf
                )
                self._computed[sequence][is_long] = computed
                segments.append(Segment(sequence, computed, output_start))
        return segments

    def _embed_positions(
        self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap a rotary module's `forward`, with transformers' parameter names."""
        layout = forward_context.get().layout
        is_long = torch.tensor([len(sequence.tokens) > self._length for sequence in layout.sequences])
        row_counts = torch.tensor(layout.row_counts)
        is_long_row = is_long.repeat_interleave(row_counts).view(*layout.inputs["input_ids"].shape, 1)
        with self._lock:
            short_embedding = forward(x, position_ids.clamp(max=self._length - 1), *args, **kwargs)
            if not is_long.any():
                return short_embedding
            long_embedding = forward(x, position_ids, *args, **kwargs)
        return tree_map(partial(torch.where, is_long_row.to(x.device)), long_embedding, short_embedding)


class SegmentedLayout:
    """Maps between the uncached tokens of sequences and the rows of their segments' `layout`."""

    def __init__(self, segments: Sequence[Segment], layout: Layout) -> None:
        self._segments = segments
        self._layout = layout

    def gather(self, hidden_states: Tensor) -> Tensor:
        """Select the sequences' uncached tokens from `hidden_states`, as [token_count, hidden_size]."""
        parts = split_states(
            self._layout.gather(hidden_states), [segment.computed for segment in self._segments]
        )
        pairs = zip(self._segments, parts, strict=True)
        return torch.cat([part[segment.output_start - segment.computed.start :] for segment, part in pairs])

    def scatter(self, key: Hashable, states: Tensor) -> Tensor:
        """Cache `states` [token_count, hidden_size] under `key`, and return the rows of the layout."""
        sequences = list(dict.fromkeys(segment.sequence for segment in self._segments))
        for sequence, part in zip(sequences, split_states(states, sequences), strict=True):
            sequence.append_cache(key, part)
        parts = [
            sequence.get_cache(key)[computed.start : len(computed.tokens)]
            for sequence, computed, _ in self._segments
        ]
        return self._layout.scatter(key, torch.cat(parts))


def find_rotary_switch(model: Any, context_length: int) -> RotarySwitch | None:
    """Search the lengths up to `context_length` for one at which `model` changes its frequencies."""
    lengths = {}
    for module in model.get_decoder().modules():
        rope_types = getattr(module, "rope_type", "default")
        for layer_type, rope_type in (
            rope_types.items() if isinstance(rope_types, dict) else [(None, rope_types)]
        ):
            if rope_type == "default":
                continue
            embed = partial(_embed_first_position, module, layer_type, model.device)
            if not torch.equal(embed(2), embed(context_length)):
                lengths[module] = _find_switch_length(embed, context_length)
    if len(set(lengths.values())) > 1:
        raise UnsupportedModelError(f"its rotary embeddings switch at several lengths: {[*lengths.values()]}")
    return RotarySwitch(list(lengths), min(lengths.values())) if lengths else None


def _find_switch_length(embed: Callable[[int], Tensor], context_length: int) -> int:
    """Return the longest length at which `embed(length)` is as for the shortest sequences."""
    short_embedding = embed(2)

    def is_long(length: int) -> bool:
        return not torch.equal(embed(length), short_embedding)

    length = bisect_left(range(context_length), True, lo=2, key=is_long) - 1
    if not torch.equal(embed(length + 1), embed(context_length)):
        raise UnsupportedModelError(f"its rotary embeddings change with every length above {length}")
    return length


def _embed_first_position(
    module: nn.Module, layer_type: str | None, device: torch.device, length: int
) -> Tensor:
    """Return the rotary embedding of position 1 in a sequence of `length` tokens."""
    arguments = [torch.zeros(1, device=device), torch.tensor([[1, length - 1]], device=device)]
    output = module(*arguments, layer_type) if layer_type else module(*arguments)
    return torch.stack([tensor[..., 0, :] for tensor in tree_leaves(output)])
