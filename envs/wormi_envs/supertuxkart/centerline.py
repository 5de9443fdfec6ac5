"""The centerline of a track. The reward and the expert use it; a policy never observes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Centerline:
    """The main loop of the track's nodes, without side roads. Distances are in meters from the start line."""

    def __init__(self, track: Any) -> None:
        successors = track.successors
        loop = [0]
        while (next_node := successors[loop[-1]][0]) not in loop:
            loop.append(next_node)
        self.length = float(track.length)
        self._segments = np.array(track.path_nodes)
        self._start_distances = np.array(track.path_distance)[:, 0]
        self.distances = self._start_distances[loop]
        self._points = self._segments[loop, 0]

    def compute_distance(self, kart: Any) -> float:
        """Return the distance of `kart` along the centerline.

        The engine's own value is not updated off the road, and is not reset by a restart.
        """
        start, end = self._segments[kart.node]
        length = max(float(np.linalg.norm(end - start)), 1e-6)
        offset = np.clip((np.array(kart.location) - start) @ (end - start) / length, 0, length)
        return float(self._start_distances[kart.node] + offset)

    def count_passed_nodes(self, distance: float) -> int:
        """Return the number of nodes before `distance`."""
        return int(np.searchsorted(self.distances, distance))

    def interpolate_point(self, distance: float) -> NDArray[np.float64]:
        """Return the position at `distance`, of shape [3], wrapping around the loop."""
        return np.array(
            [np.interp(distance, self.distances, axis, period=self.length) for axis in self._points.T]
        )
