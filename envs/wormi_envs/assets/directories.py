"""Default directories of the datasets, shared by `fetch` and the environments."""

import os
from pathlib import Path

# The environment variable and the fallback directory of each dataset.
_DIRECTORIES = {
    "alfworld": ("ALFWORLD_DATA", "~/.cache/alfworld"),
    "virtualhome": ("VIRTUALHOME_DATA", "~/.cache/wormi/virtualhome"),
    "supertuxkart": ("SUPERTUXKART_DATADIR", "~/.cache/wormi/supertuxkart"),
}


def get_default_directory(name: str) -> Path:
    """Return the directory of dataset `name`: its environment variable if set, otherwise the user's cache."""
    if name not in _DIRECTORIES:
        raise ValueError(f"unknown dataset {name!r}: choose {' or '.join(_DIRECTORIES)}")
    variable, cache_directory = _DIRECTORIES[name]
    return Path(os.environ.get(variable) or cache_directory).expanduser()
