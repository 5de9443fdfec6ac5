"""Retrieval of world models for one step of a text episode (equation 1), and their attention priors."""

import random
from collections.abc import Mapping
from typing import NamedTuple

from cachetools import LRUCache

from wormi_envs import Transcript
from wormi_ray.implanting.config import TextRetrievalConfig
from wormi_ray.implanting.embedder import get_embedder, hash_text
from wormi_ray.library.retriever import PrototypeRetriever
from wormi_ray.utils.progress import ProgressGenerator, run_generator

_EPSILON = 1e-9
_MIN_PRIOR = 1e-3
_MAX_CACHED_STEPS = 6400
# The time of one retrieval, and of each character of its state. The unit is the time to tokenize a character.
_RETRIEVAL_COST = 2048
_CHARACTER_COST = 8


class RetrievalResult(NamedTuple):
    """The K world models that were retrieved for one step."""

    distances: dict[str, float]
    """By name, nearest first."""
    names: tuple[str, ...]
    """Sorted, so that a world model has the same index while the retrieved set is unchanged."""
    priors: tuple[float, ...]
    """In the order of `names`."""


class StepRetriever:
    """Embeds the state of a step and retrieves its nearest world models, with an LRU cache of results."""

    def __init__(
        self, retriever: PrototypeRetriever, transcript: type[Transcript], config: TextRetrievalConfig
    ) -> None:
        self._retriever = retriever
        self._transcript = transcript
        self._config = config
        self._embedder = get_embedder(config.embedder)
        self._cache: LRUCache[tuple[bytes, bytes, frozenset[str]], RetrievalResult] = LRUCache(
            _MAX_CACHED_STEPS
        )
        self.k = min(config.k, len(retriever.names))

    def retrieve(self, first: str, current: str, exclude: frozenset[str] = frozenset()) -> RetrievalResult:
        """Return the world models for the `current` observation of an episode that began with `first`."""
        return run_generator(self.retrieve_in_steps(first, current, exclude))

    def retrieve_in_steps(
        self, first: str, current: str, exclude: frozenset[str]
    ) -> ProgressGenerator[RetrievalResult]:
        """Run `retrieve` as a generator that yields the cost of each operation, in tokenized characters."""
        key = (hash_text(first), hash_text(current), exclude)
        if (result := self._cache.get(key)) is None:
            yield from self._embedder.prefetch(self._transcript, {first, current})
            result = self._find_nearest(first, current, exclude)
            self._cache[key] = result
            yield _RETRIEVAL_COST + _CHARACTER_COST * (len(first) + len(current))
        return result

    def _find_nearest(self, first: str, current: str, exclude: frozenset[str]) -> RetrievalResult:
        sharpness = self._config.sharpness
        if self._config.by == "random":
            candidates = [name for name in self._retriever.names if name not in exclude]
            exclude = exclude.union(
                random.Random(first).sample(candidates, len(candidates))[self._config.k :]
            )
            sharpness = 0
        query = self._embedder.embed_state(self._transcript, first, current, self._config.instruction_share)
        distances = self._retriever.find_nearest(query, exclude)
        return RetrievalResult(distances, tuple(sorted(distances)), compute_priors(distances, sharpness))


def compute_priors(distances: Mapping[str, float], sharpness: float) -> tuple[float, ...]:
    """Return `(min_distance / distance) ** sharpness` for each of `distances`, sorted by name."""
    min_distance = min(distances.values()) + _EPSILON
    return tuple(
        max((min_distance / (distances[name] + _EPSILON)) ** sharpness, _MIN_PRIOR)
        for name in sorted(distances)
    )
