"""Line chart geometry: axis ticks and smoothed points."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

MAX_INTERVALS = 5
MAX_POINTS = 150

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """An axis from zero to a round number."""

    ticks: Sequence[float]

    @classmethod
    def from_maximum(cls, maximum: float, min_interval: float) -> Axis:
        """Build an axis that covers `maximum`, with ticks at least `min_interval` apart."""
        raw_interval = max(maximum / MAX_INTERVALS, min_interval)
        power = 10.0 ** math.floor(math.log10(raw_interval))
        interval = next(multiple * power for multiple in (1, 2, 5, 10) if multiple * power >= raw_interval)
        return cls([index * interval for index in range(max(math.ceil(maximum / interval), 1) + 1)])

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` as a fraction of the axis length."""
        return value / self.ticks[-1]


@dataclass(frozen=True)
class Chart:
    """The axes and named lines of a chart."""

    x: Axis
    y: Axis
    lines: Mapping[str, Sequence[Point]]
    window: int
    """The size of the moving-mean window, in steps."""


def build_line_chart(loss_history: Sequence[Mapping[str, float]], smooth: bool = True) -> Chart | None:
    """Build a chart with a line for each loss name in `loss_history`, or return None if it has none.

    A step may lack some names. With `smooth`, each point is a moving mean.
    """
    losses: dict[str, list[Point]] = {}
    for step, step_losses in enumerate(loss_history, start=1):
        for name, loss in step_losses.items():
            losses.setdefault(name, []).append((step, loss))
    if not losses:
        return None
    radius = math.isqrt(len(loss_history)) // 2 if smooth else 0
    lines = {name: _compute_moving_mean(points, radius) for name, points in losses.items()}
    max_loss = max(loss for points in lines.values() for _, loss in points)
    return Chart(
        Axis.from_maximum(len(loss_history), 1), Axis.from_maximum(max_loss, 1e-4), lines, 2 * radius + 1
    )


def _compute_moving_mean(points: Sequence[Point], radius: int) -> list[Point]:
    last_index = len(points) - 1
    indices = [*range(0, last_index, math.ceil(len(points) / MAX_POINTS)), last_index]
    return [
        (points[index][0], fmean(loss for _, loss in points[max(index - radius, 0) : index + radius + 1]))
        for index in indices
    ]
