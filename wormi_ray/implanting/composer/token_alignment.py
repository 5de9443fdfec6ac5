"""Alignment of the world models' states with the reasoner's positions, when their tokenizers may differ."""

from collections.abc import Sequence
from typing import NamedTuple

from wormi_ray.lm.sequences import count_shared_prefix
from wormi_ray.lm.tokenizer import SegmentTokenizer
from wormi_ray.utils.progress import ProgressGenerator, run_generator


class AlignedPosition(NamedTuple):
    """A world model's state after the first `prefix_length` tokens of an episode, followed by `suffix`."""

    prefix_length: int
    suffix: tuple[int, ...] = ()


class TokenAligner:
    """Maps each token of the reasoner to the world model's state on the text up to that token's end.

    If that end is inside a token of the world model, the truncated text runs on a side branch. No state
    therefore depends on a later character, and training and decoding have the same inputs.
    """

    def __init__(self, reasoner_tokenizer: SegmentTokenizer, world_tokenizer: SegmentTokenizer) -> None:
        self._reasoner_tokenizer = reasoner_tokenizer
        self._world_tokenizer = world_tokenizer
        self._is_same_tokenizer = reasoner_tokenizer.is_equivalent_to(world_tokenizer)

    def align(
        self, segments: Sequence[str], partial_command: Sequence[int], start: int
    ) -> tuple[list[int], list[AlignedPosition]]:
        """Return the world models' tokens, and the alignment of each reasoner position from `start` on.

        `partial_command` holds the reasoner's tokens that have been decoded after `segments`.
        """
        return run_generator(self.align_in_steps(segments, partial_command, start))

    def align_in_steps(
        self, segments: Sequence[str], partial_command: Sequence[int], start: int
    ) -> ProgressGenerator[tuple[list[int], list[AlignedPosition]]]:
        """Run `align` as a generator that yields the character count of each prefix that it tokenizes."""
        if self._is_same_tokenizer:
            tokens = [*self._reasoner_tokenizer.encode_segments(segments), *partial_command]
            return tokens, [AlignedPosition(index + 1) for index in range(start, len(tokens))]
        tokens = [self._world_tokenizer.start_token]
        reasoner_offset = 1
        positions = [AlignedPosition(1)] if start == 0 else []
        encoded = [(segment, self._reasoner_tokenizer.encode(segment)) for segment in segments]
        for text, reasoner_tokens in [
            *encoded,
            (self._reasoner_tokenizer.decode(partial_command), partial_command),
        ]:
            world_tokens = self._world_tokenizer.encode(text)
            for count in range(max(start - reasoner_offset, 0) + 1, len(reasoner_tokens) + 1):
                prefix = self._decode_prefix(reasoner_tokens[:count], text)
                prefix_tokens = self._world_tokenizer.encode(prefix)
                shared_count = count_shared_prefix(prefix_tokens, world_tokens)
                positions.append(AlignedPosition(len(tokens) + shared_count, prefix_tokens[shared_count:]))
                yield len(prefix)
            tokens += world_tokens
            reasoner_offset += len(reasoner_tokens)
        return tokens, positions

    def _decode_prefix(self, tokens: Sequence[int], segment: str) -> str:
        # SentencePiece drops a leading space when it decodes.
        text = self._reasoner_tokenizer.decode(tokens)
        return f" {text.lstrip(' ')}" if segment.startswith(" ") else text
