"""VirtualHome as a text game, played on the scene graphs that its Unity simulator exports."""

from wormi_envs.virtualhome.env import VirtualHomeEnv

__all__ = ["VirtualHomeEnv"]
