"""A library of world models that an agent retrieves, composes, implants and removes at test time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wormi_ray.utils.errors import BadInput

__all__ = ["BadInput", "load"]


def load(run: Path | str, settings: Mapping[str, Any] | None = None) -> Any:
    """Load the agent of `run`, a directory or URI, into this process.

    `settings` takes the dotted keys of `wormi evaluate --set`, such as `{"retrieval.k": 2}`.
    """
    # Imported here, so that the command line starts without torch.
    from wormi_ray.pipeline.method import get_method
    from wormi_ray.pipeline.run_directory import RunDirectory
    from wormi_ray.storage.paths import fetch_to_local_path
    from wormi_ray.torch_utils.device import DeviceConfig

    run_directory = RunDirectory(fetch_to_local_path(run))
    recipe = run_directory.load_recipe(settings)
    return get_method(run_directory, recipe).load_agent(DeviceConfig(recipe.device, recipe.precision))
