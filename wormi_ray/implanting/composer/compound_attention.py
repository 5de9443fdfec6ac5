"""World-wise compound attention (equations 5 to 8), for one pair of layers."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention

from wormi_ray.implanting.config import Fusion

_INITIAL_RECENCY_SLOPE = 6.0
"""The initial logit penalty per position of distance, so that each position first attends to itself."""
_EPSILON = 1e-6
_MAX_LOGIT_COUNT = 2**24
"""The attention logits in memory at one time. Their total is quadratic in the length of an episode."""


def _normalize_rms(states: Tensor) -> Tensor:
    return rms_norm(states, states.shape[-1:])


def _create_identity_layer(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size, bias=False)
    nn.init.eye_(layer.weight)
    return layer


class CompoundAttention(nn.Module):
    """Projection, world-level and reasoning-level attention, initialized to a weighted mean of the states.

    No parameter depends on the number or identity of the world models, except in the paper's ablation
    `concat`, which takes up to `slot_count` of them. `is_same_model` means that the reasoner's states equal
    those of an untrained world model.
    """

    def __init__(
        self,
        world_dim: int,
        hidden_size: int,
        head_count: int,
        gain: float,
        fusion: Fusion = "attention",
        slot_count: int = 0,
        is_same_model: bool = False,
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.fusion = fusion
        self.is_same_model = is_same_model
        if fusion == "concat":
            self.merge = nn.Parameter(torch.eye(hidden_size).repeat(slot_count, 1) / slot_count)
        self.projection = _create_identity_layer(world_dim, hidden_size)
        self.world_query = nn.Linear(hidden_size, hidden_size, bias=False)
        self.world_key = nn.Linear(hidden_size, hidden_size, bias=False)
        self.query = nn.Linear(hidden_size, hidden_size, bias=False)
        self.key = nn.Linear(hidden_size, hidden_size, bias=False)
        self.value = _create_identity_layer(hidden_size, hidden_size)
        self.output = _create_identity_layer(hidden_size, hidden_size)
        self.log_recency = nn.Parameter(torch.full((head_count, 1, 1), math.log(_INITIAL_RECENCY_SLOPE)))
        self.gain = nn.Parameter(torch.tensor(gain))
        for layer in (self.world_query, self.query):
            nn.init.zeros_(layer.weight)

    def integrate_world_models(
        self, reasoner_states: Tensor, world_states: Tensor, prior: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply the projection (equation 6) and world-level attention (equation 7) at each position.

        Takes `reasoner_states` [tokens, hidden_size], `world_states` [tokens, K, world_dim] and `prior`
        [tokens, K], where 0 marks padding. Returns the keys and values of equation 8, [tokens, hidden_size],
        and the world models' weights [tokens, K].
        """
        mask = prior > 0
        model_count = mask.sum(1, keepdim=True)
        projected = self.projection(_normalize_rms(world_states)) * mask[..., None]  # equation 6
        if self.fusion == "attention":  # equation 7
            query = self.world_query(_normalize_rms(reasoner_states))
            keys = self.world_key(projected)
            logits = torch.einsum("td,tkd->tk", query, keys) / math.sqrt(query.shape[-1])
            weights = (
                logits + prior.log() + self._compute_log_novelty(reasoner_states, world_states)
            ).softmax(-1)
            integrated = torch.einsum("tk,tkd->td", weights, projected)
        elif self.fusion == "add":
            integrated = projected.sum(1)
            weights = mask / model_count
        else:
            concatenated = projected.flatten(1)
            integrated = pad(concatenated, (0, len(self.merge) - concatenated.shape[1])) @ self.merge
            weights = mask / model_count
        mean = projected.sum(1) / model_count  # equation 8 uses the sum, whose norm grows with K
        return self.key(mean), self.value(integrated), weights

    def _compute_log_novelty(self, reasoner_states: Tensor, world_states: Tensor) -> Tensor | float:
        """Return a logit bias [tokens, K] against states that equal the reasoner's, which add nothing."""
        if not self.is_same_model:
            return 0.0
        difference = _normalize_rms(world_states) - _normalize_rms(reasoner_states)[:, None]
        return difference.square().mean(-1).add(_EPSILON).log()

    def align_with_reasoner(
        self, reasoner_states: Tensor, keys: Tensor, values: Tensor, starts: Tensor, lengths: Tensor
    ) -> Tensor:
        """Apply causal reasoning-level attention (equation 8) and add it to `reasoner_states` (equation 5).

        `reasoner_states` and the result are [episodes, new_positions, hidden_size]. `keys` and `values` are
        [episodes, all_positions, hidden_size]. An episode's new positions begin at `starts` [episodes], and
        its padding at `lengths` [episodes].
        """
        key_positions = torch.arange(keys.shape[1], device=keys.device)
        query_positions = starts[:, None] + key_positions[: reasoner_states.shape[1]]
        query = self.query(_normalize_rms(reasoner_states))
        query, keys, values = (
            tensor.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for tensor in (query, keys, values)
        )

        def attend_chunk(query_chunk: Tensor, positions: Tensor) -> Tensor:
            distance = (positions[:, :, None] - key_positions)[:, None]  # [episodes, 1, chunk, all_positions]
            is_masked = (distance < 0) | (key_positions >= lengths[:, None])[:, None, None]
            bias = (-self.log_recency.exp() * distance).masked_fill(is_masked, -math.inf)
            return scaled_dot_product_attention(query_chunk, keys, values, attn_mask=bias)

        chunk_size = max(_MAX_LOGIT_COUNT // keys.shape[:3].numel(), 1)
        chunks = map(
            attend_chunk, query.split(chunk_size, 2), query_positions.split(chunk_size, 1), strict=True
        )
        attended = torch.cat(list(chunks), 2).transpose(1, 2).flatten(2)
        rms = reasoner_states.square().mean(-1, keepdim=True).add(1e-12).sqrt()
        return reasoner_states + self.gain * rms * self.output(attended)
