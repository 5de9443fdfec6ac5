"""The registry of methods. Shared packages reach a method only through these import paths."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MethodPaths:
    """Import paths for `pkgutil.resolve_name`, so that neither method imports the other's libraries."""

    recipe_class: str
    """Its subclass of `Recipe`."""
    artifacts_module: str
    """A module with the functions of `pipeline.run_directory.ArtifactChecks`."""
    factory: str
    """A callable that takes a run and a recipe, and returns its `pipeline.method.Method`."""


DEFAULT_METHOD = "implanting"
METHODS = {
    "implanting": MethodPaths(
        "wormi_ray.implanting.config:ImplantingRecipe",
        "wormi_ray.implanting.pipeline.artifacts",
        "wormi_ray.implanting.pipeline.factory:create_method",
    ),
    "search": MethodPaths(
        "wormi_ray.search.config:SearchRecipe",
        "wormi_ray.search.pipeline.artifacts",
        "wormi_ray.search.pipeline.method:SearchMethod",
    ),
}
