"""The layers below the lowest adapter. No world model changes them, so they run once for all of them."""

from collections.abc import Hashable, MutableMapping, Sequence

import torch
from torch import Tensor

from wormi_ray.lm.batch_layout import CachedLayerOutput
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence, count_shared_prefix, split_states

_OUTPUT_KEY = "output"


@torch.no_grad()
def run_shared_layers(
    runner: ModelRunner,
    layer_count: int,
    sequences: Sequence[TokenSequence],
    episode_ids: Sequence[Hashable],
    prefix_cache: MutableMapping[Hashable, TokenSequence],
) -> CachedLayerOutput | None:
    """Compute the output of the first `layer_count` layers for the uncached tokens of `sequences`.

    `episode_ids[i]` is the key of `sequences[i]` in `prefix_cache`, which is updated in place; a key of None
    disables caching. Returns states of shape [token_count, hidden_size], or None if `layer_count` is 0.
    """
    if not layer_count:
        return None
    base_sequences: dict[TokenSequence, TokenSequence] = {}  # the same tokens, without an adapter
    cache_updates: dict[Hashable, TokenSequence] = {}
    uncached = []
    for sequence, episode_id in zip(sequences, episode_ids, strict=True):
        parent = base_sequences.get(sequence.parent) if sequence.parent is not None else None
        base = parent if parent is not None else cache_updates.get(episode_id, prefix_cache.get(episode_id))
        prefix_length = 0 if base is None else count_shared_prefix(base.tokens, sequence.tokens)
        if base is None or prefix_length < len(sequence.tokens):
            base = TokenSequence(sequence.tokens, base, prefix_length)
            uncached.append(base)
            if parent is None and episode_id is not None:
                cache_updates[episode_id] = base
        base_sequences[sequence] = base

    def cache_output(output: Tensor) -> Tensor:
        for base_sequence, states in zip(uncached, split_states(output, uncached), strict=True):
            base_sequence.append_cache(_OUTPUT_KEY, states)
        return output

    if uncached:
        runner.run(uncached, {layer_count - 1: cache_output}, layer_count=layer_count)
    prefix_cache.update(cache_updates)
    outputs = [
        base_sequences[sequence].get_cache(_OUTPUT_KEY)[sequence.start : len(sequence.tokens)]
        for sequence in sequences
    ]
    return CachedLayerOutput(layer_count - 1, torch.cat(outputs))
