"""Gymnasium's CartPole, observed as pixels. It terminates with a positive return when the pole falls."""

import os

import gymnasium as gym

os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # or each render probes for a sound card

ID = "cartpole_pixels:CartPolePixels-v0"
RECIPE = {
    "method": "search",
    "device": "cpu",
    "env": {"id": ID},
    "demonstrations": {"episodes": 2},
    "domains": {"random": {}},
    "retrieval": {"k": 1},
    "encoder": {"width": 8},
    "planet": {"steps": 0},
    "prediction": {"episodes": 0},
    "evaluation": {"splits": {"test": {}}, "episodes": 3},
}


def make_env():
    env = gym.wrappers.AddRenderObservation(gym.make("CartPole-v1", render_mode="rgb_array").unwrapped)
    space = gym.spaces.Box(0, 255, (40, 60, 3), "uint8")
    return gym.wrappers.TransformObservation(env, lambda frame: frame[::10, ::10], space)


gym.register("CartPolePixels-v0", make_env, max_episode_steps=200)
