"""Loading recipes from YAML and `key=value`, with a one-line message for each validation error."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from types import UnionType
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError

from wormi_ray.config.base import BaseConfig
from wormi_ray.config.recipe import Recipe
from wormi_ray.config.registry import DEFAULT_METHOD, METHODS
from wormi_ray.storage.metadata import FORMAT_VERSION, check_version
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.uris import redact_uris

MAX_YAML_BYTES = 2**18
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 32
SHIPPED_RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    """Return the file of the shipped recipe `name`, or else `name` itself as a path."""
    if name in SHIPPED_RECIPES:
        return SHIPPED_RECIPES[name]
    if not Path(name).is_file():
        raise BadInput(f"{name} is neither a file nor a shipped recipe ({', '.join(SHIPPED_RECIPES)})")
    return Path(name)


def load_recipe(path: Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read and validate the recipe at `path`, after applying `overrides`, which has dotted keys."""
    return build_recipe(read_config_tree(path, "recipe"), overrides)


def _migrate_overlapping(tree: dict[str, Any]) -> dict[str, Any]:
    """Fill in `evaluation.overlapping` for a recipe that was stored before that setting existed.

    Such a recipe lists every other setting. Only its splits with held-out names had to be disjoint.
    """
    evaluation = tree.get("evaluation")
    if not (
        {"description", "placement", "resources"} <= tree.keys()
        and isinstance(evaluation, dict)
        and evaluation.keys() == {"splits", "episodes", "seed", "batch_size"}
        and isinstance(evaluation["splits"], dict)
    ):
        return tree
    names = [name for name in map(str, evaluation["splits"]) if "unseen" not in name and name != "validation"]
    return apply_overrides(tree, {"evaluation.overlapping": names})


def build_recipe(tree: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Recipe:
    """Validate `tree` with `overrides` as a recipe. A default `retrieval.k` is capped at N."""
    tree = apply_overrides(tree, overrides or {})
    recipe = validate_config(_get_recipe_class(tree.get("method")), tree)
    if "k" not in (tree.get("retrieval") or {}) and recipe.retrieval.k > len(recipe.world_model_names):
        return build_recipe(tree, {"retrieval.k": len(recipe.world_model_names)})
    return recipe


def _get_recipe_class(method: object) -> type[Recipe]:
    """Return the recipe class of `method`, or if unknown the default one, whose error lists the methods."""
    return resolve_name(METHODS.get(str(method), METHODS[DEFAULT_METHOD]).recipe_class)


def read_config_tree(path: Path, file_kind: str) -> dict[str, Any]:
    """Read the YAML mapping at `path`, and check its format version. `file_kind` names it in errors."""
    with path.open("rb") as file:
        tree = _parse_yaml(file.read(MAX_YAML_BYTES + 1), str(path))
    if not isinstance(tree, dict):
        raise BadInput(f"{path} is not a {file_kind}: it should map settings to values")
    if isinstance(version := tree.pop("format_version", FORMAT_VERSION), int):
        check_version(version, path)
    return _migrate_overlapping(tree)


def apply_overrides(tree: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """Return `tree` with each dotted key of `overrides` set to its value. `tree` is not modified."""
    for key, value in overrides.items():
        tree = _set_nested(tree, key.split("."), value, key)
    return tree


def validate_config[ConfigType: BaseConfig](
    config_class: type[ConfigType], tree: Mapping[str, Any]
) -> ConfigType:
    """Return `tree` as a `config_class`, or raise `BadInput` for its most relevant validation error."""
    try:
        return config_class.model_validate(tree)
    except ValidationError as error:
        problems = sorted(
            error.errors(),
            key=lambda problem: (problem["loc"] != ("method",), problem["type"] != "extra_forbidden"),
        )
        raise BadInput(_format_validation_error(config_class, problems[0])) from error


def dump_recipe(recipe: Recipe) -> str:
    """Return every setting of `recipe` as YAML, without the credentials of any URI."""
    tree = {"format_version": FORMAT_VERSION, **redact_uris(recipe.model_dump(mode="json"))}
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def parse_pairs(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Parse the `key=value` strings in `pairs`, reading each value as YAML."""
    return {key: _parse_yaml(value, f"the value of {key}") for key, value in split_pairs(pairs).items()}


def split_pairs(pairs: Iterable[str] | None) -> dict[str, str]:
    """Split the `key=value` strings in `pairs`, leaving each value as text."""
    parsed = {}
    for pair in pairs or ():
        key, separator, value = pair.partition("=")
        if not (key.strip() and separator):
            raise BadInput(f"{pair!r} should be key=value")
        parsed[key.strip()] = value
    return parsed


def _parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > MAX_YAML_BYTES:
        raise BadInput(f"{source} is larger than {MAX_YAML_BYTES >> 10} KiB")
    try:
        nodes = _iter_nodes(yaml.compose(text, yaml.SafeLoader))  # an alias counts each time that it is used
        if sum(1 for _ in islice(nodes, MAX_YAML_VALUES + 1)) <= MAX_YAML_VALUES:
            return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
    except RecursionError as error:
        raise BadInput(f"{source} nests deeper than {MAX_YAML_DEPTH} levels") from error
    raise BadInput(f"{source} holds more than {MAX_YAML_VALUES:,} values")


def _iter_nodes(node: yaml.Node | None, depth: int = 0) -> Iterator[object]:
    if depth > MAX_YAML_DEPTH:
        raise RecursionError
    yield node
    if isinstance(node, yaml.MappingNode):
        _check_unique_keys(node)
    for item in node.value if isinstance(node, yaml.CollectionNode) else ():
        for child in item if isinstance(item, tuple) else [item]:
            yield from _iter_nodes(child, depth + 1)


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    """Reject a repeated key in `mapping`. PyYAML would keep only its last value."""
    first_lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            line = key.start_mark.line + 1
            if key.value in first_lines:
                raise ValueError(f"line {line} repeats the key {key.value} of line {first_lines[key.value]}")
            first_lines[key.value] = line


def _set_nested(tree: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    if not isinstance(tree, dict | None):
        raise BadInput(f"{key}: the parent of {path[0]} is a {type(tree).__name__}, expected a mapping")
    return (tree or {}) | {path[0]: _set_nested((tree or {}).get(path[0]), path[1:], value, key)}


def _get_section_class(config_class: Any, path: Sequence[Any]) -> Any:
    """Return the config class at `path` under `config_class`, through optional sections and dicts."""
    for part in path:
        config_class = (
            get_args(config_class)[1]
            if get_origin(config_class) is dict
            else config_class.model_fields[part].annotation
        )
        config_class = get_args(config_class)[0] if isinstance(config_class, UnionType) else config_class
    return config_class


def _format_validation_error(config_class: type[BaseConfig], problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "extra_forbidden":
        if issubclass(config_class, Recipe) and any(
            key in _get_recipe_class(method).model_fields for method in METHODS
        ):
            return f"{key} is a setting of the other method, not of recipes that read {config_class.observes}"
        valid_keys = list(_get_section_class(config_class, problem["loc"][:-1]).model_fields)
        close_matches = get_close_matches(str(problem["loc"][-1]).lower(), valid_keys, n=1)
        hint = (
            f"did you mean {close_matches[0]}?"
            if close_matches
            else f"the settings there are {', '.join(valid_keys)}"
        )
        return f"{key} is not a setting: {hint}"
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r}"
