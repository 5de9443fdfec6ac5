"""Adding a world model to a finished run. No other artifact of the run changes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wormi_ray.cluster.resources import open_allocator
from wormi_ray.cluster.tasks import check_shared_paths
from wormi_ray.config.base import check_name
from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.data.dataset import EpisodeDataset, has_instruction_column
from wormi_ray.data.formats.convert import import_episodes
from wormi_ray.data.schema import has_format_version
from wormi_ray.pipeline.datasets import EpisodesMetadata, WorldModelDataset, check_episodes_match_recipe
from wormi_ray.pipeline.fingerprints import compute_file_checksums
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.utils.errors import BadInput

_HARDWARE_SETTINGS = ("device", "precision", "resources")


def implant_world_model(
    run: RunDirectory,
    episodes: EpisodeDataset,
    name: str,
    overrides: Mapping[str, Any],
    extend: bool = False,
    adapter: Path | None = None,
) -> None:
    """Build the world model `name` from `episodes`, and add it to the library of `run`.

    `overrides` may set the hardware and `world_models.implanting`. With `extend`, the episodes are appended
    to the existing memory `name`. `adapter` is a PEFT LoRA directory to use in place of training.
    """
    recipe = run.load_recipe(overrides, allowed=(*_HARDWARE_SETTINGS, "world_models.implanting"))
    hardware_settings = {key: getattr(recipe, key) for key in _HARDWARE_SETTINGS}
    method = get_method(run, run.load_recipe().model_copy(update=hardware_settings))
    schedule, adapter_files = method.prepare_implant(recipe, extend, adapter)
    check_episodes_match_recipe(episodes, recipe)
    fingerprint = compute_fingerprint(compute_file_checksums([*episodes.files, *adapter_files]), schedule)
    metadata = EpisodesMetadata(fingerprint=fingerprint, schedule=schedule, own_adapter=bool(adapter))
    dataset = WorldModelDataset(
        episodes.path.resolve(), metadata, implanted=True, adapter=adapter and adapter.resolve()
    )

    with run.lock_for_writing():
        if extend:
            run.get_world_model(name)
            run.get_validated_world_models()
        elif (run.library / check_name(name)).exists():
            extend_hint = "add --extend, " if recipe.observes == "frames" else ""
            raise BadInput(
                f"{run.library} already has {name}: choose another name, {extend_hint}or `wormi remove` it"
            )
        method.check_implantable(dataset)
        with open_allocator(recipe.device, recipe.resources) as allocator:
            check_shared_paths(run.recipe_file, dataset.directory, *filter(None, [dataset.adapter]))
            method.implant_world_model(allocator, name, dataset)


@contextmanager
def open_episodes(run: RunDirectory, path: Path) -> Iterator[EpisodeDataset]:
    """Yield the episodes at `path`. A file in another layout is imported into a temporary directory."""
    if not _needs_import(path):
        yield EpisodeDataset(path)
        return
    run.load_recipe()  # rejects a directory that is not a run
    # Next to the run, where workers on other nodes can read it.
    with TemporaryDirectory(prefix=".import-", dir=run.directory.parent) as directory:
        import_episodes(path, Path(directory, path.name))
        yield EpisodeDataset(Path(directory, path.name))


def _needs_import(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() != ".parquet":
        return True
    try:
        EpisodeDataset(path)
    except BadInput:
        return not has_format_version(path)
    return has_instruction_column(path)
