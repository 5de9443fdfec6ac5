"""ALFWorld: text-based household tasks, on the official games or on generated ones."""

from wormi_envs.alfworld.env import ALFWorldEnv

__all__ = ["ALFWorldEnv"]
