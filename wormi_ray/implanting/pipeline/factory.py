"""The choice between the composed agent and a baseline."""

from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.implanting.pipeline.method import ImplantingMethod
from wormi_ray.pipeline.run_directory import RunDirectory


def create_method(run: RunDirectory, recipe: ImplantingRecipe) -> ImplantingMethod:
    """Return the method that builds `recipe` in `run` and loads its agent."""
    if not recipe.baseline:
        return ImplantingMethod(run, recipe)
    from wormi_ray.implanting.pipeline.baselines import BaselineMethod  # imports transformers

    return BaselineMethod(run, recipe)
