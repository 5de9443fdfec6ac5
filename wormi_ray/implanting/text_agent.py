"""The base class of the composed agent and the baselines, which tokenizes, admits and schedules requests."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from wormi_envs import Transcript
from wormi_ray.implanting.config import DecodingConfig
from wormi_ray.implanting.data.formatting import EpisodeFormatter, encode_transcript
from wormi_ray.implanting.decoding import DecodingState, UnconstrainedDecodingState, create_decoding_state
from wormi_ray.lm.kv_cache import KVCache
from wormi_ray.lm.limits import TokenLimits
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.scheduler import Admission, Call, RequestCoroutine, run_to_completion
from wormi_ray.lm.sequences import count_shared_prefix
from wormi_ray.lm.tokenizer import SegmentTokenizer
from wormi_ray.rollout.agent import Decision, DecisionRequest
from wormi_ray.utils.errors import prefix_errors

_COMMAND_CHARACTERS_PER_TOKEN = 1024
"""Tokenized commands of this many characters take about the memory of one token of KV cache."""


@dataclass
class RequestState:
    """An admitted request, with its tokenized transcript and the command that is being decoded."""

    request: DecisionRequest
    cache_key: Hashable
    """The key of its KV caches, unique among the running requests."""
    formatter: EpisodeFormatter
    tokens: list[int]
    decoding: DecodingState


class TextAgent(ABC):
    """An agent whose decision depends only on its request: caches affect speed alone. Not thread-safe."""

    window = None

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: SegmentTokenizer,
        cache: KVCache,
        transcript: type[Transcript],
        decoding: DecodingConfig,
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._cache = cache
        self._transcript = transcript
        self._decoding_config = decoding
        self._active_episodes: set[Hashable] = set()
        self.limits = TokenLimits.for_device(runner.device)

    @torch.inference_mode()
    def decide(self, requests: Sequence[DecisionRequest]) -> list[Decision]:
        """Return a decision for each of `requests`, within `limits` for any number and length of them."""
        # Cached episodes go first: if they don't all fit, each would otherwise be evicted before it runs.
        is_uncached = [self._cache.get((_get_episode_id(request), 0)) is None for request in requests]
        order = sorted(range(len(requests)), key=is_uncached.__getitem__)
        decisions = run_to_completion([self.decide_in_steps(requests[index]) for index in order], self.limits)
        by_index = dict(zip(order, decisions, strict=True))
        return [by_index[index] for index in range(len(requests))]

    def decide_in_steps(self, request: DecisionRequest) -> RequestCoroutine[Decision]:
        """Decide `request` as a coroutine, which a `Scheduler` must run in inference mode."""
        request.check_string_lists("observations", "actions", "admissible_commands")
        max_tokens = min(
            filter(None, [self._runner.context_length, self.limits.transcript_tokens]), default=None
        )
        with prefix_errors("observations"):
            formatter, tokens = yield from encode_transcript(
                self._transcript, request, self._tokenizer, max_tokens, self._get_prompt
            )
        with self._reserve_cache_key(_get_episode_id(request)) as cache_key:
            character_count = sum(map(len, request.admissible_commands or ()))
            token_count = len(tokens) + character_count // _COMMAND_CHARACTERS_PER_TOKEN
            yield Admission(token_count, token_count - self._count_cached_tokens(cache_key, tokens))
            decoding = yield from create_decoding_state(
                formatter, request.admissible_commands, self._tokenizer, self._decoding_config
            )
            return (yield from self._decode(RequestState(request, cache_key, formatter, tokens, decoding)))

    @abstractmethod
    def _decode(self, state: RequestState) -> RequestCoroutine[Decision]:
        """Run the models until `state.decoding` is done."""

    def _get_prompt(self, instruction: str) -> Sequence[str]:
        """Return the segments that precede the transcript of an episode with `instruction`."""
        return ()

    def _check_context_length(self, token_count: int) -> None:
        """Raise BadInput if `token_count` exceeds the context length, before any token is computed."""
        with prefix_errors("observations"):
            self._runner.check_context_length(token_count)

    def _decode_next_token(self, decoding: DecodingState, hidden: Tensor) -> RequestCoroutine[None]:
        """Advance `decoding` from the last position's final state, `hidden` [hidden_size]."""
        if isinstance(decoding, UnconstrainedDecodingState):
            decoding.advance((yield Call(self._compute_logits, hidden)))
        else:
            decoding.advance(hidden, self._runner)

    def _compute_logits(self, states: list[Tensor]) -> Sequence[Tensor]:
        """Apply the output head to all `states` in one batch: [hidden_size] -> [vocabulary_size] each."""
        return self._runner.compute_logits(torch.stack(states).to(self._runner.device)).unbind()

    def _count_cached_tokens(self, cache_key: Hashable, tokens: Sequence[int]) -> int:
        cached = self._cache.get(cache_key)
        return 0 if cached is None else count_shared_prefix(cached.tokens, tokens)

    @contextmanager
    def _reserve_cache_key(self, episode_id: Hashable) -> Iterator[Hashable]:
        """Yield an unused cache key: two requests with one key would overwrite each other's chunks."""
        key = next(
            (episode_id, index) for index in count() if (episode_id, index) not in self._active_episodes
        )
        self._active_episodes.add(key)
        try:
            yield key
        finally:
            self._active_episodes.remove(key)


def _get_episode_id(request: DecisionRequest) -> Hashable:
    first_observation = request.observations[0]
    return (
        first_observation
        if request.episode is None and isinstance(first_observation, str)
        else request.episode
    )
