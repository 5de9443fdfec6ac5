"""Token sequences that share prefixes, and their per-position caches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

_SPARE_CAPACITY = 48


@dataclass
class _CacheBuffer:
    """Per-position values with spare capacity, so that appending does not copy the prefix."""

    tensor: Tensor  # [..., capacity, feature_size]
    length: int

    def append(self, start: int, new_values: Tensor) -> _CacheBuffer:
        """Return a buffer with `new_values` at position `start`: this one if possible, or else a copy."""
        end = start + new_values.shape[-2]
        if torch.is_grad_enabled():
            return _CacheBuffer(torch.cat([self.tensor.narrow(-2, 0, start), new_values], dim=-2), end)
        if start == self.length and end <= self.tensor.shape[-2]:  # no other sequence has appended here
            self.tensor.narrow(-2, start, end - start).copy_(new_values)
            self.length = end
            return self
        spare_capacity = new_values.new_empty(*new_values.shape[:-2], _SPARE_CAPACITY, new_values.shape[-1])
        return _CacheBuffer(
            torch.cat([self.tensor.narrow(-2, 0, start), new_values, spare_capacity], dim=-2), end
        )

    def append_temporarily(self, start: int, new_values: Tensor) -> Tensor:
        """Return the first `start` values followed by `new_values`. The next append invalidates them."""
        length = self.length
        values = self.append(start, new_values).tensor.narrow(-2, 0, start + new_values.shape[-2])
        self.length = length
        return values


@dataclass(eq=False)
class TokenSequence:
    """A sequence whose first `start` tokens are cached by `parent`. `len` counts the uncached tokens.

    Either `parent` has already run and serves as a KV cache, or it comes earlier in the same batch and
    this sequence is a branch of it.
    """

    tokens: Sequence[int]
    parent: TokenSequence | None = None
    start: int = 0
    adapter: str | None = None
    is_leaf: bool = False
    """True if no sequence or layer hook follows it. A leaf caches nothing, and reuses its parent's buffer."""
    _buffers: dict[Hashable, _CacheBuffer] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens) - self.start

    def append_cache(self, key: Hashable, new_values: Tensor) -> Tensor:
        """Append `new_values` [..., uncached tokens, size] to the parent's cache under `key`.

        Returns the values of all positions, [..., all tokens, size].
        """
        if self.parent is None or not self.start:
            # `new_values` is a view, so caching it without a copy would keep the whole batch in memory.
            self._buffers[key] = _CacheBuffer(
                new_values if torch.is_grad_enabled() else new_values.clone(), len(self.tokens)
            )
        elif self.is_leaf:
            return self.parent._buffers[key].append_temporarily(self.start, new_values)
        else:
            self._buffers[key] = self.parent._buffers[key].append(self.start, new_values)
        return self.get_cache(key)

    def get_cache(self, key: Hashable) -> Tensor:
        """Return the values cached under `key`, of shape [..., all tokens, size]."""
        return self._buffers[key].tensor.narrow(-2, 0, len(self.tokens))


def count_shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    min_length = min(len(first), len(second))
    if first[:min_length] == second[:min_length]:
        return min_length
    return next((index for index in range(min_length) if first[index] != second[index]), min_length)


def select_last_states(states: Tensor, sequences: Sequence[TokenSequence]) -> Tensor:
    """Select each sequence's last row of `states`: [token_count, ...] to [sequence_count, ...]."""
    return states[[end - 1 for end in accumulate(map(len, sequences))]]


def split_states(states: Tensor, sequences: Sequence[TokenSequence]) -> Sequence[Tensor]:
    """Split `states` [token_count, ...] into one tensor [uncached tokens, ...] per sequence."""
    return states.split([len(sequence) for sequence in sequences])
