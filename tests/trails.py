"""A user-defined pixel environment. At each position one action moves forward, and the others back."""

import zlib

import gymnasium as gym
import numpy as np

ID = "trails:Trails-v0"
LENGTH = 30
TRAILS = {name: {"trail": name} for name in ("forest", "desert")}
RECIPE = {
    "method": "search",
    "device": "cpu",
    "env": {"id": ID},
    "demonstrations": {"episodes": 8, "noise": 0.1},
    "domains": TRAILS,
    "encoder": {"width": 64},
    "planet": {"steps": 5, "hidden": 16},
    "prediction": {"episodes": 1, "horizon": 5, "starts": 10},
    "evaluation": {"splits": TRAILS, "episodes": 4, "batch_size": 2},
    "comparison": {
        "episodes": 1,
        "planners": {
            "blind": {"kind": "open_loop", "horizon": 4},
            "planet": {"kind": "planet", "cem": {"candidates": 8, "elites": 2, "iterations": 1}},
        },
    },
}


class Trails(gym.Env):
    """Walk `LENGTH` positions along a trail, whose name seeds its frames and forward actions."""

    observation_space = gym.spaces.Box(0, 255, (24, 32, 3), np.uint8)

    def __init__(self, trail="forest"):
        rng = np.random.default_rng(zlib.crc32(trail.encode()))
        self.action_space = gym.spaces.Discrete(3)
        self.views = rng.integers(0, 240, (LENGTH + 1, 3, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
        self.forward_actions = rng.integers(3, size=LENGTH + 1)
        self.screen = np.zeros_like(self.views[0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(3))
        return self._render_frame(), {"won": False}

    def step(self, action):
        previous_position = self.position
        self.position = max(self.position + (1 if action == self.expert_action() else -1), 0)
        won = self.position == LENGTH
        return self._render_frame(), self.position - previous_position, won, False, {"won": won}

    def expert_action(self):
        return int(self.forward_actions[self.position])

    def _render_frame(self):
        self.screen[:] = self.views[self.position] + self.np_random.integers(8, size=3, dtype=np.uint8)
        return self.screen  # always the same array, as some simulators' frames are


gym.register("Trails-v0", "trails:Trails", max_episode_steps=80)
