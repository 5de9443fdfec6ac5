"""The composed policy: at each step, retrieve K world models, implant them, and decode a command."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from wormi_envs import Transcript
from wormi_ray.implanting.composer.model import Composer
from wormi_ray.implanting.composer.token_alignment import TokenAligner
from wormi_ray.implanting.config import DecodingConfig
from wormi_ray.implanting.decoding import get_command
from wormi_ray.implanting.retrieval import RetrievalResult, StepRetriever
from wormi_ray.implanting.text_agent import RequestState, TextAgent
from wormi_ray.implanting.world_models.predictor import WorldModelPredictor
from wormi_ray.implanting.world_models.providers import (
    ChunkedStateProvider,
    HiddenStateRequest,
    LocalWorldModels,
)
from wormi_ray.lm.kv_cache import KVCache
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.prefill import Prefill, advance_prefills
from wormi_ray.lm.scheduler import Call, RequestCoroutine
from wormi_ray.lm.sequences import TokenSequence, count_shared_prefix, select_last_states
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.rollout.agent import DEFAULT_CACHED_EPISODE_COUNT, Decision, Policy, RetrievedWorldModel
from wormi_ray.utils.errors import BadInput


class _ComposerInputs(NamedTuple):
    """The composer's inputs at the uncached positions of a transcript, which are its last ones."""

    world_states: Tensor  # [tokens, K, layer_pairs, world_dim]
    prior: Tensor  # [tokens, K]
    reasoner_states: Tensor | None  # [tokens, hidden_size], at the first joined layer


class ComposedAgent(TextAgent):
    """A frozen reasoner in which the world models retrieved at each step are implanted."""

    def __init__(
        self,
        reasoner: ModelRunner,
        composer: Composer,
        world_models: ChunkedStateProvider,
        retriever: StepRetriever,
        transcript: type[Transcript],
        decoding: DecodingConfig,
        max_cached_episodes: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> None:
        tokenizer = get_tokenizer(reasoner.source)
        super().__init__(reasoner, tokenizer, KVCache(max_cached_episodes), transcript, decoding)
        self._composer = composer
        self._world_models = world_models
        self._retriever = retriever
        self._aligner = TokenAligner(tokenizer, get_tokenizer(composer.metadata.base_source))
        # A reasoner that is the adapters' base model runs in their batch, up to its first joined layer.
        self._shares_base = isinstance(world_models, LocalWorldModels) and world_models.base is reasoner
        # For each cached sequence, the world models that were retrieved at each position.
        self._retrievals: WeakKeyDictionary[TokenSequence, list[RetrievalResult]] = WeakKeyDictionary()

    def policy(self, exclude: Sequence[str] = ()) -> Policy:
        """Return a policy for one episode that never retrieves the world models named in `exclude`."""
        return Policy(self, exclude)

    def world_model(self, name: str) -> WorldModelPredictor:
        """Return a predictor that queries the world model `name` without the reasoner."""
        assert isinstance(self._world_models, LocalWorldModels), "actors provide only hidden states"
        if name not in self._world_models.entries:
            raise BadInput(
                f"no world model is named {name}: expected one of {', '.join(self._world_models.entries)}"
            )
        return WorldModelPredictor(self._world_models, name, self._transcript)

    def _decode(self, state: RequestState) -> RequestCoroutine[Decision]:
        transcript_retrievals = yield from self._retrieve_per_token(state)
        latest = transcript_retrievals[-1]
        sequence = self._cache.get(state.cache_key)
        step_weights: list[Tensor] = []
        while not step_weights or not state.decoding.is_done:
            retrievals = transcript_retrievals + [latest] * len(state.decoding.tokens)
            prefill = yield from self._prepare_prefill(state, retrievals, sequence)
            sequence = yield from prefill.run(self._compose_chunks)
            self._retrievals[sequence] = retrievals
            self._cache.put(state.cache_key, sequence)
            self._cache.evict(self.limits.cache_tokens)
            hidden, weights = prefill.output
            step_weights.append(weights[: len(latest.names)])
            yield from self._decode_next_token(state.decoding, hidden)
        attention = dict(zip(latest.names, torch.stack(step_weights).mean(0).tolist(), strict=True))
        retrieved = [
            RetrievedWorldModel(name, distance, attention[name])
            for name, distance in latest.distances.items()
        ]
        return Decision(get_command(state.decoding, state.formatter), retrieved)

    def _retrieve_per_token(self, state: RequestState) -> RequestCoroutine[list[RetrievalResult]]:
        """Return, for each token of the transcript, the world models retrieved at its step."""
        observations = state.request.observations
        exclude = frozenset(state.request.exclude)
        by_step = []
        for observation in observations:
            by_step.append(
                (yield from self._retriever.retrieve_in_steps(observations[0], observation, exclude))
            )
        by_token = by_step[:1]
        for index, segment in enumerate(state.formatter.segments):
            by_token += [by_step[index // 2]] * len(self._tokenizer.encode(segment))
        return by_token

    def _prepare_prefill(
        self, state: RequestState, retrievals: list[RetrievalResult], cached: TokenSequence | None
    ) -> RequestCoroutine[Prefill]:
        """Run the world models at the positions of the transcript and command that are not in `cached`."""
        tokens = state.tokens + state.decoding.tokens
        self._check_context_length(len(tokens))
        start = 0
        if cached is not None:
            same_retrieval_count = count_shared_prefix(self._retrievals[cached], retrievals)
            start = min(count_shared_prefix(cached.tokens, tokens), same_retrieval_count, len(tokens) - 1)
        inputs = yield from self._compute_composer_inputs(state, retrievals[start:], start)
        return Prefill(tokens, cached, start, inputs=inputs)

    def _compute_composer_inputs(
        self, state: RequestState, retrievals: list[RetrievalResult], start: int
    ) -> RequestCoroutine[_ComposerInputs]:
        """Return the composer's inputs from position `start` on, where `retrievals` begins."""
        tokens, positions = yield from self._aligner.align_in_steps(
            state.formatter.segments, state.decoding.tokens, start
        )
        sorted_rows = sorted(range(len(positions)), key=lambda row: positions[row].prefix_length)
        rows_by_name: dict[str | None, list[int]] = {}
        for row in sorted_rows:
            for name in retrievals[row].names:
                rows_by_name.setdefault(name, []).append(row)
        if self._shares_base:
            rows_by_name[None] = sorted_rows
        # The world models that decoding needs again come last, so that they are the last to be evicted.
        names = sorted(rows_by_name, key=lambda name: rows_by_name[name][-1])
        states = yield from self._compute_world_states(
            [
                HiddenStateRequest(
                    name, tokens, [positions[row] for row in rows_by_name[name]], state.cache_key
                )
                for name in names
            ]
        )
        reasoner_states = states.pop(None)[:, -1] if self._shares_base else None
        rows = [row for name in states for row in rows_by_name[name]]
        slots = [retrievals[row].names.index(str(name)) for name in states for row in rows_by_name[name]]
        packed = torch.cat(list(states.values()))[:, : len(self._composer.metadata.layers)]
        world_states = packed.new_zeros(len(positions), max(slots) + 1, *packed.shape[1:])
        world_states[rows, slots] = packed
        prior = torch.tensor([retrieval.priors for retrieval in retrievals])
        return _ComposerInputs(world_states, prior, reasoner_states)

    def _compute_world_states(
        self, requests: list[HiddenStateRequest]
    ) -> RequestCoroutine[dict[str | None, Tensor]]:
        """Return the states [positions, layers, world_dim] of `requests`, by world model name."""
        chunks: dict[str | None, list[Tensor]] = {request.name: [] for request in requests}
        while requests:
            results = yield Call(self._compute_world_chunks, requests)
            unfinished = []
            for request, states in zip(requests, results, strict=True):
                if len(states):
                    chunks[request.name].append(states)
                if len(states) < len(request.positions):
                    unfinished.append(replace(request, positions=request.positions[len(states) :]))
            requests = unfinished
        return {name: torch.cat(states) for name, states in chunks.items()}

    def _compute_world_chunks(self, groups: list[list[HiddenStateRequest]]) -> list[list[Tensor]]:
        """Run one forward pass of the world models over the requests of all `groups`."""
        metadata = self._composer.metadata
        layers = metadata.world_layers + (metadata.reasoner_layers[:1] if self._shares_base else [])
        requests = [request for group in groups for request in group]
        states = iter(
            self._world_models.compute_chunk(
                requests, layers, self.limits, self._retriever.k, self._active_episodes
            )
        )
        return [list(islice(states, len(group))) for group in groups]

    def _compose_chunks(self, prefills: list[Prefill]) -> list[Prefill]:
        return advance_prefills(self._runner, self._run_composer, prefills, self.limits)

    def _run_composer(
        self, sequences: list[TokenSequence], prefills: list[Prefill]
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each sequence's last final state [hidden_size], and the world models' weights there [K]."""
        slot_count = max(prefill.inputs.prior.shape[1] for prefill in prefills)
        world_states = []
        priors = []
        reasoner_states = []
        for sequence, prefill in zip(sequences, prefills, strict=True):
            inputs: _ComposerInputs = prefill.inputs
            first_row = sequence.start - (len(prefill.tokens) - len(inputs.prior))
            rows = slice(first_row, first_row + len(sequence))
            padding = slot_count - inputs.prior.shape[1]
            world_states.append(pad(inputs.world_states[rows], (0, 0, 0, 0, 0, padding)))
            priors.append(pad(inputs.prior[rows], (0, padding)))
            if inputs.reasoner_states is not None:
                reasoner_states.append(inputs.reasoner_states[rows])
        hidden, weights = self._composer(
            self._runner,
            sequences,
            torch.cat(world_states).to(self._runner.device),
            torch.cat(priors).to(self._runner.device),
            torch.cat(reasoner_states) if reasoner_states else None,
        )
        last_states = select_last_states(hidden, sequences).cpu()
        last_weights = select_last_states(weights, sequences).cpu()
        return list(zip(last_states, last_weights, strict=True))
