"""A scripted expert for demonstrations. It reads the kart's position, which a policy can't observe."""

import math
from collections import deque
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from wormi_envs.supertuxkart.centerline import Centerline

# An action is the sum of a pedal value and a steering value.
COAST = 0
BRAKE = 3
ACCELERATE = 6
STRAIGHT = 0
LEFT = 1
RIGHT = 2

_LOOKAHEAD_METERS = 4
_LOOKAHEAD_SECONDS = 0.4
_DEAD_ZONE_RADIANS = 0.1
_SHARP_TURN_RADIANS = 0.6
_STUCK_METERS_PER_SECOND = 2
_CORNERING_METERS_PER_SECOND = 10
_STUCK_WINDOW_STEPS = 8
_REVERSE_STEPS = 10


def get_orientation(kart: Any) -> Rotation:
    """Return the rotation from the frame of `kart` to the world frame."""
    # The engine reports the inverse rotation.
    return Rotation.from_quat(np.array(kart.rotation), scalar_first=True).inv()


class Autopilot:
    """Steers toward a lookahead point on the centerline, and reverses when the kart is stuck."""

    def __init__(self, centerline: Centerline) -> None:
        self._centerline = centerline
        self._recent_speeds: deque[float] = deque(maxlen=_STUCK_WINDOW_STEPS)
        self._reverse_steps_left = 0

    def observe(self, kart: Any) -> None:
        """Update the stuck detector with the speed of `kart`. Call it once per step."""
        self._reverse_steps_left = max(self._reverse_steps_left - 1, 0)
        self._recent_speeds.append(abs(kart.speed))
        if (
            len(self._recent_speeds) == _STUCK_WINDOW_STEPS
            and max(self._recent_speeds) < _STUCK_METERS_PER_SECOND
        ):
            self._reverse_steps_left = _REVERSE_STEPS
            self._recent_speeds.clear()

    def select_action(self, kart: Any) -> int:
        """Return the action for the current state of `kart`."""
        lookahead = _LOOKAHEAD_METERS + _LOOKAHEAD_SECONDS * max(kart.speed, 0)
        target = self._centerline.interpolate_point(self._centerline.compute_distance(kart) + lookahead)
        right, _, forward = get_orientation(kart).inv().apply(target - np.array(kart.location))
        bearing = math.atan2(right, forward)
        if self._reverse_steps_left:
            return BRAKE + (LEFT if bearing > 0 else RIGHT)
        steering = STRAIGHT if abs(bearing) < _DEAD_ZONE_RADIANS else RIGHT if bearing > 0 else LEFT
        if abs(bearing) > _SHARP_TURN_RADIANS and kart.speed > _CORNERING_METERS_PER_SECOND:
            return BRAKE + steering
        return ACCELERATE + steering
