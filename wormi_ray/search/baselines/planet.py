"""PlaNet (Hafner et al., 2019) on a memory's latents: a recurrent state-space model and its CEM planner."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from wormi_ray.data.actions import Actions, get_action
from wormi_ray.knn.latents import Latents
from wormi_ray.search.config import CemConfig, PlaNetConfig
from wormi_ray.search.memory import Memory
from wormi_ray.search.metadata import PLANET_FILE, PlaNetMetadata
from wormi_ray.torch_utils.training import check_finite, load_weights
from wormi_ray.utils.progress import ProgressGenerator

_FREE_NATS = 3.0

Belief = tuple[Tensor, Tensor]
"""The deterministic state [batch, hidden_size], and the stochastic state [batch, state_size]."""


def _build_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.ELU(), nn.Linear(hidden_size, output_size))


def _build_normal(parameters: Tensor) -> Normal:
    mean, raw_std = parameters.chunk(2, dim=-1)
    return Normal(mean, nn.functional.softplus(raw_std) + 0.1, validate_args=False)


class PlaNet(nn.Module):
    """A recurrent state-space model with observation and reward heads, trained on one memory."""

    def __init__(self, memory: Memory, config: PlaNetConfig) -> None:
        super().__init__()
        self._memory = memory
        self._config = config
        self._action_encoder = memory.action_encoder
        hidden_size = config.hidden
        state_size = config.state
        sample = self._flatten_latents(memory.latents[:: len(memory) // 4096 + 1])
        # One scale for all dimensions, so that the loss preserves the encoder's geometry.
        self.centre = nn.Buffer(sample.mean(0))
        self.scale = nn.Buffer(sample.var(0, correction=0).mean().sqrt() + 1e-6)
        self.mix = nn.Sequential(
            nn.Linear(state_size + self._action_encoder.action_dim, hidden_size), nn.ELU()
        )
        self.recur = nn.GRUCell(hidden_size, hidden_size)
        self.prior = _build_mlp(hidden_size, hidden_size, 2 * state_size)
        self.embed = nn.Linear(len(self.centre), hidden_size)
        self.recall = nn.Linear(hidden_size, hidden_size, bias=False)
        self.posterior = nn.Sequential(nn.ELU(), nn.Linear(hidden_size, 2 * state_size))
        self.observation = _build_mlp(hidden_size + state_size, 2 * hidden_size, len(self.centre))
        self.reward = _build_mlp(hidden_size + state_size, hidden_size, 1)

    @classmethod
    def load(cls, directory: Path, memory: Memory, device: torch.device | str) -> Self:
        """Load the model in `directory`, which was trained on `memory`, onto `device`."""
        model = cls(memory, PlaNetMetadata.load(directory / PLANET_FILE).settings)
        load_weights(model, directory)
        return model.to(device)

    def fit(self, rng: np.random.Generator) -> ProgressGenerator[list[dict[str, float]]]:
        """Train on sequences of the memory sampled with `rng`, and return each step's losses."""
        memory = self._memory
        config = self._config
        loss_history = []
        length = min(config.length, int(memory.steps_left.max()) + 1)
        valid_starts = np.flatnonzero(memory.steps_left)
        rewards = memory.arrays["reward"]
        reward_scale = np.median(np.abs(rewards[rewards != 0])) if rewards.any() else 1
        optimizer = torch.optim.Adam(self.parameters(), config.learning_rate, eps=1e-4, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.steps)
        for _ in range(config.steps):
            starts = rng.choice(valid_starts, config.batch_size)[:, None]
            rows = starts + np.minimum(np.arange(length), memory.steps_left[starts])
            targets = self._standardize_latents(memory.latents[rows])
            hidden, states, posterior = self._filter_sequence(
                targets, memory.action[rows[:, :-1]], sample=True
            )
            beliefs = torch.cat([hidden, states], -1)
            target_rewards = self._to_tensor(rewards[rows[:, :-1]] / reward_scale)
            error = (self.observation(beliefs) - targets).square().sum(-1) / 2
            divergence = (
                kl_divergence(posterior, _build_normal(self.prior(hidden))).sum(-1).clamp(min=_FREE_NATS)
            )
            # The first step has no past to be predicted from, and an episode's last row repeats as padding.
            mask = self._to_tensor(np.diff(rows)).bool()
            losses = {
                "reconstruction": torch.cat([error[:, 0], error[:, 1:][mask]]).mean(),
                "divergence": config.beta * divergence[:, 1:][mask].mean(),
                "reward": nn.functional.huber_loss(
                    self.reward(beliefs[:, 1:])[mask][:, 0], target_rewards[mask]
                ),
            }
            loss = torch.stack(list(losses.values())).sum()
            check_finite(loss)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1000, foreach=True)
            optimizer.step()
            scheduler.step()
            loss_history.append({name: round(value.item(), 4) for name, value in losses.items()})
            yield 1
        return loss_history

    @torch.inference_mode()
    def predict_latents(self, context: Latents, past_actions: Actions, actions: Actions) -> Latents:
        """Predict the latent after each of `actions` [queries, horizon].

        `context` is [queries, frames, latent_dim], and `past_actions` are the actions between those frames.
        """
        belief = self._infer_belief(context, past_actions)
        beliefs = self._unroll_prior(belief, self._to_tensor(self._action_encoder.encode(actions)))
        vectors = (self.observation(beliefs) * self.scale + self.centre).cpu().numpy()
        latent_dim = self._memory.latent_dim
        return Latents(
            vectors[..., :latent_dim], None if context.std is None else np.exp(vectors[..., latent_dim:])
        )

    @torch.inference_mode()
    def plan_actions(
        self, context: Latents, past_actions: Actions, horizon: int, cem: CemConfig
    ) -> list[Any]:
        """Plan `horizon` actions after `context` [frames, latent_dim] by the cross-entropy method.

        Sampling is seeded, so that plans are reproducible.
        """
        hidden, state = self._infer_belief(context[None, -len(past_actions) - 1 :], past_actions[None])
        belief = hidden.expand(cem.candidates, -1), state.expand(cem.candidates, -1)
        rng = np.random.default_rng(0)
        action_encoder = self._action_encoder
        mean = np.zeros((horizon, action_encoder.action_dim))
        std = np.ones_like(mean)
        for _ in range(cem.iterations):
            samples = rng.normal(mean, std, (cem.candidates, *mean.shape))
            candidates = self._to_tensor(action_encoder.encode(action_encoder.decode(samples)))
            returns = self.reward(self._unroll_prior(belief, candidates)).sum((1, 2)).cpu().numpy()
            elites = samples[np.argsort(-returns)[: cem.elites]]
            mean = elites.mean(0)
            std = elites.std(0)
        actions = action_encoder.decode(mean)
        return [get_action(actions, step) for step in range(horizon)]

    def _filter_sequence(
        self, observations: Tensor, actions: Actions, sample: bool
    ) -> tuple[Tensor, Tensor, Normal]:
        """Return both states and the posterior at each frame of `observations` [batch, frames, features]."""
        action_vectors = self._to_tensor(self._action_encoder.encode(actions))
        steps: list[tuple[Tensor, Tensor, Tensor]] = []
        hidden = observations.new_zeros(len(observations), self._config.hidden)
        for step, embedding in enumerate(self.embed(observations).unbind(1)):
            if steps:
                hidden = self._advance_hidden((hidden, steps[-1][1]), action_vectors[:, step - 1])
            parameters = self.posterior(embedding + self.recall(hidden))
            state = _build_normal(parameters).rsample() if sample else _build_normal(parameters).mean
            steps.append((hidden, state, parameters))
        hiddens, states, posteriors = (torch.stack(tensors, 1) for tensors in zip(*steps, strict=True))
        return hiddens, states, _build_normal(posteriors)

    def _infer_belief(self, context: Latents, past_actions: Actions) -> Belief:
        hidden, state, _ = self._filter_sequence(
            self._standardize_latents(context), past_actions, sample=False
        )
        return hidden[:, -1], state[:, -1]

    def _advance_hidden(self, belief: Belief, action: Tensor) -> Tensor:
        return self.recur(self.mix(torch.cat([belief[1], action], -1)), belief[0])

    def _unroll_prior(self, belief: Belief, actions: Tensor) -> Tensor:
        """Follow the prior's mean along `actions`, and return [batch, horizon, hidden_size + state_size]."""
        beliefs = []
        for action in actions.unbind(1):
            hidden = self._advance_hidden(belief, action)
            belief = hidden, _build_normal(self.prior(hidden)).mean
            beliefs.append(torch.cat(belief, -1))
        return torch.stack(beliefs, 1)

    def _standardize_latents(self, latents: Latents) -> Tensor:
        return (self._flatten_latents(latents).to(self.centre.device) - self.centre) / self.scale

    def _to_tensor(self, array: Any) -> Tensor:
        return self.centre.new_tensor(array)

    @staticmethod
    def _flatten_latents(latents: Latents) -> Tensor:
        parts = [latents.mean] if latents.std is None else [latents.mean, np.log(latents.std)]
        return torch.tensor(np.concatenate(parts, -1), dtype=torch.float32)
