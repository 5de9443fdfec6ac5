"""The base class of all configuration classes, and validators that they share."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from wormi_ray.storage.paths import resolve_persistent_path
from wormi_ray.utils.errors import BadInput


class BaseConfig(BaseModel):
    """An immutable configuration that rejects unknown keys and non-finite numbers."""

    # A default is validated too, or 8 would be stored as 8.0 and change its fingerprint.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


NOT_HASHED = "not hashed"
"""As `Annotated` metadata, marks a setting that no stored artifact depends on."""


def _resolve_local_model(model: str) -> str:
    directory = Path(model).expanduser()
    return str(resolve_persistent_path(directory)) if directory.is_dir() else model


ModelName = Annotated[str, AfterValidator(_resolve_local_model)]
"""A name on the Hugging Face Hub, or a local directory."""


def check_name(name: str) -> str:
    """Return `name` if it is valid as the name of a world model or split, and so of a file."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise BadInput(f"{name!r} is not a name: use a letter or digit, then up to 63 of those or of _ . -")
    return name
