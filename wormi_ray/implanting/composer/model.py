"""The composer: compound attention at each pair of layers, implanted in a frozen reasoner."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from wormi_ray.implanting.composer.compound_attention import CompoundAttention
from wormi_ray.implanting.composer.metadata import METADATA_FILE, ComposerMetadata
from wormi_ray.lm.batch_layout import CachedLayerOutput
from wormi_ray.lm.limits import split_padded
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.torch_utils.training import load_weights, save_weights

_MAX_PADDED_POSITIONS = 2**14


class Composer(nn.Module):
    """One `CompoundAttention` for each pair in `metadata.layers`, with an initial output scale of `gain`."""

    def __init__(self, metadata: ComposerMetadata, gain: float = 0.0) -> None:
        super().__init__()
        self.metadata = metadata
        self.pairs = nn.ModuleList(
            CompoundAttention(
                metadata.world_width,
                metadata.width,
                metadata.heads,
                gain,
                metadata.fusion,
                metadata.slots,
                is_same_model=metadata.base == metadata.reasoner and world_layer == reasoner_layer,
            )
            for world_layer, reasoner_layer in metadata.layers
        )

    def forward(
        self,
        reasoner: ModelRunner,
        sequences: Sequence[TokenSequence],
        world_states: Tensor,
        prior: Tensor,
        reasoner_states: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the reasoner's final states [tokens, hidden_size] and the world models' weights [tokens, K].

        `world_states` is [tokens, K, layer_pairs, world_dim]. `prior` [tokens, K] multiplies the weights.
        `reasoner_states` is the output of the first joined layer, if it is already computed: the layers up
        to that one are independent of the composer.
        """
        pair_weights: list[Tensor] = []

        def apply_attention(pair_index: int, hidden: Tensor) -> Tensor:
            attention = self.pairs[pair_index]
            assert isinstance(attention, CompoundAttention)
            states = hidden.float()
            keys, values, weights = attention.integrate_world_models(
                states, world_states[:, :, pair_index].float(), prior
            )
            pair_weights.append(weights)
            return _align_packed(attention, sequences, states, keys, values).to(hidden.dtype)

        hooks = {
            layer: partial(apply_attention, index)
            for index, layer in enumerate(self.metadata.reasoner_layers)
        }
        cached_output = None if reasoner_states is None else CachedLayerOutput(min(hooks), reasoner_states)
        hidden = reasoner.run(sequences, hooks, cached_output)
        return hidden, torch.stack(pair_weights).mean(0)

    def save(self, directory: Path) -> None:
        """Write the metadata and the weights to `directory`."""
        self.metadata.save(directory / METADATA_FILE)
        save_weights(self, directory)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the composer that `save` wrote to `directory`."""
        composer = cls(ComposerMetadata.load(directory / METADATA_FILE))
        load_weights(composer, directory)
        return composer


def _align_packed(
    attention: CompoundAttention,
    sequences: Sequence[TokenSequence],
    states: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Run `_align_padded` in batches, so that one long episode doesn't pad all the others to its length."""
    batches = list(split_padded(sequences, lambda sequence: (1, len(sequence.tokens)), _MAX_PADDED_POSITIONS))
    sizes = [sum(map(len, batch)) for batch in batches]
    parts = zip(batches, states.split(sizes), keys.split(sizes), values.split(sizes), strict=True)
    return torch.cat([_align_padded(attention, *part) for part in parts])


def _align_padded(
    attention: CompoundAttention,
    sequences: Sequence[TokenSequence],
    states: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Apply reasoning-level attention to packed tokens, as a padded batch with the cached keys and values."""
    sizes = [len(sequence) for sequence in sequences]

    def append_and_pad(name: str, packed: Tensor) -> Tensor:
        parts = zip(sequences, packed.split(sizes), strict=True)
        return pad_sequence(
            [sequence.append_cache((attention, name), part) for sequence, part in parts], batch_first=True
        )

    aligned = attention.align_with_reasoner(
        pad_sequence(list(states.split(sizes)), batch_first=True),
        append_and_pad("keys", keys),
        append_and_pad("values", values),
        starts=torch.tensor([sequence.start for sequence in sequences], device=states.device),
        lengths=torch.tensor([len(sequence.tokens) for sequence in sequences], device=states.device),
    )
    return torch.cat([row[:size] for row, size in zip(aligned, sizes, strict=True)])
