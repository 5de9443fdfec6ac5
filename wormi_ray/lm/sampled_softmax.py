"""Sampled softmax. A game uses a few hundred tokens, and the other logits are a quarter of the compute."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from wormi_ray.lm.model_runner import ModelRunner

_UPDATE_INTERVAL_STEPS = 3
_POSITIONS_PER_UPDATE = 24
_MOVING_AVERAGE_RATE = 0.15


@dataclass(frozen=True)
class VocabularySample:
    """The subset of the vocabulary over which one training step computes its softmax."""

    tokens: Tensor  # [sample_size]
    log_weights: Tensor  # [sample_size], the log of the number of tokens that each one represents
    token_to_column: Tensor  # [vocabulary_size], the index in `tokens`, or -1


class VocabularySampler:
    """Selects all past targets and the model's most probable tokens, and samples uniformly from the rest."""

    def __init__(self, vocabulary_size: int, sample_size: int, seed: int) -> None:
        self._is_target = torch.zeros(vocabulary_size, dtype=torch.bool)
        # The initial ties select the lowest token ids, which are the most frequent.
        self._mean_probabilities = torch.zeros(vocabulary_size)
        self._sample_size = sample_size
        self._step_counter = itertools.count()
        self._generator = torch.Generator().manual_seed(seed)

    @torch.no_grad()
    def update_probabilities(self, hidden_states: Tensor, runner: ModelRunner) -> None:
        """Update the mean token probabilities from a step's `hidden_states` [token_count, hidden_size].

        Without this, a probable token that is rarely sampled would get almost no gradient to lower it.
        """
        if next(self._step_counter) % _UPDATE_INTERVAL_STEPS:
            return
        rows = torch.randperm(len(hidden_states), generator=self._generator)[:_POSITIONS_PER_UPDATE]
        logits = runner.compute_logits(hidden_states[rows])
        self._mean_probabilities.lerp_(logits.softmax(-1).mean(0).cpu(), _MOVING_AVERAGE_RATE)

    def sample_tokens(self, targets: Iterable[int], device: torch.device) -> VocabularySample:
        """Return a sample on `device` that includes the token ids `targets`."""
        self._is_target[list(targets)] = True
        ranked_tokens = (self._is_target + self._mean_probabilities).argsort(descending=True, stable=True)
        random_count = self._sample_size // 4
        top_count = max(self._sample_size - random_count, int(self._is_target.sum()))
        remaining_tokens = ranked_tokens[top_count:]
        random_indices = torch.randperm(len(remaining_tokens), generator=self._generator)[:random_count]
        tokens = torch.cat([ranked_tokens[:top_count], remaining_tokens[random_indices]])
        log_weights = torch.zeros(len(tokens))
        log_weights[top_count:] = math.log(max(len(remaining_tokens) / random_count, 1))
        token_to_column = torch.full_like(ranked_tokens, -1)
        token_to_column[tokens] = torch.arange(len(tokens))
        return VocabularySample(tokens.to(device), log_weights.to(device), token_to_column.to(device))
