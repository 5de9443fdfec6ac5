"""Fingerprints of settings. Adding a setting changes no stored fingerprint."""

import hashlib
import json
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from wormi_ray.config.base import NOT_HASHED, BaseConfig
from wormi_ray.utils.uris import redact_uris


def compute_fingerprint(*parts: Any) -> str:
    """Return 16 hexadecimal digits that identify `parts`: configs, and anything with a JSON form."""
    tree = redact_uris(to_jsonable_python(_expand_configs(parts)))
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()[:16]


def select_fields(
    config: BaseConfig, include: Collection[str] | None = None, exclude: Collection[str] = ()
) -> dict[str, Any]:
    """Return the fields of `config` that enter a fingerprint, limited by `include` and `exclude`.

    A field of format version 1 is always included, and a later one only when it differs from its default.
    """
    fields = type(config).model_fields
    version_1_fields = _get_version_1_fields(type(config))
    return {
        name: _expand_configs(value)
        for name, value in config
        if (include is None or name in include)
        and name not in exclude
        and NOT_HASHED not in fields[name].metadata
        and (name in version_1_fields or value != fields[name].get_default(call_default_factory=True))
    }


def _expand_configs(value: Any) -> Any:
    if isinstance(value, BaseConfig):
        return select_fields(value)
    if isinstance(value, dict):
        return {key: _expand_configs(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expand_configs(item) for item in value]
    return value


@cache
def _get_version_1_fields(config_class: type[BaseConfig]) -> set[str]:
    declared = yaml.safe_load(Path(__file__).with_name("version_1_fields.yaml").read_bytes())
    return {name for base in config_class.__mro__ for name in declared.get(base.__name__, ())}
