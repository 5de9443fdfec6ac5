"""Initialization of the projection (equation 6) when the reasoner is not the world models' base model."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from wormi_ray.implanting.composer.dataset import ComposerSample
from wormi_ray.implanting.composer.model import Composer
from wormi_ray.lm.batch_layout import CachedLayerOutput
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.lm.tokenizer import get_tokenizer

_USED_TOKEN_WEIGHT = 100.0
_RIDGE_PENALTY = 1e-4


@torch.no_grad()
def initialize_projection(
    composer: Composer, base: ModelRunner, reasoner: ModelRunner, samples: Sequence[ComposerSample]
) -> None:
    """Set the last projection of `composer` so that `reasoner` initially has the world models' logits.

    Does nothing unless the last layers are joined. `samples` give the tokens in use and the output scale.
    """
    if composer.metadata.layers[-1] != (len(base.layers) - 1, len(reasoner.layers) - 1):
        return
    tokenizer = get_tokenizer(reasoner.source)
    used_tokens = {
        token for sample in samples for token in tokenizer.encode_segments(sample.episode.segments)
    }
    matrix = fit_projection(base, reasoner, used_tokens)
    states = torch.cat([next(iter(sample.world_states.values()))[:, -1] for sample in samples]).float()
    rms = (rms_norm(states, states.shape[-1:]) @ matrix.T).square().mean().sqrt()
    composer.get_parameter(f"pairs.{len(composer.pairs) - 1}.projection.weight").copy_(matrix / rms)


@torch.no_grad()
def fit_projection(base: ModelRunner, reasoner: ModelRunner, used_tokens: Collection[int]) -> Tensor:
    """Return the matrix [hidden_size, world_dim] that maps last-layer states of `base` to `reasoner`.

    It preserves the logits of the tokens in both vocabularies, by weighted least squares. `used_tokens`,
    which are ids of the reasoner, have a larger weight.
    """
    base_ids = get_tokenizer(base.source).get_vocabulary()
    reasoner_ids = get_tokenizer(reasoner.source).get_vocabulary()
    shared_tokens = sorted(base_ids.keys() & reasoner_ids.keys())
    weights = torch.tensor(
        [_USED_TOKEN_WEIGHT if reasoner_ids[token] in used_tokens else 1.0 for token in shared_tokens]
    )

    def compute_weighted_head(runner: ModelRunner, token_ids: dict[str, int]) -> Tensor:
        head = _compute_head_matrix(runner)[:, [token_ids[token] for token in shared_tokens]]
        # Centered, since softmax is invariant to a shift of the logits.
        return (head - (head @ weights / weights.sum())[:, None]) * weights.sqrt()

    base_head = compute_weighted_head(base, base_ids)
    reasoner_head = compute_weighted_head(reasoner, reasoner_ids)
    gram = (reasoner_head @ reasoner_head.T).double()
    gram += _RIDGE_PENALTY * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(gram, (reasoner_head @ base_head.T).double()).float()


def _compute_head_matrix(runner: ModelRunner) -> Tensor:
    """Return [hidden_size, vocabulary_size]: the logits of each basis vector, final norm included."""
    scale = math.sqrt(runner.hidden_size)
    basis = torch.eye(runner.hidden_size, device=runner.device, dtype=runner.dtype) * scale
    last_output = CachedLayerOutput(len(runner.layers) - 1, basis)
    hidden = runner.run([TokenSequence([0]) for _ in basis], cached_output=last_output)
    return runner.compute_logits(hidden).cpu() / scale
