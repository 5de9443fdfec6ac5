"""Recovery when the frames stop changing. Like a planner, it uses only frames and the agent's actions."""

import zlib
from typing import Any

from wormi_ray.data.actions import Actions, conform_actions, get_action
from wormi_ray.knn.latents import Latents, compute_squared_l2
from wormi_ray.search.config import StuckRecoveryConfig


def plan_recovery(
    reference: Latents,
    latest: Latents,
    past_actions: Actions,
    mean_step_distance: float,
    config: StuckRecoveryConfig,
) -> list[Any]:
    """Return `config.steps` repeats of a recovery action if the agent is stuck, and otherwise an empty plan.

    `reference` and `latest` are the latents [latent_dim] of two frames `config.patience` steps apart.
    """
    if compute_squared_l2(latest, reference) > (config.still * mean_step_distance) ** 2:
        return []
    recovery_actions = conform_actions(config.actions, past_actions, len(config.actions))
    component_axes = tuple(range(2, past_actions.ndim + 1))
    if (past_actions[-config.patience :, None] == recovery_actions).all(component_axes).any():
        return []  # reversing and then advancing also returns to an earlier frame
    index = zlib.crc32(latest.mean.tobytes()) % len(recovery_actions)
    return [get_action(recovery_actions, index)] * config.steps
