"""The Gymnasium environment for SuperTuxKart."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from wormi_envs.supertuxkart.centerline import Centerline
from wormi_envs.supertuxkart.engine import CRASHING_TRACKS, get_engine
from wormi_envs.supertuxkart.expert import ACCELERATE, BRAKE, LEFT, RIGHT, Autopilot, get_orientation

NODE_REWARD = 0.1
FINISH_REWARD = 20.0
START_OFFSET_METERS = 1.0
START_YAW_DEGREES = 20.0
_WARMUP_STEPS = 5

Frame = NDArray[np.uint8]


class SuperTuxKartEnv(gym.Env[Frame, int]):
    """One solo lap of `track` from a random start, with the paper's actions and rewards.

    Observations are RGB frames of shape [size, size, 3]. `graphics` is `ld`, `sd` or `hd`.
    """

    one_a_process = True

    def __init__(self, track: str = "lighthouse", graphics: str = "ld", size: int = 64) -> None:
        if not (isinstance(size, int) and 16 <= size <= 2048):
            raise ValueError(f"size must be an integer from 16 to 2048 pixels, got {size!r}")
        self._engine = get_engine(graphics, size)
        if track in CRASHING_TRACKS:
            raise ValueError(f"the track {track} crashes PySuperTuxKart2: choose another")
        if track not in self._engine.tracks:
            raise ValueError(f"unknown track {track!r}: choose from {', '.join(self._engine.tracks)}")
        self._track = track
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.action_space: Any = gym.spaces.Discrete(9)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        stk = self._engine.stk
        self._engine.start_race(self._track, owner=self)
        track = stk.Track()
        track.update()
        self._world = stk.WorldState()
        self._centerline = Centerline(track)
        self._step_engine(stk.Action())
        while self._world.phase != stk.WorldState.Phase.GO_PHASE:
            self._step_engine(stk.Action())
        self._randomize_start_pose()
        for _ in range(_WARMUP_STEPS):
            self._step_engine(stk.Action())
        self._autopilot = Autopilot(self._centerline)
        self._passed_node_count = 0
        self._lap_position = self._centerline.compute_distance(self._kart)
        self._distance = self._wrap_distance(self._lap_position)
        return self._get_frame(), self._get_info()

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        if self._engine.owner is not self:
            raise RuntimeError("a process runs one race at a time, and another has begun: call reset()")
        if not self.action_space.contains(action):
            raise ValueError(f"action must be an integer from 0 to 8, got {action!r}")
        steering = action % 3
        pedal = action - steering
        steer = {LEFT: -1, RIGHT: 1}.get(steering, 0)
        controls = {"steer": steer, "acceleration": float(pedal == ACCELERATE), "brake": bool(pedal == BRAKE)}
        self._step_engine(self._engine.stk.Action(**controls))
        self._autopilot.observe(self._kart)
        previous_position = self._lap_position
        self._lap_position = self._centerline.compute_distance(self._kart)
        self._distance += self._wrap_distance(self._lap_position - previous_position)
        previous_node_count = self._passed_node_count
        self._passed_node_count = max(
            self._passed_node_count, self._centerline.count_passed_nodes(self._distance)
        )
        info = self._get_info()
        reward = NODE_REWARD * (self._passed_node_count - previous_node_count)
        if info["won"]:
            reward += FINISH_REWARD
        return self._get_frame(), reward, info["won"], False, info

    def expert_action(self) -> int:
        """Return the scripted expert's action in the current state. Use it only for demonstrations."""
        return self._autopilot.select_action(self._kart)

    def _randomize_start_pose(self) -> None:
        """Perturb the start pose, or laps would be identical: the engine's seed doesn't affect physics."""
        lateral, backward, yaw = self.np_random.uniform([-1, 0, -1], 1)
        rotation = get_orientation(self._kart)
        location = (
            np.array(self._kart.location) + rotation.apply([lateral, 0, -backward]) * START_OFFSET_METERS
        )
        rotation *= Rotation.from_euler("y", yaw * START_YAW_DEGREES, degrees=True)
        self._engine.stk.WorldState.set_kart_location(0, location.tolist(), rotation.as_quat().tolist())

    def _step_engine(self, action: Any) -> None:
        self._engine.race.step(action)
        self._world.update()
        self._kart = self._world.karts[0]

    def _wrap_distance(self, distance: float) -> float:
        """Wrap a displacement along the loop to [-length / 2, length / 2)."""
        half_length = self._centerline.length / 2
        return (distance + half_length) % (2 * half_length) - half_length

    def _get_frame(self) -> Frame:
        return np.array(self._engine.race.render_data[0].image)

    def _get_info(self) -> dict[str, Any]:
        return {
            "won": self._kart.finished_laps > 0,
            "subgoals_done": self._passed_node_count,
            "subgoals_total": len(self._centerline.distances),
            "task_type": self._track,
            "task_id": self._track,
        }
