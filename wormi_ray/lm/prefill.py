"""Chunked prefill: a sequence's uncached tokens are computed over as many forward passes as they need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from wormi_ray.lm.batch_layout import PaddedLayout
from wormi_ray.lm.limits import TokenLimits, split_padded
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.scheduler import Call, RequestCoroutine
from wormi_ray.lm.sequences import TokenSequence


def recomputes_prefix(runner: ModelRunner) -> bool:
    """Return whether `runner` runs whole sequences, so that chunks would only multiply its work."""
    return runner.layout is PaddedLayout


@dataclass
class Prefill:
    """The prefill of `tokens`, of which `sequence` has cached the first `position`."""

    tokens: Sequence[int]
    sequence: TokenSequence | None
    position: int
    adapter: str | None = None
    inputs: Any = None
    """What the forward function needs besides the tokens."""
    output: Any = None
    """The forward function's result for the latest chunk."""

    def run(self, function: Callable[[list[Prefill]], Sequence[Any]]) -> RequestCoroutine[TokenSequence]:
        """Call `function` until every token is computed, and return the sequence that caches them all."""
        while self.position < len(self.tokens):
            yield Call(function, self)
        assert self.sequence is not None
        return self.sequence


def advance_prefills(
    runner: ModelRunner,
    forward: Callable[[list[TokenSequence], list[Prefill]], Sequence[Any]],
    prefills: list[Prefill],
    limits: TokenLimits,
) -> list[Prefill]:
    """Compute the next chunk of the `prefills` that fit in `limits`, and return `prefills`.

    `forward` runs `runner` over sequences, and returns an output for each.
    """
    is_recomputed = recomputes_prefix(runner)
    counts = limits.allocate_tokens(
        [len(prefill.tokens) - (0 if is_recomputed else prefill.position) for prefill in prefills]
    )
    chunks = []
    for prefill, count in zip(prefills, counts, strict=True):
        if count and prefill.position < len(prefill.tokens):
            tokens = prefill.tokens if is_recomputed else prefill.tokens[: prefill.position + count]
            chunks.append(
                (TokenSequence(tokens, prefill.sequence, prefill.position, prefill.adapter), prefill)
            )
    for batch in split_padded(
        chunks, lambda chunk: (int(is_recomputed), len(chunk[0].tokens)), limits.padded_tokens
    ):
        outputs = forward([sequence for sequence, _ in batch], [prefill for _, prefill in batch])
        for (sequence, prefill), output in zip(batch, outputs, strict=True):
            prefill.sequence = sequence
            prefill.position = len(sequence.tokens)
            prefill.output = output
    return prefills
