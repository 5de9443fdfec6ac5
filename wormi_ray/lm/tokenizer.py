"""Tokenization of a transcript, one text segment at a time."""

import threading
from collections.abc import Iterable, Sequence
from functools import cache

from cachetools import LRUCache

from wormi_ray.lm.architectures import VISION_LANGUAGE_MODEL_TYPES
from wormi_ray.lm.vision import FIRST_IMAGE_TOKEN, ImageTokenizer, ObservationSegment
from wormi_ray.torch_utils.huggingface import load_config, load_tokenizer

_CACHE_SIZE = 2**22
"""The capacity of a tokenizer's cache, in characters plus tokens."""
_ENTRY_OVERHEAD = 32
_PROBE_CHARACTERS_PER_TOKEN = 16


class SegmentTokenizer:
    """Encodes segments independently, so that appending one never changes the earlier tokens."""

    def __init__(self, source: str) -> None:
        self._tokenizer = load_tokenizer(source)
        special_tokens = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        self.start_token: int = next((token for token in special_tokens if token is not None), 0)
        self._cache: LRUCache[str, tuple[tuple[int, ...], int]] = LRUCache(
            _CACHE_SIZE, lambda entry: entry[1]
        )
        self._cache_lock = threading.Lock()  # training tokenizes in several threads
        config = load_config(source)
        self.image_tokenizer = (
            ImageTokenizer(config) if config.model_type in VISION_LANGUAGE_MODEL_TYPES else None
        )

    def encode(self, segment: str) -> tuple[int, ...]:
        """Return the token ids of `segment`, preceded by those of its image if it has one."""
        text_tokens = self._encode_text(str(segment))
        if self.image_tokenizer and isinstance(segment, ObservationSegment):
            return (*self.image_tokenizer.encode(segment), *text_tokens)
        return text_tokens

    def exceeds_token_limit(self, segment: str, max_tokens: int) -> bool:
        """Return whether a prefix of `segment` shows that it has far more than `max_tokens` tokens.

        The cost is proportional to `max_tokens`, not to the segment. Truncation changes only nearby tokens.
        """
        length = _PROBE_CHARACTERS_PER_TOKEN * max_tokens
        while length < len(segment):
            if len(self._encode(segment[:length])) > 2 * max_tokens:
                return True
            length *= 2
        return False

    def encode_segments(self, segments: Iterable[str]) -> list[int]:
        """Return `start_token` followed by the token ids of all `segments`."""
        return [self.start_token, *(token for segment in segments for token in self.encode(segment))]

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, skipping image tokens."""
        text_tokens = [token for token in tokens if token < FIRST_IMAGE_TOKEN]
        return str(self._tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False))

    def get_vocabulary(self) -> dict[str, int]:
        """Return the id of each token string."""
        return dict(self._tokenizer.get_vocab())

    def is_equivalent_to(self, other: SegmentTokenizer) -> bool:
        """Return whether `other` has the same tokenizer class, vocabulary and image tokenizer."""
        return self is other or (
            type(self._tokenizer) is type(other._tokenizer)
            and self._tokenizer.get_vocab() == other._tokenizer.get_vocab()
            and self.image_tokenizer == other.image_tokenizer
        )

    def _encode_text(self, text: str) -> tuple[int, ...]:
        with self._cache_lock:
            if (entry := self._cache.get(text)) is None:
                tokens = self._encode(text)
                entry = (tokens, len(text) + len(tokens) + _ENTRY_OVERHEAD)
                if entry[1] <= self._cache.maxsize:
                    self._cache[text] = entry
        return entry[0]

    def _encode(self, segment: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(segment, add_special_tokens=False, split_special_tokens=True))


@cache
def get_tokenizer(source: str) -> SegmentTokenizer:
    """Return this process's shared tokenizer for the model `source`."""
    return SegmentTokenizer(source)
