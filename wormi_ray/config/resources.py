"""The CPUs and GPUs that a run requests from Ray."""

from typing import Annotated

from pydantic import AfterValidator, Field

from wormi_ray.config.base import BaseConfig


def _check_ray_amount(amount: float) -> float:
    if amount > 1 and not amount.is_integer():
        raise ValueError(f"above 1, Ray takes whole numbers only, not {amount}")
    return amount


ResourceAmount = Annotated[float, Field(ge=0.0001), AfterValidator(_check_ray_amount)]


class ResourceConfig(BaseConfig):
    """Ray resource requests. An amount is a fraction up to 1, or a whole number."""

    task_gpus: ResourceAmount = 1.0
    """The GPUs per training or evaluation task, when the cluster has GPUs."""
    actor_cpus: ResourceAmount | None = None
    """The CPUs per world-model actor. `null` divides the cluster's CPUs evenly."""
    actor_gpus: ResourceAmount | None = None
    """The GPUs per world-model actor. `null` divides the cluster's GPUs evenly."""
