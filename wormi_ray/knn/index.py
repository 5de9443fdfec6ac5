"""Nearest-neighbor search: FAISS lists candidates in float32 or 8 bits, and they are reranked in float64.

Both distances are an inner product between features of the stored row and of the query, plus a term of the
query alone. The rounding error of that product is bounded, which shows when a candidate list is long enough
to contain the true nearest rows. Only indexes above `MAX_EXACT_ELEMENTS` are approximate.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from wormi_ray.knn.faiss_backends import (
    CALIBRATION_K,
    ROW_BATCH_SIZE,
    FlatBackend,
    Float64Array,
    IvfBackend,
    QuantizedBackend,
    fit_kmeans,
)
from wormi_ray.knn.latents import Latents, compute_kl_divergence, compute_squared_l2

IndexArray = NDArray[np.int64]
FeatureMap = Callable[[Any, Any], list[Float64Array]]
"""Maps a mean and a std [rows, latent_dim] to blocks of feature columns."""

MAX_EXACT_ELEMENTS = 2**27
"""Rows times latent dimension. A CPU reads this many in about 40 ms."""
MAX_CACHE_RESIDENT_ELEMENTS = 2**22
"""Up to this size a flat index stays in the CPU's cache, and quantization gains nothing."""
_MAX_SMALL_BATCH_SIZE = 4
_SEARCHES_BEFORE_QUANTIZATION = 16
_TRAINING_ROWS_PER_CLUSTER = 24
_CALIBRATION_QUERY_COUNT = 128
_CALIBRATION_EXCLUSION_ROWS = 100
_ELEMENTS_PER_BATCH = 2**21
_MAX_CANDIDATE_COUNT = 2048  # FAISS's limit on a GPU


@dataclass(frozen=True)
class Metric:
    """A distance, and feature maps whose inner product increases as that distance decreases."""

    distance: Callable[[Latents, Latents], Float64Array]
    stored_features: FeatureMap
    query_features: FeatureMap


L2 = Metric(
    compute_squared_l2,
    lambda mean, std: [mean, (mean**2).sum(1, keepdims=True)],
    lambda mean, std: [2 * mean, np.full((len(mean), 1), -1.0)],
)
"""The metric of Rollout and Replay-L2."""
KL = Metric(
    compute_kl_divergence,
    lambda mean, std: [mean**2 + std**2, mean, np.log(std).sum(1, keepdims=True)],
    lambda mean, std: [-1 / std**2, 2 * mean / std**2, np.full((len(mean), 1), 2.0)],
)
"""The metric of Replay-KL."""


def exceeds_exact_limit(row_count: int, latent_dim: int) -> bool:
    """Return whether `row_count` latents of `latent_dim` are searched approximately by default."""
    return row_count * latent_dim > MAX_EXACT_ELEMENTS


class KnnIndex:
    """An index of a subset of the rows of some latents, under one metric."""

    def __init__(self, metric: Metric, latents: Latents, rows: IndexArray, on_gpu: bool, exact: bool) -> None:
        self._metric = metric
        self._center = latents.mean[:: len(latents) // 256 + 1].mean(0, dtype=np.float64)
        self._feature_dim = self._compute_features(metric.stored_features, latents[:1]).shape[1]
        self._backend: FlatBackend | IvfBackend = FlatBackend(self._feature_dim, on_gpu)
        if not (exact or self._backend.on_gpu) and exceeds_exact_limit(len(rows), latents.mean.shape[1]):
            self._backend = self._build_ivf_backend(latents, rows)
        self.rows: IndexArray = np.empty(0, np.int64)
        self.add(latents, rows)

    def add(self, latents: Latents, rows: IndexArray) -> None:
        """Add `latents[rows]` to the index."""
        for batch_rows in _split_batches(rows, ROW_BATCH_SIZE):
            batch = latents[batch_rows]
            features = self._compute_features(self._metric.stored_features, batch)
            self._backend.add(features, batch.mean - self._center)
        self.rows = np.concatenate([self.rows, rows])
        self._quantized_backend: QuantizedBackend | None = None
        self._small_batch_count = 0

    def search(
        self, latents: Latents, queries: Latents, k: int, groups: IndexArray | None = None
    ) -> tuple[IndexArray, Float64Array]:
        """Return the `k` indexed rows of `latents` nearest to each of `queries`, and their distances.

        Both are [queries, k], padded with -1 and infinity. A tie goes to the earlier row. With `groups`,
        which has an id for each row of `latents`, only the nearest row of each group counts.
        """
        rows = np.full((len(queries), k), -1)
        distances = np.full((len(queries), k), np.inf)
        features = self._compute_query_features(queries)
        pending = np.arange(len(queries))
        for backend, candidate_count in self._iter_attempts(len(queries), k):
            is_resolved = np.zeros(len(queries), bool)
            error_bound = backend.compute_error_bound(features)
            for batch in _split_batches(
                pending, _ELEMENTS_PER_BATCH // (candidate_count * self._feature_dim)
            ):
                scores, positions = backend.search(features[batch], candidate_count)
                if groups is None and not isinstance(backend, IvfBackend):
                    # A candidate more than the error bound below the k-th score cannot be in the top k.
                    is_contender = scores >= scores[:, [k - 1]] - error_bound[batch, None]
                    positions = positions[:, : is_contender.sum(1).max()]
                candidates = self.rows[positions]
                exact_distances = self._metric.distance(latents[candidates], queries[batch, None])
                columns, rows[batch], distances[batch] = _select_top_k(candidates, exact_distances, k, groups)
                margin = np.take_along_axis(scores, columns, 1).min(1) - scores[:, -1]
                is_resolved[batch] = (
                    (margin > error_bound[batch]) & (rows[batch, -1] >= 0) & (positions[:, -1] >= 0)
                )
            if not len(pending := pending[~is_resolved[pending]]):
                break
        for query in pending if len(self.rows) else ():  # brute force
            batches = _split_batches(self.rows, _ELEMENTS_PER_BATCH // self._feature_dim)
            exact_distances = np.concatenate(
                [self._metric.distance(latents[batch], queries[query]) for batch in batches]
            )
            _, rows[query], distances[query] = _select_top_k(
                self.rows[None], exact_distances[None], k, groups
            )
        return rows, distances

    def _iter_attempts(
        self, query_count: int, k: int
    ) -> Iterator[tuple[FlatBackend | QuantizedBackend | IvfBackend, int]]:
        """Yield pairs of a backend and a candidate count, fastest first."""
        backend = self._backend
        max_count = min(len(self.rows), _MAX_CANDIDATE_COUNT)
        exceeds_cache = len(self.rows) * self._feature_dim > MAX_CACHE_RESIDENT_ELEMENTS
        is_small_batch = query_count <= _MAX_SMALL_BATCH_SIZE
        if isinstance(backend, FlatBackend) and not backend.on_gpu and exceeds_cache and is_small_batch:
            self._small_batch_count += 1
            candidate_count = 8 * k + 256
            if self._small_batch_count > _SEARCHES_BEFORE_QUANTIZATION and candidate_count < max_count:
                self._quantized_backend = self._quantized_backend or QuantizedBackend(backend)
                yield self._quantized_backend, candidate_count
        candidate_count = k + 8
        while candidate_count < max_count:
            yield backend, candidate_count
            candidate_count *= 6

    def _build_ivf_backend(self, latents: Latents, rows: IndexArray) -> IvfBackend:
        rng = np.random.default_rng(0)
        cluster_count = 2 * math.isqrt(len(rows))
        sample = latents[np.sort(rng.permutation(rows)[: _TRAINING_ROWS_PER_CLUSTER * cluster_count])]
        kmeans = fit_kmeans(sample.mean - self._center, cluster_count)
        std = None if sample.std is None else np.median(sample.std, 0, keepdims=True).repeat(cluster_count, 0)
        centroids = Latents(kmeans.centroids + self._center, std)
        backend = IvfBackend(kmeans, self._compute_features(self._metric.stored_features, centroids))
        query_rows = rng.choice(rows, _CALIBRATION_QUERY_COUNT)
        features = self._compute_query_features(latents[query_rows])
        nearest = faiss.ResultHeap(len(query_rows), CALIBRATION_K, keep_max=True)
        for batch in _split_batches(rows, ROW_BATCH_SIZE):
            scores = features @ self._compute_features(self._metric.stored_features, latents[batch]).T
            # A real query's adjacent steps are not stored, and counting them would overestimate recall.
            scores[np.abs(query_rows[:, None] - batch) <= _CALIBRATION_EXCLUSION_ROWS] = -np.inf
            nearest.add_result_subset(np.arange(len(query_rows)), scores.astype(np.float32), batch)
        backend.calibrate(features, latents.mean[nearest.I] - self._center)
        return backend

    def _compute_query_features(self, queries: Latents) -> Float64Array:
        features = self._compute_features(self._metric.query_features, queries)
        return features / np.abs(features).max(1, keepdims=True)  # a very small σ would overflow float32

    def _compute_features(self, feature_map: FeatureMap, latents: Latents) -> Float64Array:
        std = None if latents.std is None else latents.std.astype(np.float64)
        return np.concatenate(feature_map(latents.mean - self._center, std), axis=1)


def _select_top_k(
    rows: IndexArray, distances: Float64Array, k: int, groups: IndexArray | None
) -> tuple[IndexArray, IndexArray, Float64Array]:
    """Return the columns, rows and distances [queries, k] of the nearest of `rows` [queries, candidates]."""
    selected = np.zeros((len(rows), k), np.int64)
    is_filled = np.zeros((len(rows), k), bool)
    for query, columns in enumerate(np.lexsort((rows, distances))):
        if groups is not None:
            columns = columns[np.sort(np.unique(groups[rows[query, columns]], return_index=True)[1])]
        selected[query, : len(columns)] = columns[:k]
        is_filled[query, : len(columns)] = True
    index = np.arange(len(rows))[:, None], selected
    return selected, np.where(is_filled, rows[index], -1), np.where(is_filled, distances[index], np.inf)


def _split_batches(items: IndexArray, batch_size: int) -> list[IndexArray]:
    batch_size = max(batch_size, 1)
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
