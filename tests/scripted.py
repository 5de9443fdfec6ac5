"""Environments that return whatever their arguments say, and record the actions that they receive."""

import gymnasium as gym
import numpy as np

TEXT_ID = "scripted:ScriptedText-v0"
FRAMES_ID = "scripted:ScriptedFrames-v0"
FRAME = np.arange(8 * 8 * 3, dtype=np.uint8).reshape(8, 8, 3)


class Scripted(gym.Env):
    """Returns its attributes from `reset` and `step`. `values` overrides them."""

    def __init__(self, **values):
        self.observation_space = gym.spaces.Text(40)
        self.action_space = gym.spaces.Text(40)
        self.first_observation = "A bell."
        self.reset_returns_info = True
        self.step_length = 5
        self.reward = 0.0
        self.terminated = False
        self.truncated = False
        self.info = {}
        self.expert = "ring"
        self.actions = []
        vars(self).update(values)
        vars(self).setdefault("observation", self.first_observation)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return (self.first_observation, self.info) if self.reset_returns_info else self.first_observation

    def step(self, action):
        self.actions.append(action)
        return (self.observation, self.reward, self.terminated, self.truncated, self.info)[: self.step_length]

    def expert_action(self):
        return self.expert


gym.register("ScriptedText-v0", "scripted:Scripted", max_episode_steps=3)
gym.register(
    "ScriptedFrames-v0",
    "scripted:Scripted",
    max_episode_steps=3,
    kwargs={
        "observation_space": gym.spaces.Box(0, 255, FRAME.shape, np.uint8),
        "action_space": gym.spaces.Discrete(3),
        "first_observation": FRAME,
        "expert": 0,
    },
)
CONTROLS = gym.spaces.Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))
CAR_ID = "scripted:ScriptedCar-v0"
gym.register(
    "ScriptedCar-v0",
    "scripted:Scripted",
    max_episode_steps=6,
    kwargs=gym.spec("ScriptedFrames-v0").kwargs | {"action_space": CONTROLS, "expert": [0, 0.3, 0]},
)
