"""95% confidence intervals, for a sample size that may be smaller than the number of episodes."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np
from scipy.special import stdtrit


def compute_wilson_interval(success_count: float, sample_count: int) -> list[float]:
    """Compute Wilson's 95% interval for the rate `success_count / sample_count`.

    Unlike the normal approximation, it is valid for rates near 0 and 1.
    """
    z = NormalDist().inv_cdf(0.975)
    center = (success_count + z**2 / 2) / (sample_count + z**2)
    margin = (
        z
        * math.sqrt(success_count * (sample_count - success_count) / sample_count + z**2 / 4)
        / (sample_count + z**2)
    )
    return [max(center - margin, 0.0), min(center + margin, 1.0)]


def compute_student_interval(values: Sequence[float], sample_count: int) -> tuple[float, float] | None:
    """Compute Student's interval for the mean of `values`, of which `sample_count` are independent.

    Return None if `sample_count` is 1, since one sample has no variance estimate.
    """
    if sample_count < 2:
        return None
    degrees_of_freedom = sample_count - 1
    margin = float(stdtrit(degrees_of_freedom, 0.975) * np.std(values) / math.sqrt(degrees_of_freedom))
    return fmean(values) - margin, fmean(values) + margin
