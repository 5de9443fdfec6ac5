"""Resolve a user's path or URI to a local path, outside a Ray job's temporary working directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.uris import Uri, is_uri

if TYPE_CHECKING:
    from wormi_ray.storage.remote.local_cache import ObjectStoreCache


def is_in_ray_job() -> bool:
    """Return whether this process runs in a submitted Ray job."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def resolve_location(name: str | Path) -> str:
    """Return `name` as an absolute path or a URI.

    A relative path is resolved against `WORMI_STORAGE`, which in a Ray job defaults to `~/wormi`.
    """
    name = os.fspath(name)
    storage = os.environ.get("WORMI_STORAGE") or ("~/wormi" if is_in_ray_job() else ".")
    if not is_uri(name) and not Path(name).expanduser().is_absolute():
        if is_uri(storage):
            base = Uri.parse(storage)
            name = replace(base, address=f"{base.address.rstrip('/')}/{Path(name)}").format()
        else:
            name = str(Path(storage, name))
    name = name.removeprefix("file://")
    return name if is_uri(name) else str(Path(name).expanduser().absolute())


def fetch_to_local_path(name: str | Path) -> Path:
    """Return a local path from which to read `name`. A URI is downloaded to the local cache."""
    location = resolve_location(name)
    return _open_cache(location).fetch_to_local_path() if is_uri(location) else Path(location)


def resolve_input_path(name: str) -> Path:
    """Return the local path of the input `name`. The working directory, with a job's uploads, comes first."""
    return Path(name) if Path(name).exists() else fetch_to_local_path(name)


@contextmanager
def open_writable(name: str | Path, restore: bool = True) -> Iterator[Path]:
    """Yield a local path to work at. For a URI it is a copy, whose changes are stored when the block ends.

    If the directory has disappeared from the store, `restore` continues from its local copy. A command that
    needs an empty directory passes False, and the copy is then kept under another name.
    """
    if is_uri(location := resolve_location(name)):
        with _open_cache(location).open_writable(restore) as directory:
            yield directory
    else:
        yield resolve_persistent_path(location)


def resolve_persistent_path(path: str | Path) -> Path:
    """Return `path` as an absolute path. Raise `BadInput` if Ray deletes it when the job ends."""
    resolved = Path(path).expanduser().resolve()
    if is_in_ray_job() and "working_dir_files" in resolved.parts:
        raise BadInput(
            f"{path} is in the job's temporary directory, which Ray deletes: keep it on the cluster's disk"
        )
    return resolved


def format_location(name: str | Path, *parts: str) -> str:
    """Return the location `name` joined with `parts` for display, without a URI's credentials or options."""
    if not is_uri(location := resolve_location(name)):
        return str(Path(location, *parts))
    uri = Uri.parse(location).remove_secrets()
    return replace(uri, address="/".join([uri.address.rstrip("/"), *parts]), query="").format()


def _open_cache(uri: str) -> ObjectStoreCache:
    # Imported lazily, so that the command line starts without pyarrow.
    from wormi_ray.storage.remote.local_cache import ObjectStoreCache

    return ObjectStoreCache(uri, format_location(uri))


def resolve_path_arguments(args: dict[str, Any]) -> dict[str, Any]:
    """Return `args` with existing paths made absolute, for processes with another working directory.

    A value without a path separator, such as `train`, is not treated as a path.
    """

    def resolve_value(value: Any) -> Any:
        is_path = isinstance(value, str) and os.sep in value and Path(value).expanduser().exists()
        return str(resolve_persistent_path(value)) if is_path else value

    return {key: resolve_value(value) for key, value in args.items()}
