"""k-center prototypes (equation 3) and the Wasserstein distance between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import ot
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file
from scipy.spatial.distance import cdist

from wormi_ray.storage.atomic import replace_atomically, wrap_read_errors
from wormi_ray.storage.metadata import FORMAT_VERSION, check_version


@dataclass(frozen=True)
class Prototypes:
    """Weighted points that summarize a set of embeddings, each within `radius` of its assigned point."""

    points: NDArray[np.floating]  # [k, embedding_dim]
    mass: NDArray[np.float64]  # [k], the number of embeddings that each point represents
    radius: float = 0.0

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Return the union of `parts`, summing the mass of equal points."""
        points = np.concatenate([part.points for part in parts])
        # np.unique sorts, so the result does not depend on the order of the shards.
        points, assignments = np.unique(points, axis=0, return_inverse=True)
        mass = np.bincount(assignments, np.concatenate([part.mass for part in parts]))
        return cls(points, mass.astype(np.float64), max(part.radius for part in parts))

    def reduce_k_center(self, k: int) -> Prototypes:
        """Select at most `k` points by greedy k-center (equation 3), starting from the largest mass.

        The covering radius is at most twice the optimum.
        """
        if len(self.points) <= k:
            return self
        centers: list[int] = []
        min_distances = np.full(len(self.points), np.inf)
        assignments = np.zeros(len(self.points), dtype=int)
        while len(centers) < k and min_distances.max() > 0:
            center = int(min_distances.argmax() if centers else self.mass.argmax())
            distances = np.linalg.norm(self.points - self.points[center], axis=1)
            assignments[distances < min_distances] = len(centers)
            min_distances = np.minimum(min_distances, distances)
            centers.append(center)
        mass = np.bincount(assignments, self.mass).astype(np.float64)
        return Prototypes(self.points[centers], mass, self.radius + float(min_distances.max()))

    @property
    def weights(self) -> NDArray[np.float64]:
        """`mass` normalized to sum to 1."""
        return self.mass / self.mass.sum()

    def with_uniform_mass(self) -> Prototypes:
        """Return the same points with a mass of 1 each."""
        return Prototypes(self.points, np.ones_like(self.mass), self.radius)

    def save(self, path: Path, embedder: str, fingerprint: str) -> None:
        """Write a safetensors file at `path`, with `embedder` and `fingerprint` as its metadata."""
        metadata = {"format_version": str(FORMAT_VERSION), "embedder": embedder, "fingerprint": fingerprint}
        with replace_atomically(path) as staging_path:
            arrays: dict[str, np.ndarray] = {
                "points": self.points,
                "mass": self.mass,
                "radius": np.array(self.radius),
            }
            save_file(arrays, staging_path, metadata)

    @classmethod
    def load(cls, path: Path) -> tuple[Self, dict[str, str]]:
        """Return the prototypes stored at `path`, and the file's metadata."""
        with wrap_read_errors(path), safe_open(path, "numpy") as file:
            check_version(int(file.metadata()["format_version"]), path)
            points, mass, radius = map(file.get_tensor, ("points", "mass", "radius"))
            return cls(points, mass, float(radius)), file.metadata()


def compute_relaxed_wasserstein(free: Prototypes, fixed: Prototypes) -> float:
    """Return the minimum 1-Wasserstein distance to `fixed` over all weightings of `free`.

    At the minimum, each point of `fixed` is transported to its nearest point of `free`.
    """
    return float(np.average(cdist(free.points, fixed.points).min(0), weights=fixed.mass))


def compute_wasserstein(first: Prototypes, second: Prototypes) -> float:
    """Return the exact 1-Wasserstein distance between `first` and `second` under the L2 metric."""
    return solve_transport(first, second)[0]


def solve_transport(first: Prototypes, second: Prototypes) -> tuple[float, NDArray[np.float64]]:
    """Return the 1-Wasserstein distance, and the dual potential of each point of `second`."""
    cost = cdist(first.points, second.points)
    _, log = ot.emd(first.weights, second.weights, cost, log=True, center_dual=False, check_marginals=False)
    return float(log["cost"]), log["v"]
