"""Retrieve the K world models whose prototypes are nearest to the observed ones (equation 1)."""

from bisect import insort
from collections.abc import Collection, Mapping
from typing import Self

import numpy as np

from wormi_ray.config.retrieval import RetrievalConfig
from wormi_ray.library.lower_bounds import WassersteinLowerBounds
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.library.prototypes import Prototypes, compute_relaxed_wasserstein, solve_transport
from wormi_ray.storage.model_revisions import is_same_model
from wormi_ray.utils.errors import BadInput


class PrototypeRetriever:
    """Exact top-K search by Wasserstein distance, pruned with lower bounds."""

    def __init__(self, library: Mapping[str, Prototypes], config: RetrievalConfig) -> None:
        self._config = config
        self.names = list(library)
        self._library = [self._apply_weighting(prototypes) for prototypes in library.values()]
        self._bounds = WassersteinLowerBounds(self._library)

    @classmethod
    def from_library(
        cls, entries: Mapping[str, WorldModelDirectory], config: RetrievalConfig, embedder: str
    ) -> Self:
        """Load the prototypes of `entries`, which must have been computed with the model `embedder`."""
        library = {}
        for name, entry in entries.items():
            library[name], metadata = Prototypes.load(entry.prototypes_file)
            if not is_same_model(metadata["embedder"], embedder):
                raise BadInput(f"the prototypes of {name} come from {metadata['embedder']}, not {embedder}")
        return cls(library, config)

    def find_nearest(self, observed: Prototypes, exclude: Collection[str] = ()) -> dict[str, float]:
        """Return the distances of up to K world models to `observed`, by name and nearest first.

        The world models named in `exclude` are skipped.
        """
        if unknown_names := set(exclude) - set(self.names):
            raise BadInput(
                f"exclude names {', '.join(sorted(unknown_names))}, which the library doesn't have"
            )
        query = self._apply_weighting(observed.reduce_k_center(self._config.prototypes))
        candidates = np.flatnonzero([name not in exclude for name in self.names])
        if not len(candidates):
            raise BadInput("exclude leaves no world model to retrieve")
        k = self._config.k
        costs = self._bounds.compute_costs(query)
        lower_bounds = self._bounds.compute_relaxed_bound(costs, query)
        ranked: list[tuple[float, str]] = []
        while len(candidates):
            row = candidates[lower_bounds[candidates].argmin()]
            candidates = candidates[candidates != row]
            if self._config.weighting == "free":
                distance = compute_relaxed_wasserstein(self._library[row], query)
            else:
                distance, potentials = solve_transport(self._library[row], query)
                dual_bounds = self._bounds.compute_dual_bound(costs, query, potentials, candidates)
                lower_bounds[candidates] = np.maximum(lower_bounds[candidates], dual_bounds)
            insort(ranked, (distance, self.names[row]))
            if len(ranked) >= k:
                candidates = candidates[lower_bounds[candidates] <= ranked[k - 1][0] * (1 + 1e-9) + 1e-12]
        return {name: distance for distance, name in ranked[:k]}

    def _apply_weighting(self, prototypes: Prototypes) -> Prototypes:
        return prototypes.with_uniform_mass() if self._config.weighting == "uniform" else prototypes
