"""Experiment scales: `quick` takes seconds, `cpu` suits 2 cores, and `paper` uses the papers' settings."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from wormi_ray.config.loader import SHIPPED_RECIPES, apply_overrides, build_recipe, read_config_tree
from wormi_ray.config.recipe import Recipe
from wormi_ray.experiments.registry import Scale

_PAPER_RECIPES = {
    "virtualhome-cpu": "virtualhome-paper",
    "alfworld-held-out": "alfworld-paper",
    "supertuxkart": "supertuxkart-paper",
    "atari": "atari-paper",
    "crafter": "crafter-paper",
}
_SMALL_VAE = {"kind": "vae", "frames": 12_288, "epochs": 12, "batch_size": 64, "learning_rate": 1e-3}
_PREDICTION_START_COUNT = 100
_QUICK_LIMITS = {
    "steps": 2,
    "episodes": 2,
    "meta_steps": 1,
    "inner_steps": 1,
    "epochs": 1,
    "frames": 64,
    "starts": 3,
    "candidates": 4,
    "elites": 2,
    "iterations": 1,
}
_QUICK_EPISODE_STEPS = {"text": 3, "frames": 36}


def load_experiment_recipe(scale: Scale, name: str, overrides: Mapping[str, Any]) -> Recipe:
    """Load the shipped recipe `name` for `scale`, and apply the user's `overrides` last.

    KL divergence needs a σ, so a search recipe gets a VAE encoder. The papers' recipes already have one.
    """
    tree = read_config_tree(
        SHIPPED_RECIPES[_PAPER_RECIPES.get(name, name) if scale == "paper" else name], "recipe"
    )
    if tree.get("method") == "search":
        encoder = {} if scale == "paper" else {"encoder": _SMALL_VAE}
        tree = apply_overrides(tree, encoder | {"prediction.starts": _PREDICTION_START_COUNT})
    return build_recipe(tree, overrides)


def scale_recipe(scale: Scale, recipe: Recipe) -> Recipe:
    """Reduce `recipe` to a smoke test if `scale` is "quick", and otherwise return it unchanged."""
    if scale != "quick":
        return recipe
    step_limit = _QUICK_EPISODE_STEPS[recipe.observes]
    tree = apply_overrides(recipe.model_dump(mode="json"), {"env.args.max_episode_steps": step_limit})
    if recipe.observes == "frames":
        tree["domains"] = dict(islice(tree["domains"].items(), 1))
    return build_recipe(_apply_limits(tree, _QUICK_LIMITS | {"max_episode_steps": step_limit}), None)


def _apply_limits(tree: dict[str, Any], limits: Mapping[str, int]) -> dict[str, Any]:
    def limit_value(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _apply_limits(value, limits)
        if key not in limits:
            return value
        return limits[key] if value is None else min(value, limits[key])

    return {key: limit_value(key, value) for key, value in tree.items()}
