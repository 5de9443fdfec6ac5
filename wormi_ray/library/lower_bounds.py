"""Vectorized lower bounds on the Wasserstein distance, so that retrieval solves few transport problems."""

from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from wormi_ray.library.prototypes import Prototypes

CostArray = NDArray[np.float32]
_MAX_CACHE_BYTES = 2**27


class WassersteinLowerBounds:
    """Bounds the distance from a query to the prototypes of each world model in `library`."""

    def __init__(self, library: Sequence[Prototypes]) -> None:
        max_point_count = max(len(prototypes.points) for prototypes in library)
        self._points = np.zeros((len(library), max_point_count, library[0].points.shape[1]), np.float32)
        self._weights = np.zeros((len(library), max_point_count))
        self._squared_norms = np.full(
            (len(library), max_point_count), np.finfo(np.float32).max / 4, np.float32
        )
        for row, prototypes in enumerate(library):
            columns = slice(len(prototypes.points))
            self._points[row, columns] = prototypes.points
            self._weights[row, columns] = prototypes.weights
            self._squared_norms[row, columns] = np.square(self._points[row, columns]).sum(1)
        # The same objects and frames recur from step to step.
        cache_size = min(max(_MAX_CACHE_BYTES // self._squared_norms.nbytes, 1), 4096)
        self._cache: LRUCache[bytes, CostArray] = LRUCache(cache_size)

    def compute_costs(self, query: Prototypes) -> CostArray:
        """Return the L2 distances [query points, world models, prototypes], minus a rounding error bound."""
        points = query.points.astype(np.float32)
        keys = [point.tobytes() for point in points]
        rows = {key: self._cache[key] for key in keys if key in self._cache}
        if uncached_indices := [index for index, key in enumerate(keys) if key not in rows]:
            for index, costs in zip(
                uncached_indices, self._compute_uncached_costs(points[uncached_indices]), strict=True
            ):
                rows[keys[index]] = costs.copy()
                self._cache[keys[index]] = rows[keys[index]]
        return np.stack([rows[key] for key in keys])

    def _compute_uncached_costs(self, points: NDArray[np.float32]) -> CostArray:
        embedding_dim = points.shape[1]
        products = (points @ self._points.reshape(-1, embedding_dim).T).reshape(
            -1, *self._squared_norms.shape
        )
        squared_norms = self._squared_norms + np.square(points).sum(1)[:, None, None]
        relative_error = 2 * (embedding_dim + 8) * np.finfo(np.float32).eps
        return np.sqrt(np.maximum(squared_norms * (1 - relative_error) - 2 * products, 0))

    def compute_relaxed_bound(self, costs: CostArray, query: Prototypes) -> NDArray[np.float64]:
        """Return a bound per world model by transporting each point of `query` to its nearest prototype."""
        return query.weights @ costs.min(2)

    def compute_dual_bound(
        self, costs: CostArray, query: Prototypes, potentials: NDArray[np.float64], rows: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """Return a bound for each world model in `rows` from the dual `potentials` of the query's points.

        By weak duality, any potentials give a bound. Those of a similar world model give a tight one.
        """
        query_potentials = (potentials - potentials.max()).astype(np.float32)
        rounding_factor = 1 - 4 * np.finfo(np.float32).eps
        library_potentials = (costs[:, rows] - query_potentials[:, None, None]).min(0) * rounding_factor
        return query.weights @ query_potentials + (self._weights[rows] * library_potentials).sum(1)
