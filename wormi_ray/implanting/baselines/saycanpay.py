"""SayCanPay (Hazra et al., 2024): an LM proposes commands, and a trained model estimates their payoffs.

As in WorMI's comparison, Can is the environment's list of admissible commands.
"""

import random
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid, normalize

from wormi_ray.implanting.baselines.cached_runner import CachedModelRunner
from wormi_ray.implanting.baselines.single_model import SingleModelAgent
from wormi_ray.implanting.data.formatting import END_OF_COMMAND
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.decoding import TrieDecodingState
from wormi_ray.implanting.text_agent import RequestState
from wormi_ray.lm.limits import TokenLimits
from wormi_ray.lm.scheduler import Call, RequestCoroutine, run_to_completion
from wormi_ray.rollout.agent import Decision
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator

Beam = list[tuple[TrieDecodingState, float]]
"""Complete or partial commands, each with its log-probability."""
_NEGATIVE_SAMPLE_COUNT = 3
_WEIGHT_DECAY = 1e-4
_MAX_LOGIT_ROWS = 512


class PayoffHead(nn.Module):
    """Pay: logistic regression on a command's last state and log-probability under the fine-tuned model."""

    def __init__(self, model: CachedModelRunner) -> None:
        super().__init__()
        self.model = model
        self.head = nn.Linear(model.runner.hidden_size + 1, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, features: Tensor) -> Tensor:
        """Return the payoff logits [commands] of `features` [commands, hidden_size + 1]."""
        return self.head(features)[:, 0]

    def compute_features(
        self, cache_key: Hashable, segments: Sequence[str], commands: Sequence[str], limits: TokenLimits
    ) -> RequestCoroutine[Tensor]:
        """Return [commands, hidden_size + 1] for formatted `commands` after an episode's `segments`."""
        tokenizer = self.model.tokenizer
        parent, parent_state = yield from self.model.run_prefill(
            cache_key, tokenizer.encode_segments(segments), limits
        )
        suffixes = [tokenizer.encode(command) for command in commands]
        branch_states = yield from self.model.run_branches(parent, suffixes, limits)
        preceding_states = torch.cat(
            [part for states in branch_states for part in (parent_state[None], states[:-1])]
        )
        targets = torch.tensor([token for suffix in suffixes for token in suffix])
        losses = yield Call(self._compute_losses, (preceding_states, targets))
        log_probabilities = torch.stack([-part.sum() for part in losses.split(list(map(len, suffixes)))])
        last_states = normalize(torch.stack([states[-1] for states in branch_states]).float())
        return torch.cat([last_states, log_probabilities[:, None]], dim=1)

    def _compute_losses(self, requests: list[tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
        """Return each request's cross-entropy [tokens], from its states [tokens, hidden_size] and targets."""
        runner = self.model.runner
        states, targets = (torch.cat(part).to(runner.device) for part in zip(*requests, strict=True))
        batches = zip(states.split(_MAX_LOGIT_ROWS), targets.split(_MAX_LOGIT_ROWS), strict=True)
        losses = [
            cross_entropy(runner.compute_logits(hidden), labels, reduction="none")
            for hidden, labels in batches
        ]
        return torch.cat(losses).cpu().split([len(labels) for _, labels in requests])

    def fit(
        self, episodes: Sequence[FormattedEpisode], discount: float, rng: random.Random
    ) -> ProgressGenerator[None]:
        """Fit the head to `episodes`, and yield 1 per episode.

        The target of an expert command is `discount ** remaining_steps`. That of the other feasible commands,
        which are sampled with `rng`, is 0.
        """
        feature_batches: list[Tensor] = []
        payoffs = []
        limits = TokenLimits.for_device(self.model.runner.device)
        for index, episode in enumerate(episodes):
            for step in (step for step, is_expert in enumerate(episode.is_expert_action) if is_expert):
                positive = episode.segments[2 * step + 1]
                feasible_commands = {
                    f"{verb} {argument}".strip() + END_OF_COMMAND
                    for verb, arguments in episode.affordances[step].items()
                    for argument in arguments
                }
                alternatives = sorted(feasible_commands - {positive})
                negatives = rng.sample(alternatives, min(_NEGATIVE_SAMPLE_COUNT, len(alternatives)))
                history = episode.segments[: 2 * step + 1]
                coroutine = self.compute_features(index, history, [positive, *negatives], limits)
                with torch.no_grad():
                    feature_batches += run_to_completion([coroutine], limits)
                payoffs += [discount ** (len(episode.is_expert_action) - 1 - step), *[0.0] * len(negatives)]
            yield 1
        features = torch.cat(feature_batches)
        optimizer = torch.optim.LBFGS(self.parameters(), max_iter=200, line_search_fn="strong_wolfe")

        def compute_loss() -> Any:
            optimizer.zero_grad()
            loss = binary_cross_entropy_with_logits(self(features), torch.tensor(payoffs))
            (loss := loss + _WEIGHT_DECAY * self.head.weight.square().sum()).backward()
            return loss

        optimizer.step(compute_loss)


class SayCanPayAgent(SingleModelAgent):
    """Chooses the command with the largest product of Say's probability and Pay's payoff."""

    def __init__(self, payoff_head: PayoffHead, beam_width: int, *say_args: Any) -> None:
        """Create the agent. `say_args` are the arguments of `SingleModelAgent`."""
        super().__init__(*say_args)
        self._payoff_head = payoff_head
        self._beam_width = beam_width

    def _decode(self, state: RequestState) -> RequestCoroutine[Decision]:
        # Otherwise new episodes with shorter beam searches would evict this one.
        self._payoff_head.model.cache.touch(state.cache_key)
        beam = yield from self._run_beam_search(state)
        commands = [state.formatter.format_command(decoding.text) for decoding, _ in beam]
        features = yield from self._payoff_head.compute_features(
            state.cache_key, state.formatter.segments, commands, self.limits
        )
        scores = logsigmoid(self._payoff_head(features)) + torch.tensor([score for _, score in beam])
        return Decision(beam[int(scores.argmax())][0].text)

    def _run_beam_search(self, state: RequestState) -> RequestCoroutine[Beam]:
        """Return the most probable admissible commands. This is Say."""
        if not isinstance(state.decoding, TrieDecodingState):
            raise BadInput("SayCanPay needs the admissible commands, and decoding.constrained set to true")
        prefix = state.decoding.tokens
        self._check_context_length(len(state.tokens) + len(prefix))
        parent, parent_state = yield from self._model.run_prefill(
            state.cache_key, state.tokens + prefix, self.limits
        )
        beam: Beam = [(state.decoding, 0.0)]
        last_states = [parent_state]
        while unfinished := [hypothesis for hypothesis in beam if not hypothesis[0].is_done]:
            beam = [hypothesis for hypothesis in beam if hypothesis[0].is_done]
            for (decoding, score), hidden in zip(unfinished, last_states, strict=True):
                allowed_tokens, logits = decoding.compute_branch_logits(hidden, self._runner)
                for token, token_score in zip(allowed_tokens, logits.log_softmax(-1).tolist(), strict=True):
                    beam.append((decoding.create_child(token), score + token_score))
                    yield len(allowed_tokens)  # a lower bound on the commands that `create_child` scans
            beam = sorted(beam, key=lambda hypothesis: -hypothesis[1])[: self._beam_width]
            if suffixes := [decoding.tokens[len(prefix) :] for decoding, _ in beam if not decoding.is_done]:
                branch_states = yield from self._model.run_branches(parent, suffixes, self.limits)
                last_states = [states[-1] for states in branch_states]
        return beam
