"""The composer's training samples: episodes with the hidden states of the frozen models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

from torch import Tensor

from wormi_ray.implanting.composer.token_alignment import TokenAligner
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.world_models.providers import HiddenStateProvider, HiddenStateRequest
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence, split_states
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.utils.progress import ProgressGenerator

_EPISODE_BATCH_SIZE = 4


@dataclass(frozen=True)
class ComposerSample:
    """An episode with the frozen models' states at each of the reasoner's tokens, computed once."""

    episode: FormattedEpisode
    reasoner_states: Tensor  # [tokens, hidden_size], at the first joined layer
    world_states: Mapping[str, Tensor]  # [tokens, layer_pairs, world_dim], by world model name


def compute_world_states(
    provider: HiddenStateProvider,
    name: str,
    episodes: Sequence[FormattedEpisode],
    aligner: TokenAligner,
    layers: Sequence[int],
) -> ProgressGenerator[list[Tensor]]:
    """Return the states [tokens, layers, world_dim] of the world model `name`. Yields episode counts."""
    states = []
    for batch in batched(episodes, _EPISODE_BATCH_SIZE, strict=False):
        requests = [
            HiddenStateRequest(name, *aligner.align(episode.segments, (), start=0)) for episode in batch
        ]
        states += [state.cpu() for state in provider.compute_hidden_states(requests, layers)]
        yield len(batch)
    return states


def compute_reasoner_states(
    reasoner: ModelRunner, episodes: Sequence[FormattedEpisode], layer: int
) -> ProgressGenerator[list[Tensor]]:
    """Return the output [tokens, hidden_size] of `layer` for each of `episodes`. Yields episode counts."""
    states = []
    tokenizer = get_tokenizer(reasoner.source)
    for batch in batched(episodes, _EPISODE_BATCH_SIZE, strict=False):
        sequences = [TokenSequence(tokenizer.encode_segments(episode.segments)) for episode in batch]
        packed = reasoner.compute_hidden_states(sequences, [layer])[:, 0].cpu()
        states += [state.clone() for state in split_states(packed, sequences)]
        yield len(batch)
    return states
