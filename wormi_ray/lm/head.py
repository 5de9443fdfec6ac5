"""The output head of a causal LM, for any subset of its vocabulary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from wormi_ray.lm.cpu_kernels import count_padding_rows


@dataclass
class Head:
    """Computes `cap * tanh(scale * layer(hidden) / cap)`, or `scale * layer(hidden)` if `cap` is infinite."""

    layer: Any
    vocabulary_size: int
    scale: float
    cap: float

    def compute_logits(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Map `hidden_states` [token_count, hidden_size] to fp32 logits [token_count, vocabulary_size].

        With `token_ids`, only those columns are computed.
        """
        hidden_states = hidden_states.to(self.layer.weight.dtype)
        row_count = len(hidden_states)
        padding_count = count_padding_rows(row_count, hidden_states.device, hidden_states.dtype)
        padded_states = nn.functional.pad(hidden_states, (0, 0, 0, padding_count))
        weight, bias = (
            parameter if parameter is None or token_ids is None else parameter.index_select(0, token_ids)
            for parameter in (self.layer.weight, self.layer.bias)
        )
        column_count = self.vocabulary_size if token_ids is None else len(token_ids)
        return self.rescale(
            nn.functional.linear(padded_states, weight, bias)[:row_count, :column_count].float()
        )

    def compute_logits_on_cpu(self, hidden_states: Tensor, token_ids: Sequence[int]) -> Tensor:
        """Map `hidden_states` [hidden_size] to the logits of `token_ids`, reading only their weights."""
        weight, bias = self._cpu_parameters
        logits = weight[list(token_ids)].float() @ hidden_states.cpu().float()
        return self.rescale(logits if bias is None else logits + bias[list(token_ids)])

    def rescale(self, outputs: Tensor) -> Tensor:
        """Apply `scale` and `cap` to the linear layer's `outputs`."""
        scaled = outputs if self.scale == 1 else outputs * self.scale
        return scaled if math.isinf(self.cap) else (scaled / self.cap).tanh() * self.cap

    @cached_property
    def _cpu_parameters(self) -> tuple[Tensor, Tensor | None]:
        """Copy the weight and bias once, so that constrained decoding doesn't synchronize with the GPU."""
        return self.layer.weight.cpu(), None if self.layer.bias is None else self.layer.bias.cpu()
