"""The token limits on a text agent's forward passes and KV caches."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from wormi_ray.utils.errors import BadInput

CACHE_VARIABLE = "WORMI_CACHE_TOKENS"
_DEFAULT_CACHE_TOKENS = 32_768
_CPU_CHUNK_TOKENS = 256
_GPU_CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class TokenLimits:
    """Limits on memory and latency. Only `transcript_tokens` can affect a decision."""

    chunk_tokens: int
    """The new tokens in one forward pass of all the sequences that have more than this many pending."""
    cache_tokens: int
    """The transcript tokens that the KV caches hold."""
    transcript_tokens: int | None = None
    """The longest transcript that is accepted. None means the model's context length."""

    @classmethod
    def for_device(cls, device: torch.device) -> Self:
        """Return the defaults: a GPU needs larger forward passes than a CPU to be efficient."""
        chunk_tokens = _CPU_CHUNK_TOKENS if device.type == "cpu" else _GPU_CHUNK_TOKENS
        return cls(chunk_tokens, read_cache_tokens(_DEFAULT_CACHE_TOKENS))

    @property
    def batch_tokens(self) -> int:
        """The new tokens per forward pass of all the sequences with at most `chunk_tokens` pending."""
        return 8 * self.chunk_tokens

    @property
    def padded_tokens(self) -> int:
        """The rows times the longest length of a batch that pads or copies whole sequences."""
        return 32 * self.chunk_tokens

    def allocate_tokens(self, pending_counts: Sequence[int]) -> list[int]:
        """Return how many of each sequence's `pending_counts` tokens the next forward pass computes.

        Sequences are oldest first. Short ones run whole. The long ones share one chunk: half goes to the
        shortest, so that it doesn't wait for longer ones, and half to the oldest, so that none starves.
        """
        counts = [0] * len(pending_counts)
        available_count = self.batch_tokens
        for index, pending_count in enumerate(pending_counts):
            if pending_count <= min(self.chunk_tokens, available_count):
                counts[index] = pending_count
                available_count -= pending_count
        if long_indices := [
            index for index, pending_count in enumerate(pending_counts) if pending_count > self.chunk_tokens
        ]:
            counts[long_indices[0]] += self.chunk_tokens // 2
            counts[min(long_indices, key=pending_counts.__getitem__)] += (
                self.chunk_tokens - self.chunk_tokens // 2
            )
        return counts


def read_cache_tokens(default: int) -> int:
    """Return the value of `WORMI_CACHE_TOKENS`, or `default` if it is not set."""
    value = os.environ.get(CACHE_VARIABLE, str(default))
    if not value.isdecimal() or not int(value):
        raise BadInput(f"{CACHE_VARIABLE} is {value!r}, expected a positive integer")
    return int(value)


def split_padded[Item](
    items: Sequence[Item], get_shape: Callable[[Item], tuple[int, int]], limit: int
) -> Iterator[list[Item]]:
    """Split `items` into consecutive batches whose rows times longest length is at most `limit`.

    `get_shape` gives an item's rows and length. An item that exceeds `limit` is a batch of its own.
    """
    batch: list[Item] = []
    row_count = 0
    max_length = 0
    for item in items:
        item_row_count, length = get_shape(item)
        if item_row_count:
            if row_count and (row_count + item_row_count) * max(max_length, length) > limit:
                yield batch
                batch = []
                row_count = 0
                max_length = 0
            row_count += item_row_count
            max_length = max(max_length, length)
        batch.append(item)
    if batch:
        yield batch
