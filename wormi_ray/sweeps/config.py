"""The sweep configuration, and the recipe of each trial."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from wormi_ray.config.base import BaseConfig
from wormi_ray.config.loader import apply_overrides, build_recipe, read_config_tree, validate_config
from wormi_ray.config.recipe import EnvArgs, EvaluationConfig, Name, Recipe
from wormi_ray.utils.errors import BadInput, prefix_errors
from wormi_ray.utils.uris import redact_uris

MAX_TRIALS = 10_000


class ParameterSpace(BaseConfig):
    """The values of one setting: a list, or a range. A range with integer bounds samples integers."""

    values: Annotated[list[JsonValue], Field(min_length=1)] | None = None
    low: int | float | None = None
    high: int | float | None = None
    log: bool = False

    @model_validator(mode="after")
    def _check_list_or_range(self) -> Self:
        if self.values:
            if (self.low, self.high) != (None, None):
                raise ValueError(
                    f"values is set with low={self.low} and high={self.high}: give a list or a range"
                )
        elif self.low is None or self.high is None or self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError(
                f"low is {self.low} and high is {self.high}: expected low < high, and low > 0 if log is true"
            )
        return self

    @property
    def examples(self) -> list[Any]:
        """The listed values, or the two bounds of the range."""
        return self.values or [self.low, self.high]


def _normalize_parameter(value: Any) -> Any:
    return value if isinstance(value, dict) else {"values": value if isinstance(value, list) else [value]}


class ValidationConfig(EvaluationConfig):
    """The splits and episodes on which trials are scored."""

    splits: Annotated[dict[Name, EnvArgs], Field(min_length=1)]
    seed: NonNegativeInt = 100_000


class AshaConfig(BaseConfig):
    """Early stopping by asynchronous successive halving (ASHA)."""

    rounds: Annotated[int, Field(ge=2)] = 4
    """The number of parts into which the validation episodes are divided."""
    reduction: Annotated[float, Field(gt=1)] = 2


class SweepConfig(BaseConfig):
    """The contents of a sweep's YAML file."""

    description: str = ""
    recipe: str
    """A shipped recipe, a YAML file, or a run, whose world models are then used as they are."""
    set: dict[str, JsonValue] = {}
    space: Annotated[
        dict[str, Annotated[ParameterSpace, BeforeValidator(_normalize_parameter)]], Field(min_length=1)
    ]
    algorithm: Literal["grid", "random", "optuna"] = "grid"
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 16
    """Ignored by a grid search, which runs one trial per grid point."""
    asha: AshaConfig | None = None
    metric: Literal["success_rate", "subgoal_rate", "mean_return", "mean_steps"] = "success_rate"
    validation: ValidationConfig
    at_once: PositiveInt | None = None
    """The maximum number of concurrent trials. By default, one per CPU or GPU."""

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        for key, parameter in self.space.items():
            if self.algorithm == "grid" and not parameter.values:
                raise ValueError(f"space.{key} is a range, but a grid needs a list of values")
            if key.partition(".")[0] in ("evaluation", "method"):
                raise ValueError(f"space.{key} would change what the trials are scored on")
            if redact_uris(parameter.values) != parameter.values:  # Tune logs every trial's values
                raise ValueError(f"space.{key} has a URI with a secret: pass credentials in the environment")
        return self

    @property
    def rounds(self) -> int:
        return self.asha.rounds if self.asha else 1

    def generate_examples(self) -> Iterator[dict[str, Any]]:
        """Yield trial values that cover each example of each setting, with the others at their first."""
        first_values = {key: parameter.examples[0] for key, parameter in self.space.items()}
        for key, parameter in self.space.items():
            yield from (first_values | {key: value} for value in parameter.examples)


def load_sweep(file: Path, overrides: Mapping[str, Any]) -> SweepConfig:
    """Load the sweep in `file`. A key of `overrides` that is no sweep field overrides the recipe."""
    if not file.is_file():
        raise BadInput(f"{file} is not a file: tune_configs/ has sweeps to start from")
    tree = read_config_tree(file, "sweep")
    for key, value in overrides.items():
        section, _, subkey = key.partition(".")
        if section not in SweepConfig.model_fields:
            section = "set"
            subkey = key
        if section in ("set", "space") and subkey:  # their keys contain dots
            key = section
            value = (tree.get(section) or {}) | {subkey: value}
        tree = apply_overrides(tree, {key: value})
    return validate_config(SweepConfig, tree)


def build_trial_recipe(base_recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """Apply a trial's `values`, keyed by dotted setting name, to `base_recipe`."""
    with prefix_errors("space"):
        return build_recipe(base_recipe.model_dump(mode="json"), values)
