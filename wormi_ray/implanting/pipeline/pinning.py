"""The revisions of the pretrained models that a run is built on."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.storage.model_revisions import compute_directory_revision, pin_source
from wormi_ray.utils.progress import log_message

_MODEL_SETTINGS = {"world_models": "base", "composer": "reasoner", "retrieval": "embedder"}


class _RevisionsMetadata(VersionedMetadata):
    """The contents of `models.json`."""

    revisions: dict[str, str | None]
    """By model name. None for a model that the run was built on before revisions were recorded."""


def get_model_sources(recipe: ImplantingRecipe) -> list[str]:
    """Return the base, the reasoner and the embedder of `recipe`."""
    return [getattr(getattr(recipe, section), field) for section, field in _MODEL_SETTINGS.items()]


def pin_models(run: RunDirectory, recipe: ImplantingRecipe) -> ImplantingRecipe:
    """Return `recipe` with `name@revision` in place of each model name that `run` has a revision for."""
    revisions = _load_revisions(run)
    sections = {
        section: getattr(recipe, section).model_copy(update={field: pin_source(name, revisions.get(name))})
        for (section, field), name in zip(_MODEL_SETTINGS.items(), get_model_sources(recipe), strict=True)
    }
    return recipe.model_copy(update=sections)


def record_revisions(run: RunDirectory, recipe: ImplantingRecipe) -> None:
    """Store the revisions that `run` will be built on. The models of `recipe` must be downloaded.

    A Hub model keeps its recorded commit. A directory holds one revision only, so the current one is used.
    """
    recorded = _load_revisions(run)
    revisions = {}
    for name in get_model_sources(recipe):
        if name not in recorded or (recorded[name] and Path(name).is_dir()):
            revisions[name] = _find_revision(name)
        else:
            revisions[name] = recorded[name]
    for name, revision in revisions.items():
        if revision != recorded.get(name, revision):
            log_message(f"The model in {name} has changed, so all that depends on it is rebuilt")
    _RevisionsMetadata(revisions=revisions).save(run.revisions_file)


def _load_revisions(run: RunDirectory) -> dict[str, str | None]:
    if run.revisions_file.exists():
        return _RevisionsMetadata.load(run.revisions_file).revisions
    if (
        run.recipe_file.exists()
        and isinstance(stored_recipe := run.load_recipe(), ImplantingRecipe)
        and run.episodes.exists()
    ):
        return dict.fromkeys(get_model_sources(stored_recipe))
    return {}


def _find_revision(name: str) -> str | None:
    if Path(name).is_dir():
        return compute_directory_revision(Path(name))
    config_file = try_to_load_from_cache(name, "config.json")  # snapshots/COMMIT/config.json
    return Path(config_file).parent.name if isinstance(config_file, str) else None
