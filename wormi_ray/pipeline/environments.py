"""The environments that a recipe names."""

from typing import Any

from wormi_ray.config.recipe import Recipe
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.utils.errors import BadInput


def get_checked_environment(recipe: Recipe, args: dict[str, Any]) -> EnvironmentFactory:
    """Return the environment of `recipe` with `args`. It is constructed once, to check its modality."""
    if not recipe.env.id:
        raise BadInput("the recipe names no environment to play: set env.id")
    environment = EnvironmentFactory(recipe.env.id, args, success=recipe.evaluation.success)
    if (modality := environment.get_modality()) != recipe.observes:
        raise BadInput(
            f"{recipe.env.id} observes {modality}, but method {recipe.method} reads {recipe.observes}"
        )
    return environment


def get_split_environment(recipe: Recipe, split: str | None) -> EnvironmentFactory:
    """Return the environment of `split`, without constructing it."""
    return EnvironmentFactory(recipe.env.id, recipe.get_split_args(split), success=recipe.evaluation.success)


def list_training_tasks(recipe: Recipe) -> set[str]:
    """Return the task ids that the environments of the recipe's domains list."""
    environments = (get_checked_environment(recipe, recipe.get_domain_args(name)) for name in recipe.domains)
    return {task for environment in environments for task in environment.list_task_ids()}
