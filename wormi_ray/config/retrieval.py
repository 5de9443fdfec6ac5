"""The retrieval settings that both methods share."""

from typing import Literal

from pydantic import PositiveInt

from wormi_ray.config.base import BaseConfig

Weighting = Literal["mass", "uniform", "free"]


class RetrievalConfig(BaseConfig):
    """How world models are selected from the library at each step."""

    k: PositiveInt = 3
    """K: the number of world models retrieved at each step. The default is capped at N."""
    n: PositiveInt | None = None
    """N: only the first N domains get a world model, or all if `null`. The primer or encoder still trains on
    all domains."""
    prototypes: PositiveInt = 64
    """The number of prototypes per world model."""
    weighting: Weighting = "mass"
    """The weights of a world model's prototypes in the Wasserstein distance. `mass` uses each cluster's mass.
    `uniform` uses equal weights, under which the bound of equation 4 can fail. `free` uses the weights that
    minimize the distance to the observation (relaxed transport)."""
