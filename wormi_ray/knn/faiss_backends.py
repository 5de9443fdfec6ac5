"""FAISS indexes for maximum inner-product search.

Each backend's `search` takes query `features` [queries, feature_dim], and returns scores and positions
[queries, candidate_count], highest score first. Its `compute_error_bound` returns, for each query, the
largest score difference [queries] whose sign rounding could have reversed.
"""

import math
from functools import cache
from typing import Any

import faiss
import numpy as np
from faiss.contrib.ivf_tools import add_preassigned
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]

ROW_BATCH_SIZE = 4096
CALIBRATION_K = 10
_TARGET_RECALL = 0.99


class FlatBackend:
    """An exhaustive float32 index."""

    def __init__(self, feature_dim: int, on_gpu: bool) -> None:
        self.index: Any = faiss.IndexFlatIP(feature_dim)
        self.on_gpu = on_gpu and faiss.get_num_gpus() > 0
        if self.on_gpu:
            self.index = faiss.index_cpu_to_gpu(_get_gpu_resources(), 0, self.index)
        self.value_range = np.array([[np.inf], [-np.inf]]).repeat(feature_dim, 1)

    def add(self, features: Float64Array, means: Any) -> None:
        minimum, maximum = self.value_range
        self.value_range = np.stack(
            [np.minimum(minimum, features.min(0)), np.maximum(maximum, features.max(0))]
        )
        self._max_magnitudes = np.abs(self.value_range).max(0)
        self.index.add(features.astype(np.float32))

    def search(self, features: Float64Array, candidate_count: int) -> Any:
        return self.index.search(features.astype(np.float32), candidate_count)

    def compute_error_bound(self, features: Float64Array) -> Float64Array:
        rounding_error = np.finfo(np.float32).eps * np.abs(features) @ self._max_magnitudes
        return (features.shape[1] + 2) * (rounding_error + 1e-37)


class QuantizedBackend:
    """An 8-bit scalar-quantized copy of a flat index.

    Single-query search is limited by memory bandwidth, and this copy is a quarter of the float32 size.
    """

    def __init__(self, flat: FlatBackend) -> None:
        self._flat = flat
        feature_dim = flat.index.d
        self._padded_dim = feature_dim + -feature_dim % 16  # FAISS vectorizes only multiples of 16
        self._index = faiss.IndexScalarQuantizer(
            self._padded_dim, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
        )
        self._index.train(self._pad_features(flat.value_range))
        self._step_sizes = np.ptp(flat.value_range, axis=0) / 255 + 1e-37
        self._max_error_norm = 0.0
        for start in range(0, flat.index.ntotal, ROW_BATCH_SIZE):
            rows = flat.index.reconstruct_n(start, min(ROW_BATCH_SIZE, flat.index.ntotal - start))
            self._index.add(self._pad_features(rows))
            errors = (self._index.reconstruct_n(start, len(rows))[:, :feature_dim] - rows) / self._step_sizes
            self._max_error_norm = max(self._max_error_norm, float(np.linalg.norm(errors, axis=1).max()))

    def search(self, features: Float64Array, candidate_count: int) -> Any:
        return self._index.search(self._pad_features(features), candidate_count)

    def compute_error_bound(self, features: Float64Array) -> Float64Array:
        """Apply the Cauchy-Schwarz inequality to the row with the largest quantization error."""
        quantization_error = 2 * self._max_error_norm * np.linalg.norm(features * self._step_sizes, axis=1)
        return quantization_error + 4 * self._flat.compute_error_bound(features)

    def _pad_features(self, features: Any) -> Float32Array:
        padded = np.zeros((len(features), self._padded_dim), np.float32)
        padded[:, : features.shape[1]] = features
        return padded


class IvfBackend:
    """An approximate inverted-file index, which scans only the clusters nearest to a query."""

    def __init__(self, kmeans: Any, centroid_features: Float64Array) -> None:
        self._kmeans = kmeans
        self._centroids = faiss.IndexFlatIP(centroid_features.shape[1])
        self._centroids.add(centroid_features.astype(np.float32))
        self._index = faiss.IndexIVFFlat(
            self._centroids, self._centroids.d, len(centroid_features), faiss.METRIC_INNER_PRODUCT
        )

    def add(self, features: Float64Array, means: Any) -> None:
        add_preassigned(self._index, features.astype(np.float32), self._assign_clusters(means))

    def search(self, features: Float64Array, candidate_count: int) -> Any:
        # More candidates lie farther from the query, so they need more clusters.
        probe_count = math.ceil(self._probe_count * max(candidate_count / (2 * CALIBRATION_K), 1) ** 0.5)
        min_probe_count = math.ceil(4 * candidate_count * self._centroids.ntotal / self._index.ntotal)
        params = faiss.SearchParametersIVF(nprobe=max(probe_count, min_probe_count))  # type: ignore[call-arg]
        return self._index.search(features.astype(np.float32), candidate_count, params=params)

    def compute_error_bound(self, features: Float64Array) -> Float64Array:
        """Return -inf for each query, so that an approximate result is accepted as it is."""
        return np.full(len(features), -np.inf)

    def calibrate(self, features: Float64Array, neighbor_means: Any) -> None:
        """Set the probe count at which the queries `features` reach the target recall.

        `neighbor_means` [queries, k, latent_dim] are their true nearest neighbors.
        """
        order = self._centroids.search(features.astype(np.float32), self._centroids.ntotal)[1]
        clusters = self._assign_clusters(neighbor_means.reshape(-1, neighbor_means.shape[2]))
        ranks = np.take_along_axis(order.argsort(1), clusters.reshape(len(features), -1), 1)
        self._probe_count = math.ceil(np.quantile(ranks, _TARGET_RECALL)) + 1

    def _assign_clusters(self, means: Any) -> Any:
        return self._kmeans.assign(means.astype(np.float32))[1]


def fit_kmeans(means: Any, cluster_count: int) -> Any:
    """Return a `faiss.Kmeans` of `cluster_count` centroids, trained on `means` [rows, latent_dim]."""
    kmeans = faiss.Kmeans(means.shape[1], cluster_count, niter=8, min_points_per_centroid=1)
    kmeans.train(means.astype(np.float32))
    return kmeans


@cache
def _get_gpu_resources() -> Any:
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(64 * 2**20)  # the default would fill a GPU that many indexes share
    return resources
