"""Training batches, with the prefetched output of the frozen layers below the adapter."""

import random
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from itertools import islice
from typing import NamedTuple

from wormi_ray.implanting.data.samples import FormattedEpisode, TokenBatch
from wormi_ray.lm.batch_layout import CachedLayerOutput
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.lm.shared_layers import run_shared_layers
from wormi_ray.lm.tokenizer import SegmentTokenizer

_BUCKET_SIZE = 16
_PREFETCH_STEP_COUNT = 2
_MAX_CACHED_ELEMENTS = 2**27


class MicroBatch(NamedTuple):
    """The part of a training step that one thread computes."""

    batch: TokenBatch
    frozen_output: Future[CachedLayerOutput | None]


class PrefetchLoader:
    """Iterates over `steps`. The frozen layers need no gradient, so idle threads run them for later steps."""

    def __init__(self, runner: ModelRunner, pool: Executor, steps: Iterator[list[TokenBatch]]) -> None:
        self._runner = runner
        self._pool = pool
        self._steps = steps
        trainable_modules = (
            name.rpartition(".")[0]
            for name, parameter in runner.model.named_parameters()
            if parameter.requires_grad
        )
        self._frozen_layer_count = runner.count_layers_below(
            map(runner.model.get_submodule, trainable_modules)
        )
        self._prefix_cache: dict[Hashable, TokenSequence] = {}
        self._queue: deque[list[MicroBatch]] = deque()

    def cache_episodes(self, episodes: Sequence[FormattedEpisode], tokenizer: SegmentTokenizer) -> None:
        """Run the frozen layers on `episodes` once for all epochs, if their states fit in the cache."""
        batches = [TokenBatch(tokenizer) for _ in episodes]
        for batch, episode in zip(batches, episodes, strict=True):
            batch.add_episode(episode)
        row_count = sum(batch.count_rows() for batch in batches)
        if row_count * self._frozen_layer_count * self._runner.hidden_size <= _MAX_CACHED_ELEMENTS:
            for future in [self._submit_batch(batch, self._prefix_cache) for batch in batches]:
                future.result()

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        while self._queue or self.prefetch_steps():
            yield self._queue.popleft()

    def prefetch_steps(self) -> bool:
        """Submit the next steps, and return whether any remain. Call it after submitting the current step."""
        for batches in islice(self._steps, _PREFETCH_STEP_COUNT - len(self._queue)):
            self._queue.append(
                [MicroBatch(batch, self._submit_batch(batch, dict(self._prefix_cache))) for batch in batches]
            )
        return bool(self._queue)

    def _submit_batch(
        self, batch: TokenBatch, prefix_cache: dict[Hashable, TokenSequence]
    ) -> Future[CachedLayerOutput | None]:
        return self._pool.submit(
            run_shared_layers,
            self._runner,
            self._frozen_layer_count,
            batch.sequences,
            batch.cache_keys,
            prefix_cache,
        )


def sample_bucketed_batches(
    episodes: Sequence[FormattedEpisode], batch_size: int, rng: random.Random
) -> Iterator[list[FormattedEpisode]]:
    """Yield batches of `batch_size` episodes without end, bucketed by length to balance the threads' load."""
    stream = cycle_shuffled(episodes, rng)
    batch_count = max(min(_BUCKET_SIZE, len(episodes)) // batch_size, 1)
    while True:
        bucket = sorted(islice(stream, batch_count * batch_size), key=FormattedEpisode.count_characters)
        for index in rng.sample(range(batch_count), batch_count):
            yield bucket[index * batch_size : (index + 1) * batch_size]


def cycle_shuffled[Item](items: Sequence[Item], rng: random.Random) -> Iterator[Item]:
    """Yield `items` without end, in a new random order in each epoch."""
    while True:
        yield from rng.sample(items, len(items))
