"""Decoding of commands, constrained to a set of candidates or unconstrained."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wormi_ray.implanting.config import DecodingConfig
from wormi_ray.implanting.data.formatting import END_OF_COMMAND, END_OF_OBSERVATION, EpisodeFormatter
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import count_shared_prefix
from wormi_ray.lm.tokenizer import SegmentTokenizer
from wormi_ray.utils.progress import ProgressGenerator

TokenSampler = Callable[[Tensor], int]
"""Maps logits [choices] to the index of one choice."""


def select_argmax(logits: Tensor) -> int:
    return int(logits.argmax())


def create_sampler(temperature: float, seed: int) -> TokenSampler:
    """Return a sampler of `softmax(logits / temperature)` with a generator seeded by `seed`."""
    generator = torch.Generator().manual_seed(seed)
    return lambda logits: int(
        torch.multinomial((logits.cpu() / temperature).softmax(-1), 1, generator=generator)
    )


class Candidate(NamedTuple):
    """An admissible command, and the penalty that is subtracted from its logit."""

    text: str
    penalty: float = 0


class TrieDecodingState:
    """A position in the trie of the candidates' tokens. The model runs only where the trie branches."""

    def __init__(
        self, candidates: Mapping[tuple[int, ...], Candidate], sampler: TokenSampler = select_argmax
    ) -> None:
        self._candidates = candidates
        self._sampler = sampler
        self._restrict_paths(list(candidates))

    @property
    def is_done(self) -> bool:
        return len(self._paths) == 1

    @property
    def text(self) -> str:
        return self._candidates[self._paths[0]].text

    def compute_branch_logits(self, hidden: Tensor, runner: ModelRunner) -> tuple[list[int], Tensor]:
        """Return the tokens allowed next and their logits, from the final state `hidden` [hidden_size].

        Each logit is reduced by the smallest penalty among the candidates that its token leads to.
        """
        min_penalties: dict[int, float] = {}
        for path in self._paths:
            token = path[len(self.tokens)]
            penalty = self._candidates[path].penalty
            min_penalties[token] = min(penalty, min_penalties.get(token, penalty))
        allowed_tokens = sorted(min_penalties)
        logits = runner.compute_logits_on_cpu(hidden, allowed_tokens)
        return allowed_tokens, logits - logits.new_tensor([min_penalties[token] for token in allowed_tokens])

    def create_child(self, token: int) -> TrieDecodingState:
        """Return a new state with the candidates whose next token is `token`."""
        return TrieDecodingState({path: self._candidates[path] for path in self._filter_paths(token)})

    def advance(self, hidden: Tensor, runner: ModelRunner) -> None:
        """Choose a token from the final state `hidden` [hidden_size], and move to the next branch."""
        if not self.is_done:
            allowed_tokens, logits = self.compute_branch_logits(hidden, runner)
            self._restrict_paths(self._filter_paths(allowed_tokens[self._sampler(logits)]))

    def _filter_paths(self, token: int) -> list[tuple[int, ...]]:
        return [path for path in self._paths if path[len(self.tokens)] == token]

    def _restrict_paths(self, paths: list[tuple[int, ...]]) -> None:
        # The common prefix of the lexicographically first and last paths is common to all of them.
        first_path = min(paths)
        prefix = first_path[: count_shared_prefix(first_path, max(paths))]
        self._paths = [prefix] if prefix in paths else paths
        self.tokens = list(prefix)


class UnconstrainedDecodingState:
    """Text that is decoded until one of `stop_characters`, or until it has `max_tokens` tokens."""

    def __init__(
        self,
        tokenizer: SegmentTokenizer,
        stop_characters: str,
        max_tokens: int,
        sampler: TokenSampler = select_argmax,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_characters = stop_characters
        self._max_tokens = max_tokens
        self._sampler = sampler
        self.tokens: list[int] = []
        self.text = ""
        self.is_done = False

    def advance(self, logits: Tensor) -> None:
        """Append one token, chosen from `logits` [vocabulary_size]."""
        self.tokens.append(self._sampler(logits))
        text = self._tokenizer.decode(self.tokens)
        end = next(
            (index for index, character in enumerate(text) if character in self._stop_characters), None
        )
        self.text = text[:end]
        self.is_done = end is not None or len(self.tokens) == self._max_tokens


DecodingState = TrieDecodingState | UnconstrainedDecodingState


def create_decoding_state(
    formatter: EpisodeFormatter,
    admissible_commands: Sequence[str] | None,
    tokenizer: SegmentTokenizer,
    config: DecodingConfig,
) -> ProgressGenerator[DecodingState]:
    """Return the initial state for the next command of the episode in `formatter`.

    Yields the character count of each of `admissible_commands` as it is tokenized.
    """
    sampler: TokenSampler = select_argmax
    if config.temperature:
        sampler = create_sampler(config.temperature, zlib.crc32("".join(formatter.segments).encode()))
    if config.constrained and admissible_commands:
        use_counts = Counter(formatter.segments[1::2])
        candidates = {}
        # Sorted, so that the result is independent of the order when two commands have one short form.
        for command in sorted(admissible_commands):
            segment = formatter.format_command(command)
            penalty = config.repetition_penalty * use_counts[segment]
            candidates[tokenizer.encode(segment)] = Candidate(command, penalty)
            yield len(command)
        return TrieDecodingState(candidates, sampler)
    return UnconstrainedDecodingState(
        tokenizer, END_OF_COMMAND + END_OF_OBSERVATION, config.max_tokens, sampler
    )


def get_command(state: DecodingState, formatter: EpisodeFormatter) -> str:
    """Return the command that `state` has decoded, in the form that the environment accepts."""
    if isinstance(state, UnconstrainedDecodingState):
        return formatter.transcript.expand(state.text.strip())
    return state.text


def generate_tokens(
    states: Sequence[DecodingState], forward: Callable[[Sequence[int]], Tensor], runner: ModelRunner
) -> None:
    """Advance all `states` in one batch until they are done.

    `forward` takes indices into `states`, and returns their last final states [indices, hidden_size].
    """
    active_rows = list(range(len(states)))
    while active_rows:
        hidden_states = forward(active_rows)
        active_states = [states[row] for row in active_rows]
        mask = [isinstance(state, UnconstrainedDecodingState) for state in active_states]
        # One pass over the output head serves all unconstrained states.
        logits = iter(runner.compute_logits(hidden_states[torch.tensor(mask)]) if any(mask) else ())
        for state, hidden in zip(active_states, hidden_states.cpu(), strict=True):
            if isinstance(state, UnconstrainedDecodingState):
                state.advance(next(logits))
            else:
                state.advance(hidden, runner)
        active_rows = [row for row in active_rows if not states[row].is_done]
