"""Predictions of one language world model, without the reasoner."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wormi_envs import Transcript
from wormi_ray.implanting.data.formatting import (
    END_OF_COMMAND,
    END_OF_OBSERVATION,
    EpisodeFormatter,
    encode_transcript,
    format_affordance_query,
)
from wormi_ray.implanting.decoding import UnconstrainedDecodingState, generate_tokens
from wormi_ray.implanting.world_models.providers import LocalWorldModels
from wormi_ray.lm.limits import TokenLimits, split_padded
from wormi_ray.lm.prefill import Prefill, advance_prefills
from wormi_ray.lm.scheduler import run_to_completion
from wormi_ray.lm.sequences import TokenSequence, select_last_states
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.utils.progress import run_generator

_MAX_ANSWER_TOKENS = 256


class WorldModelPredictor:
    """Queries the world model `name`. Observations are predicted in the short form of `transcript`."""

    def __init__(self, world_models: LocalWorldModels, name: str, transcript: type[Transcript]) -> None:
        self._name = name
        self._transcript = transcript
        self._runner = world_models.models[name]
        self._manifest = world_models.entries[name].manifest
        self._tokenizer = get_tokenizer(self._manifest.base_source)

    def next_observation(self, observations: Sequence[str], actions: Sequence[str], action: str) -> str:
        """Predict the observation after `action`, given an episode's `observations` and `actions` so far."""
        formatter = self._format_history(observations, actions)
        return self._answer_queries(formatter, [formatter.format_command(action)])[0].strip()

    def feasible_actions(self, observations: Sequence[str], actions: Sequence[str]) -> list[str]:
        """Predict the feasible commands after `observations` and `actions`, for the transcript's entities."""
        formatter = self._format_history(observations, actions)
        verbs = self._manifest.verbs
        answers = self._answer_queries(formatter, [format_affordance_query(verb) for verb in verbs])
        short_commands = [
            f"{verb} {argument.strip()}".strip()
            for verb, answer in zip(verbs, answers, strict=True)
            for argument in answer.split(END_OF_COMMAND)[:-1]
        ]
        return list(dict.fromkeys(map(formatter.transcript.expand, short_commands)))

    def _format_history(self, observations: Sequence[str], actions: Sequence[str]) -> EpisodeFormatter:
        request = DecisionRequest(observations, actions)
        request.check_string_lists("observations", "actions")
        formatter, _ = run_generator(
            encode_transcript(self._transcript, request, self._tokenizer, self._runner.context_length)
        )
        return formatter

    @torch.no_grad()
    def _answer_queries(self, formatter: EpisodeFormatter, queries: Sequence[str]) -> list[str]:
        limits = TokenLimits.for_device(self._runner.device)

        def forward(sequences: list[TokenSequence], _: list[Prefill]) -> Sequence[Tensor]:
            return select_last_states(self._runner.run(sequences), sequences).unbind()

        def run_chunks(prefills: list[Prefill]) -> list[Prefill]:
            return advance_prefills(self._runner, forward, prefills, limits)

        prefill = Prefill(self._tokenizer.encode_segments(formatter.segments), None, 0, self._name)
        (parent,) = run_to_completion([prefill.run(run_chunks)], limits)
        # Each query continues a separate copy of the episode's KV cache.
        batches = split_padded(queries, lambda _: (1, len(parent.tokens)), limits.padded_tokens)
        return [answer for batch in batches for answer in self._decode_answers(parent, batch)]

    def _decode_answers(self, parent: TokenSequence, queries: Sequence[str]) -> list[str]:
        prompts = [[*parent.tokens, *self._tokenizer.encode(query)] for query in queries]
        states = [
            UnconstrainedDecodingState(self._tokenizer, END_OF_OBSERVATION, _MAX_ANSWER_TOKENS)
            for _ in queries
        ]
        sequences = [parent] * len(queries)

        def forward(rows: Sequence[int]) -> Tensor:
            for row in rows:
                tokens = prompts[row] + states[row].tokens
                sequences[row] = TokenSequence(tokens, sequences[row], len(sequences[row].tokens), self._name)
            batch = [sequences[row] for row in rows]
            return select_last_states(self._runner.run(batch), batch)

        generate_tokens(states, forward, self._runner)
        return [state.text for state in states]
