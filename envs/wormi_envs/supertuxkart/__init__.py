"""SuperTuxKart, rendered headlessly by the game's own engine."""

from wormi_envs.supertuxkart.env import SuperTuxKartEnv

__all__ = ["SuperTuxKartEnv"]
