"""What each setting rebuilds, by fingerprint: the table under "Resuming" in docs/usage.md."""

from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import yaml
from pydantic import create_model

from wormi_ray.config import hashing
from wormi_ray.config.base import BaseConfig
from wormi_ray.config.loader import build_recipe
from wormi_ray.implanting.composer.metadata import ComposerMetadata
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.implanting.pipeline.artifacts import (
    compute_composer_fingerprint,
    compute_domain_fingerprints,
    compute_primer_fingerprint,
    compute_prototypes_fingerprint,
    compute_world_model_fingerprint,
)
from wormi_ray.library.manifest import Manifest, WorldModelDirectory
from wormi_ray.pipeline.fingerprints import compute_episodes_fingerprint, compute_evaluation_fingerprint
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.search.config import SearchRecipe
from wormi_ray.search.metadata import EncoderMetadata
from wormi_ray.search.pipeline.artifacts import (
    compute_encoder_fingerprint,
    compute_memory_fingerprint,
    compute_planet_fingerprint,
    compute_predictions_fingerprint,
)
from wormi_ray.storage.metadata import VersionedMetadata

EVALUATION = {"evaluation"}
COMPOSER = {"composer", *EVALUATION}
PRIMER = {"primer", "world_model", "implant", *COMPOSER}
TEXT_EPISODES = {"episodes", "prototypes", *PRIMER}
TEXT_TABLE = {
    "description resources evaluation.overlapping": set(),
    "evaluation decoding retrieval placement device precision": EVALUATION,
    "retrieval.embedder retrieval.prototypes retrieval.instruction_share": {"prototypes", *EVALUATION},
    "composer": COMPOSER,
    "retrieval.n": COMPOSER,
    "world_models.training": {"world_model", *COMPOSER},
    "world_models.implanting": {"implant", *EVALUATION},
    "world_models": PRIMER,
    "seed env demonstrations domains": TEXT_EPISODES,
}
MEMORIES = {"memory", "planet", "predictions", *EVALUATION}
FRAME_TABLE = {
    "description resources evaluation.overlapping comparison": set(),
    "evaluation planner placement device precision": EVALUATION,
    "retrieval search.exact": {"predictions", *EVALUATION},
    "search prediction": {"predictions"},
    "planet": {"planet", "predictions"},
    "retrieval.prototypes": MEMORIES,
    "encoder": {"encoder", *MEMORIES},
    "seed env demonstrations domains": {"episodes", "encoder", *MEMORIES},
}
TREE = {"env": {"id": "A-v0"}, "domains": {"a": {}, "b": {}}, "evaluation": {"splits": {"test": {}}}}
OTHER_VALUES = {
    "domains": {"a": {"size": 2}, "b": {}},
    "env.args": {"size": 2},
    "demonstrations.env_args": {"size": 2},
    "evaluation.splits": {"test": {"size": 2}},
    "evaluation.overlapping": ["test"],
    "evaluation.success": {"return_above": 0},
    "composer.layers": [[0, 0]],
    "composer.subset_sizes": [1],
    "comparison.planners": {"other": {}},
    "planner.reflex": {"actions": [0]},
    "retrieval.k": 2,
}
TESTED_ELSEWHERE = {"method", "imported", "few_shot", "baseline"}


def iter_setting_changes(settings, prefix=""):
    """Yield each leaf setting's key with a valid value other than its own."""
    for name, value in settings:
        key = prefix + name
        annotation = type(settings).model_fields[name].annotation
        if key in TESTED_ELSEWHERE:
            continue
        if key in OTHER_VALUES:
            yield key, OTHER_VALUES[key]
        elif isinstance(value, BaseConfig):
            yield from iter_setting_changes(value, f"{key}.")
        elif get_origin(annotation) is Literal:
            yield key, next(choice for choice in get_args(annotation) if choice != value)
        elif isinstance(value, bool):
            yield key, not value
        elif isinstance(value, float):
            yield key, value / 2 or 0.5
        else:
            yield key, 1 if value is None else value + ("x" if isinstance(value, str) else 1)


def compute_fingerprints(directory, recipe):
    """Follow a build's chain of fingerprints, storing only the metadata that later fingerprints read."""
    run = RunDirectory(directory)
    result = {"episodes": compute_episodes_fingerprint(recipe, "a", [])}
    for name in recipe.domains:
        metadata = VersionedMetadata(fingerprint=compute_episodes_fingerprint(recipe, name, []))
        metadata.save(run.episodes / name / EPISODES_METADATA_FILE)
        metadata.save(run.held_out / name / EPISODES_METADATA_FILE)

    def save_manifest(name, fingerprint):
        world_model = WorldModelDirectory(run.library / name)
        Manifest(fingerprint=fingerprint, kind="adapter", base="", episodes=1).save(world_model.manifest_file)
        return world_model

    if isinstance(recipe, SearchRecipe):
        result["encoder"] = compute_encoder_fingerprint(run, recipe)
        encoder = EncoderMetadata(fingerprint=result["encoder"], settings=recipe.encoder, frames=1, curve=[])
        encoder.save(run.encoder / "encoder.json")
        result["memory"] = compute_memory_fingerprint(run, recipe, result["episodes"])
        result["planet"] = compute_planet_fingerprint(recipe, save_manifest("a", result["memory"]))
        result["predictions"] = compute_predictions_fingerprint(run, recipe, "a")
    else:
        world_models = compute_domain_fingerprints(run, recipe)
        result["prototypes"] = compute_prototypes_fingerprint(recipe, result["episodes"])
        result["primer"] = compute_primer_fingerprint(run, recipe)
        result["world_model"] = world_models["a"]
        result["implant"] = compute_world_model_fingerprint(run, recipe, "its own", implanted=True)
        result["composer"] = compute_composer_fingerprint(recipe, world_models, 0)
        save_manifest("a", result["world_model"])
        save_manifest("implant", result["implant"])
        shape = {"base": "", "reasoner": "", "world_width": 1, "width": 1, "heads": 1, "layers": []}
        ComposerMetadata(fingerprint=result["composer"], **shape).save(run.composer / "composer.json")
    dependencies = get_method(run, recipe).list_agent_dependencies()
    return result | {"evaluation": compute_evaluation_fingerprint(run, recipe, dependencies, "test", [])}


@pytest.mark.parametrize(("method", "table"), [("implanting", TEXT_TABLE), ("search", FRAME_TABLE)])
def test_setting_invalidates_documented_artifacts(tmp_path, method, table):
    tree = TREE | {"method": method, "retrieval": {"k": 1}}
    before = compute_fingerprints(tmp_path, build_recipe(tree, None))
    rows = {prefix: artifacts for prefixes, artifacts in table.items() for prefix in prefixes.split()}
    actual = {}
    expected = {}
    for key, value in iter_setting_changes(build_recipe(tree, None)):
        after = compute_fingerprints(tmp_path, build_recipe(tree, {key: value}))
        actual[key] = {name for name in before if after[name] != before[name]}
        expected[key] = rows[max((prefix for prefix in rows if f"{key}.".startswith(f"{prefix}.")), key=len)]
    assert len(actual) > 50
    assert actual == expected


@pytest.mark.parametrize("change", [{"seed": 1}, {"env.id": "B-v0"}])
def test_primer_depends_on_seed_and_environment_when_data_is_imported(tmp_path, change):
    run = RunDirectory(tmp_path)
    VersionedMetadata(fingerprint="same").save(run.episodes / "a" / EPISODES_METADATA_FILE)
    tree = {"env": {"id": "A-v0"}, "imported": {"a": "episodes"}}
    assert compute_primer_fingerprint(run, build_recipe(tree, change)) != compute_primer_fingerprint(
        run, build_recipe(tree, None)
    )


def list_config_classes(base=BaseConfig):
    return [subclass for child in base.__subclasses__() for subclass in (child, *list_config_classes(child))]


def test_version_1_fields_name_existing_classes_and_fields():
    import wormi_ray.sweeps.config  # noqa: F401

    declared = yaml.safe_load(Path(hashing.__file__).with_name("version_1_fields.yaml").read_text())
    classes = {config_class.__name__: config_class for config_class in list_config_classes()}
    assert all({*names} <= classes[name].model_fields.keys() for name, names in declared.items())


@pytest.mark.parametrize("section", ["world_models", "composer", "retrieval", "decoding", "evaluation"])
def test_new_setting_changes_fingerprint_only_when_set(section):
    old_class = ImplantingRecipe.model_fields[section].annotation
    new_class = create_model("Extended", __base__=old_class, added=(int, 3))
    assert hashing.compute_fingerprint(new_class()) == hashing.compute_fingerprint(old_class())
    assert hashing.compute_fingerprint(new_class(added=4)) != hashing.compute_fingerprint(old_class())
