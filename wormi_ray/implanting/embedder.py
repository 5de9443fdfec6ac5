"""Object-wise embeddings (equation 2)."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from transformers import AutoModel

from wormi_envs import Transcript
from wormi_ray.library.prototypes import Prototypes
from wormi_ray.torch_utils.huggingface import load_model, load_tokenizer
from wormi_ray.utils.progress import ProgressGenerator

# The time to embed one text, and each of its characters. The unit is the time to tokenize one character.
_FORWARD_COST = 4096
_CHARACTER_COST = 32


class TextEmbedder:
    """Mean-pooled, unit-length sentence embeddings. They are cached, since the same objects recur."""

    def __init__(self, source: str) -> None:
        self._tokenizer = load_tokenizer(source)
        self._model = load_model(AutoModel, source, torch.float32, unused_module="pooler")
        # RoBERTa's position ids begin at 2.
        position_count = getattr(self._model.config, "max_position_embeddings", 512) - 2
        self._max_tokens = min(self._tokenizer.model_max_length, position_count)
        # Keyed by hash, so that the size of an entry is independent of the length of its text.
        self._cache: LRUCache[bytes, NDArray[np.float32]] = LRUCache(20_000)

    def embed(self, objects: Iterable[str]) -> Prototypes:
        """Return the embedding set of `objects`: a point per distinct text, whose mass is its count."""
        counts = Counter(objects) or Counter([""])
        texts = sorted(counts)
        points = np.stack([self._embed_text(text) for text in texts])
        return Prototypes(points, np.array([counts[text] for text in texts], dtype=np.float64))

    def embed_parts(
        self, transcript: type[Transcript], observations: Collection[str]
    ) -> dict[str, Prototypes]:
        """Return the embedding sets of the "objects" in `observations` and of any instruction's "words"."""
        return {part: self.embed(texts) for part, texts in _list_parts(transcript, observations).items()}

    def prefetch(
        self, transcript: type[Transcript], observations: Collection[str]
    ) -> ProgressGenerator[None]:
        """Cache the embeddings that `embed_parts` needs. Yields each text's cost, in tokenized characters."""
        for texts in _list_parts(transcript, observations).values():
            for text in dict.fromkeys(texts):
                if self._cache.get(hash_text(text)) is None:
                    self._embed_text(text)
                    yield _FORWARD_COST + _CHARACTER_COST * len(text)

    def embed_state(
        self, transcript: type[Transcript], first: str, current: str, instruction_share: float
    ) -> Prototypes:
        """Return the embedding set of an episode's `first` and `current` observations.

        The state includes `first` because a text game describes the room and the task only once.
        """
        return merge_parts(self.embed_parts(transcript, {first, current}), instruction_share)

    def _embed_text(self, text: str) -> NDArray[np.float32]:
        # Not batched: rounding would depend on the other texts, and could change the order of a near tie.
        if (key := hash_text(text)) not in self._cache:
            with torch.inference_mode():
                inputs = self._tokenizer(
                    text, truncation=True, max_length=self._max_tokens, return_tensors="pt"
                )
                if not inputs["input_ids"].numel():  # empty text, and a tokenizer without special tokens
                    return np.zeros(self._model.config.hidden_size, np.float32)
                mean = self._model(**inputs).last_hidden_state[0].mean(0)
            self._cache[key] = torch.nn.functional.normalize(mean, dim=0).numpy()
        return self._cache[key]


def hash_text(text: str) -> bytes:
    """Return a cache key of fixed size for `text`."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _list_parts(transcript: type[Transcript], observations: Collection[str]) -> dict[str, list[str]]:
    parts = {"objects": [name for text in observations for name in transcript.objects(text)]}
    words = [
        word for text in observations for word in re.findall(r"\w+", transcript.instruction(text).lower())
    ]
    return parts | ({"words": words} if words else {})


def merge_parts(parts: Mapping[str, Prototypes], instruction_share: float) -> Prototypes:
    """Merge the sets of `embed_parts`, with `instruction_share` of the mass on the instruction's words.

    Weighted as one object among many, the instruction could not separate tasks that share a scene, such as
    heating and cooling in a kitchen.
    """
    if "words" not in parts:
        return parts["objects"]
    fractions = {"objects": 1 - instruction_share, "words": instruction_share}
    return Prototypes.merge(
        [replace(part, mass=part.weights * fractions[name]) for name, part in parts.items()]
    )


@cache
def get_embedder(source: str) -> TextEmbedder:
    """Return the embedder of the model `source`, which a process loads once."""
    return TextEmbedder(source)
