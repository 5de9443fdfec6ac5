"""Gymnasium environments, with their scripted experts. Importing this package registers them."""

import gymnasium as gym

from wormi_envs.transcript import Transcript

__all__ = ["Transcript"]

gym.register("wormi/ALFWorld-v0", "wormi_envs.alfworld:ALFWorldEnv", max_episode_steps=50)
gym.register("wormi/VirtualHome-v0", "wormi_envs.virtualhome:VirtualHomeEnv", max_episode_steps=30)
gym.register(
    "wormi/SuperTuxKart-v0",
    "wormi_envs.supertuxkart:SuperTuxKartEnv",
    max_episode_steps=2500,
    nondeterministic=True,
)
gym.register("wormi/Atari-v0", "wormi_envs.atari:ResizedAtariEnv", max_episode_steps=2500)
gym.register(
    "wormi/Crafter-v0", "wormi_envs.crafter:CrafterEnv", max_episode_steps=2500, nondeterministic=True
)
