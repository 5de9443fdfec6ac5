"""The artifacts of an implanting run: their fingerprints and consistency. Importing this needs no torch."""

from collections.abc import Mapping

from wormi_ray.config.hashing import compute_fingerprint, select_fields
from wormi_ray.implanting.composer.metadata import METADATA_FILE, ComposerMetadata
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.pipeline.fingerprints import load_episodes_fingerprint, load_library_fingerprints
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.storage.checksums import verify_checksums
from wormi_ray.storage.model_revisions import is_same_model, resolve_source
from wormi_ray.utils.errors import BadInput


def compute_prototypes_fingerprint(recipe: ImplantingRecipe, episodes_fingerprint: str) -> str:
    """Return the fingerprint of the prototypes of the dataset with `episodes_fingerprint`."""
    return compute_fingerprint(
        recipe.env.id,
        select_fields(recipe.retrieval, include={"embedder", "prototypes", "instruction_share"}),
        episodes_fingerprint,
    )


def compute_primer_fingerprint(run: RunDirectory, recipe: ImplantingRecipe) -> str | None:
    """Return the primer's fingerprint, or None if `recipe` has no primer.

    The fingerprints of collected episodes cover the seed and the environment. If all domains are imported,
    both are added here.
    """
    fingerprint = compute_primer_data_fingerprint(run, recipe)
    if fingerprint and not recipe.domains:
        return compute_fingerprint(fingerprint, recipe.seed, recipe.env.id)
    return fingerprint


def compute_primer_data_fingerprint(run: RunDirectory, recipe: ImplantingRecipe) -> str | None:
    """Return the fingerprint of the primer's settings and episodes, or None if `recipe` has no primer."""
    if not recipe.world_models.primer.steps:
        return None
    episodes = {domain: load_episodes_fingerprint(run.episodes / domain) for domain in recipe.all_domains}
    return compute_fingerprint(
        select_fields(recipe.world_models, exclude={"training", "implanting"}), episodes
    )


def compute_world_model_fingerprint(
    run: RunDirectory, recipe: ImplantingRecipe, episodes_fingerprint: str, implanted: bool = False
) -> str:
    """Return the fingerprint of a world model that is trained on the dataset with `episodes_fingerprint`."""
    fields = select_fields(recipe.world_models, exclude={"primer", "training" if implanted else "implanting"})
    return compute_fingerprint(
        recipe.env.id, recipe.seed, fields, compute_primer_data_fingerprint(run, recipe), episodes_fingerprint
    )


def compute_domain_fingerprints(run: RunDirectory, recipe: ImplantingRecipe) -> dict[str, str]:
    """Return the fingerprints of the world models in `recipe`, regardless of later implants and removals."""
    return {
        name: compute_world_model_fingerprint(run, recipe, load_episodes_fingerprint(run.episodes / name))
        for name in recipe.world_model_names
    }


def compute_composer_fingerprint(
    recipe: ImplantingRecipe, world_models: Mapping[str, str], slot_count: int
) -> str:
    """Return the fingerprint of a composer that is trained with `world_models`, fingerprints by name."""
    return compute_fingerprint(recipe.composer, world_models, *filter(None, [slot_count]))


def compute_few_shot_fingerprint(run: RunDirectory, recipe: ImplantingRecipe) -> str:
    """Return the fingerprint of the few-shot settings, their episodes and the trained composer."""
    return compute_fingerprint(
        recipe.few_shot,
        load_composer_metadata(run).fingerprint,
        load_episodes_fingerprint(run.few_shot_episodes),
    )


def compute_adaptation_fingerprint(run: RunDirectory, recipe: ImplantingRecipe) -> str:
    """Return the fingerprint of the adapted composer.

    Its prefix is the few-shot fingerprint. Inference checks only that, so retrieval settings may differ.
    """
    retrieval_fingerprint = compute_fingerprint(recipe.retrieval, load_library_fingerprints(run))
    return f"{compute_few_shot_fingerprint(run, recipe)}-{retrieval_fingerprint}"


def load_composer_metadata(run: RunDirectory) -> ComposerMetadata:
    """Return the metadata of the composer in `run`. Raises BadInput if it has not been trained."""
    if not (run.composer / METADATA_FILE).exists():
        raise run.create_unfinished_error()
    return ComposerMetadata.load(run.composer / METADATA_FILE)


def check_artifacts(run: RunDirectory, entries: Mapping[str, WorldModelDirectory]) -> None:
    """Reject `run` unless its composer was trained for `entries`, on pretrained models that are unchanged."""
    composer = load_composer_metadata(run)
    for name, entry in entries.items():
        manifest = entry.manifest
        expected_fingerprint = composer.world_models.get(name, manifest.fingerprint)
        if not manifest.implanted and manifest.fingerprint != expected_fingerprint:
            raise run.create_unfinished_error()
        if not is_same_model(manifest.base_source, composer.base_source):
            raise BadInput(
                f"{name} is built on {manifest.base_source}, but the composer on {composer.base_source}"
            )
    resolve_source(composer.base_source)
    resolve_source(composer.reasoner_source)
    verify_checksums(run.composer)


def describe_models(recipe: ImplantingRecipe) -> dict[str, str]:
    """Return the models of `recipe` by role, for `wormi show`."""
    return {"reasoner": recipe.composer.reasoner}


def describe_shared_model(run: RunDirectory) -> str:
    """Name the model of `run` that was trained on all domains."""
    return "primer, which every world model starts from," if run.primer.exists() else "composer"
