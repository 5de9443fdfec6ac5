"""Latent vectors, and the squared L2 distance and KL divergence between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wormi_ray.utils.errors import BadInput

FloatArray = NDArray[np.floating]
_MAX_MAGNITUDE = 1e18  # its square still fits in float32


@dataclass(frozen=True)
class Latents:
    """Diagonal Gaussians, or points (`std` is None) if the encoder is deterministic."""

    mean: FloatArray  # [..., latent_dim]
    std: FloatArray | None = None

    @classmethod
    def from_arrays(cls, mean: Any, std: Any) -> Self:
        """Validate the array-likes `mean` and `std` [rows, latent_dim]. `std` may be None."""
        mean = _validate_array(mean, "mean")
        if std is None:
            return cls(mean)
        std = _validate_array(std, "std")
        if std.shape != mean.shape:
            raise BadInput(f"std has shape {std.shape}, expected the shape of mean, {mean.shape}")
        if std.size and std.min() < 1 / _MAX_MAGNITUDE:
            raise BadInput(
                f"std must be at least {1 / _MAX_MAGNITUDE:g}, "
                f"but row {std.min(1).argmin()} has {std.min():g}"
            )
        return cls(mean, std)

    @classmethod
    def from_parts(cls, parts: Sequence[Self], join: Any = np.concatenate, axis: int = 0) -> Self:
        """Combine `parts` along `axis` with `join`, which is `np.concatenate` or `np.stack`."""
        std = None if parts[0].std is None else join([part.std for part in parts], axis)
        return cls(join([part.mean for part in parts], axis), std)

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, index: Any) -> Latents:
        return Latents(self.mean[index], None if self.std is None else self.std[index])

    def compute_weighted_mean(self, weights: FloatArray) -> Latents:
        """Reduce [..., k, latent_dim] to [..., latent_dim] with `weights` [..., k] that sum to 1."""

        def average(values: FloatArray) -> FloatArray:
            return (values * weights[..., None]).sum(-2).astype(np.float32)

        return Latents(average(self.mean), None if self.std is None else average(self.std))


def compute_squared_l2(stored: Latents, query: Latents) -> NDArray[np.float64]:
    """Compute the squared L2 distance between the means of `stored` and `query`, over the last axis."""
    difference = np.subtract(stored.mean, query.mean, dtype=np.float64)
    return np.square(difference, out=difference).sum(-1)


def compute_kl_divergence(stored: Latents, query: Latents) -> NDArray[np.float64]:
    """Compute KL(`stored` ‖ `query`) in nats over the last axis: the distance of Replay-KL."""
    assert stored.std is not None and query.std is not None
    variance_ratio = np.divide(stored.std, query.std, dtype=np.float64) ** 2
    scaled_difference = np.subtract(stored.mean, query.mean, dtype=np.float64) / query.std
    return (variance_ratio - 1 - np.log(variance_ratio) + scaled_difference**2).sum(-1) / 2


def _validate_array(values: Any, name: str) -> FloatArray:
    array = np.atleast_2d(values)
    if array.ndim != 2 or array.dtype.kind not in "iuf" or not array.shape[1]:
        raise BadInput(f"{name} is {array.dtype} {array.shape}, expected numbers of shape (rows, latent_dim)")
    if array.size and not -_MAX_MAGNITUDE < array.min() <= array.max() < _MAX_MAGNITUDE:
        row = (~(np.abs(array) < _MAX_MAGNITUDE)).any(1).argmax()
        raise BadInput(f"{name} holds NaN, infinity or a magnitude above {_MAX_MAGNITUDE:g}, in row {row}")
    return array.astype(np.result_type(array, np.float32), copy=False)
