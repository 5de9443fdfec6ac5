"""The stored sample of each format version still loads completely, and gives the same decisions."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from stored.write_sample import DECIDE_SCRIPT
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.evaluation.metrics import EvaluationResult
from wormi_ray.implanting.pipeline.artifacts import compute_domain_fingerprints, load_composer_metadata
from wormi_ray.pipeline.datasets import list_datasets
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.search.pipeline.artifacts import compute_encoder_fingerprint, load_encoder_metadata
from wormi_ray.storage.metadata import FORMAT_VERSION
from wormi_ray.sweeps.trial_store import Trial


def flatten_list(tree):
    return [leaf for part in tree for leaf in flatten_list(part)] if isinstance(tree, list) else [tree]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_sample_gives_same_decisions(run_cli, version, tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(Path(__file__).with_name(f"version-{version}.tar.xz"), tmp_path, filter="data")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    exec(DECIDE_SCRIPT, {})  # the copy in the sample imports internal names of its own release
    decisions = json.loads(capsys.readouterr().out)
    for name, expected in json.loads(Path("decided.json").read_text()).items():
        assert flatten_list(decisions[name]) == pytest.approx(flatten_list(expected), abs=1e-3)
        assert len(run_cli("show", name, "--json").json()["world_models"]) == 3
        for dataset in list_datasets(run := RunDirectory(name), run.load_recipe()).values():
            EpisodeDataset(dataset.directory).validate()
        assert all(EvaluationResult.load(file).outcomes for file in run.evaluations.iterdir())
    text_run = RunDirectory("text")
    frames_run = RunDirectory("frames")
    # The fingerprints must match, or resuming these runs would retrain them.
    assert load_composer_metadata(text_run).world_models == compute_domain_fingerprints(
        text_run, text_run.load_recipe()
    )
    assert load_encoder_metadata(frames_run).fingerprint == compute_encoder_fingerprint(
        frames_run, frames_run.load_recipe()
    )
    assert text_run.load_recipe().evaluation.overlapping == ["known"]
    assert [Trial.load(file).values for file in Path("sweep/trials").iterdir()] == [{"planner.k": 2}]
