"""The artifacts of a search run: their fingerprints and consistency. Importing this needs no torch."""

from collections.abc import Mapping

from wormi_ray.config.hashing import compute_fingerprint, select_fields
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.pipeline.fingerprints import load_episodes_fingerprint, load_library_fingerprints
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.search.config import SearchRecipe
from wormi_ray.search.metadata import ENCODER_FILE, EncoderMetadata
from wormi_ray.storage.checksums import verify_checksums
from wormi_ray.utils.errors import BadInput


def compute_encoder_fingerprint(run: RunDirectory, recipe: SearchRecipe) -> str:
    """Fingerprint the encoder by `recipe` and the episodes of all domains in `run`."""
    return compute_fingerprint(
        recipe.encoder,
        recipe.seed,
        [load_episodes_fingerprint(run.episodes / name) for name in recipe.all_domains],
    )


def compute_memory_fingerprint(run: RunDirectory, recipe: SearchRecipe, episodes_fingerprint: str) -> str:
    """Fingerprint a memory by its encoder, its prototype count and `episodes_fingerprint`."""
    return compute_fingerprint(
        load_encoder_metadata(run).fingerprint, recipe.retrieval.prototypes, episodes_fingerprint
    )


def compute_planet_fingerprint(recipe: SearchRecipe, world_model: WorldModelDirectory) -> str:
    """Fingerprint the PlaNet that `recipe` trains on the memory `world_model`."""
    return compute_fingerprint(recipe.planet, recipe.seed, world_model.manifest.fingerprint)


def compute_predictions_fingerprint(run: RunDirectory, recipe: SearchRecipe, domain: str) -> str:
    """Fingerprint the prediction metrics on the held-out episodes of `domain`."""
    fields = select_fields(recipe, include={"seed", "retrieval", "search", "planet", "prediction"})
    return compute_fingerprint(
        fields, load_library_fingerprints(run), load_episodes_fingerprint(run.held_out / domain)
    )


def load_encoder_metadata(run: RunDirectory) -> EncoderMetadata:
    """Load the metadata of the encoder of `run`, and reject a run that has none."""
    if not (run.encoder / ENCODER_FILE).exists():
        raise run.create_unfinished_error()
    return EncoderMetadata.load(run.encoder / ENCODER_FILE)


def check_artifacts(run: RunDirectory, world_models: Mapping[str, WorldModelDirectory]) -> None:
    """Reject `run` unless all of `world_models` were encoded by the encoder that its recipe describes."""
    encoder = load_encoder_metadata(run)
    outdated = [
        world_model
        for world_model in world_models.values()
        if world_model.manifest.base != encoder.fingerprint
    ]
    for world_model in outdated:
        if world_model.manifest.implanted and not world_model.episodes_directory.exists():
            raise BadInput(
                f"{world_model.name} is built on another encoder, and has no episodes to rebuild from"
            )
    recipe = run.load_recipe()
    assert isinstance(recipe, SearchRecipe)
    if outdated or encoder.settings != recipe.encoder:
        raise run.create_unfinished_error()
    verify_checksums(run.encoder)


def describe_models(recipe: SearchRecipe) -> dict[str, str]:
    return {"encoder": recipe.encoder.kind, "planner": recipe.planner.kind}


def describe_shared_model(run: RunDirectory) -> str:
    return "encoder"
