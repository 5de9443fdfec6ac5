"""A run loads only the files and the pretrained models that it was built with."""

import json
import shutil
from unittest.mock import Mock

import pytest
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModel

import wormi_ray
from wormi_ray import BadInput
from wormi_ray.config.loader import build_recipe, load_recipe
from wormi_ray.implanting.pipeline.artifacts import (
    compute_primer_data_fingerprint,
    compute_primer_fingerprint,
)
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.storage.model_revisions import compute_directory_revision
from wormi_ray.torch_utils import huggingface

GATED_MESSAGE = "401 Client Error.\n\nCannot access gated repo.\nAccess is restricted. Please log in."


def flip_last_data_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


def negate_weights(directory):
    weights = load_file(directory / "model.safetensors")
    save_file(
        {name: -weight for name, weight in weights.items()}, directory / "model.safetensors", {"format": "pt"}
    )


@pytest.mark.parametrize("fixture", ["implanting_run", "search_run"])
def test_load_names_file_with_flipped_bit(request, run_cli, tmp_path, fixture):
    run = shutil.copytree(request.getfixturevalue(fixture), tmp_path / "run")
    directories = [name for name in ("library", "composer", "encoder", "planet") if (run / name).exists()]
    patterns = ("*.safetensors", "*.npy", "adapter_config.json")
    files = [file for name in directories for pattern in patterns for file in (run / name).rglob(pattern)]
    assert len(files) >= 10
    for file in files:
        flip_last_data_bit(file)
        with pytest.raises(BadInput, match=f"{file} is damaged"):
            wormi_ray.load(run)
        flip_last_data_bit(file)
    flip_last_data_bit(files[0])
    assert str(files[0]) in run_cli("show", run, "--json").json()["problem"]


def test_implant_rejects_damaged_primer(run_cli, run_copy):
    flip_last_data_bit(file := run_copy / "primer" / "adapter_model.safetensors")
    assert run_cli("implant", run_copy, run_copy / "episodes" / "farm", "--name", "twin").assert_rejected(
        str(file), "damaged"
    )


def test_changed_model_directory_is_rejected_until_rebuilt(run_cli, cluster, recipe_file, models, tmp_path):
    base = shutil.copytree(models["base"], tmp_path / "base")
    embedder = shutil.copytree(models["embedder"], tmp_path / "embedder")
    overrides = {
        "world_models.base": str(base),
        "world_models.primer.steps": 1,
        "world_models.training.steps": 1,
        "composer.reasoner": str(base),
        "composer.meta_steps": 0,
        "retrieval": {"embedder": str(embedder)},
        "demonstrations.episodes": 2,
        "domains": {"farm": {"sites": ["farm"]}},
        "evaluation.splits": {},
    }
    recipe = build_recipe(yaml.safe_load(recipe_file.read_text()), overrides)
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    run = RunDirectory(tmp_path / "run")
    run_cli("run", file, "--out", run.directory, "--json").json()
    files = [
        run.primer / "adapter_model.safetensors",
        WorldModelDirectory(run.library / "farm").prototypes_file,
    ]
    before = [path.read_bytes() for path in files]
    (base / "eval_results.json").write_text("{}")  # no part of the model
    wormi_ray.load(run.directory)

    for directory in (embedder, base):
        negate_weights(directory)
        with pytest.raises(BadInput, match=f"{directory} has changed"):
            wormi_ray.load(run.directory)
    assert run_cli("implant", run.directory, run.episodes / "farm", "--name", "x").assert_rejected(
        f"{base} has changed"
    )

    assert "has changed" in run_cli("run", file, "--out", run.directory).stderr
    assert all(path.read_bytes() != content for path, content in zip(files, before, strict=True))
    assert run.get_world_model("farm").manifest.base_revision == compute_directory_revision(base)
    assert wormi_ray.load(run.directory).decide([DecisionRequest(["farm. fetch hay"], [], ["go barn"])])


def test_hub_model_keeps_its_commit_when_main_moves(models, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--sample--base"

    def push_commit(commit):
        snapshot = shutil.copytree(models["base"], repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return snapshot

    def load_base_weights(directory):
        names = {"world_models.base": "sample/base", "composer.reasoner": "sample/base"}
        method = get_method(
            RunDirectory(directory),
            build_recipe({"domains": {"a": {}}}, names | {"retrieval.embedder": "sample/base"}),
        )
        method.save_recipe()
        assert "@" not in method.run.recipe_file.read_text()
        model = huggingface.load_model(AutoModel, method.recipe.world_models.base, "float32")
        return model.get_input_embeddings().weight

    push_commit("a" * 40)
    first_weights = load_base_weights(tmp_path / "old")
    negate_weights(push_commit("b" * 40))
    assert load_base_weights(tmp_path / "old").equal(first_weights)
    assert load_base_weights(tmp_path / "new").equal(-first_weights)


@pytest.mark.parametrize(("seed", "is_current"), [(0, True), (1, False)])
def test_version_1_primer_of_imported_data_is_kept_unless_seed_changes(
    implanting_run, tmp_path, seed, is_current
):
    run = RunDirectory(tmp_path)
    tree = yaml.safe_load((implanting_run / "recipe.yaml").read_text()) | {
        "domains": {},
        "imported": {"a": "a", "b": "b"},
    }
    run.recipe_file.write_text(yaml.safe_dump(tree))
    for name in "ab":
        VersionedMetadata(fingerprint=name).save(run.episodes / name / EPISODES_METADATA_FILE)
    manifest = json.loads((implanting_run / "primer" / "world_model.json").read_text())
    run.primer.mkdir()
    manifest["fingerprint"] = compute_primer_data_fingerprint(run, run.load_recipe())
    WorldModelDirectory(run.primer).manifest_file.write_text(json.dumps(manifest))

    method = get_method(run, load_recipe(run.recipe_file, {"seed": seed}))
    method.save_recipe()
    assert (
        WorldModelDirectory(run.primer).manifest.fingerprint == compute_primer_fingerprint(run, method.recipe)
    ) == is_current


def test_gated_model_error_keeps_advice_to_log_in(run_cli, recipe_file, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "wormi_ray.implanting.pipeline.validation.hf_hub_download", Mock(side_effect=OSError(GATED_MESSAGE))
    )
    result = run_cli("run", recipe_file, "--out", tmp_path / "run", "--set", "world_models.base=some/gated")
    assert result.assert_rejected("world_models.base", "Please log in")


def test_unknown_architecture_is_not_reported_as_damage(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "of_the_future"}')
    with pytest.raises(BadInput, match=r"can't load.*of_the_future") as error_info:
        huggingface.load_config(str(tmp_path))
    assert "damaged" not in str(error_info.value)


def test_transformers_fetches_no_hub_kernels():
    from transformers.integrations import hub_kernels

    assert not hub_kernels._kernels_enabled()
