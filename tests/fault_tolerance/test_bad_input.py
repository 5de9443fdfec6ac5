"""Corrupt files and input that exceeds the documented limits. Each feature's tests cover other bad input."""

import json
import resource
import shutil
import subprocess
import zipfile

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

import wormi_ray
from processes import BIN_DIRECTORY, get_subprocess_environment
from wormi_ray import BadInput
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.library.archive import extract_world_model
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.tokenizer import SegmentTokenizer
from wormi_ray.torch_utils.device import DeviceConfig

FRAME = np.zeros((24, 32, 3), np.uint8)


def test_load_names_truncated_file_of_search_run(run_cli, search_run, tmp_path):
    run = shutil.copytree(search_run, tmp_path / "run")
    files = [
        file
        for subdirectory in ("encoder", "library/forest", "planet/forest")
        for file in (run / subdirectory).rglob("*.*")
    ]
    assert len(files) > 10
    for file in files:
        original_bytes = file.read_bytes()
        file.write_bytes(original_bytes[: len(original_bytes) // 2])
        with pytest.raises(BadInput, match=str(file.parent)):
            wormi_ray.load(run).policy()(FRAME)
        file.write_bytes(original_bytes)
    (run / "metrics.json").write_text('{"for')
    run_cli("show", run).assert_rejected("metrics.json", "damaged")


def test_dataset_validation_detects_flipped_bit(search_run, tmp_path):
    original_bytes = next((search_run / "episodes" / "forest").glob("*.parquet")).read_bytes()
    (tmp_path / "a.parquet").write_bytes(
        original_bytes[:900] + bytes([original_bytes[900] ^ 1]) + original_bytes[901:]
    )
    with pytest.raises(BadInput, match=r"a\.parquet is damaged"):
        EpisodeDataset(tmp_path).validate()


def test_evaluate_rejects_memory_with_other_encoder_or_newer_format(run_cli, search_run, tmp_path):
    run = shutil.copytree(search_run, tmp_path / "run")
    manifest = json.loads((file := run / "library" / "forest" / "world_model.json").read_text())
    file.write_text(json.dumps(manifest | {"base": "another", "implanted": True}))
    run_cli("evaluate", run).assert_rejected("forest is built on another encoder")
    file.write_text(json.dumps(manifest | {"format_version": 99}))
    run_cli("evaluate", run).assert_rejected("version 99", "upgrade")


def test_model_loading_fails_when_weights_or_tokenizer_are_missing(models, tmp_path):
    directory = shutil.copytree(models["other"], tmp_path / "model")
    file = directory / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(dict(list(weights.items())[1:]), file)
    with pytest.raises(BadInput, match="lacks the weights"):
        ModelRunner(str(directory), DeviceConfig("cpu", "fp32"))
    for file in directory.glob("token*"):
        file.unlink()
    with pytest.raises(BadInput, match="has no tokenizer"):
        SegmentTokenizer(str(directory))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors.index.json", {"weight_map": {"a": "weights.model"}}),
        ("config.json", {"attn_implementation": "someone/kernel"}),
    ],
)
def test_extract_rejects_archive_that_references_pickle_or_code(tmp_path, name, content):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("world_model.json", "{}")
        archive.writestr(name, json.dumps(content))
    with pytest.raises(BadInput, match=name):
        extract_world_model(tmp_path / "a.zip", tmp_path / "files")


def test_implant_adds_nothing_when_transcript_is_too_long_or_loss_is_nan(run_cli, run_copy, tmp_path):
    steps = {"episode": 0, "step": [0, 1], "observation": ["yard", "hay " * 600], "action": "go", "reward": 0}
    pd.DataFrame(steps).to_parquet(tmp_path / "long.parquet")
    run_cli("implant", run_copy, tmp_path / "long.parquet", "--name", "new").assert_rejected(
        "reads at most 512"
    )
    diverging_options = ("--set", "world_models.implanting.learning_rate=1.0e+30")
    run_cli(
        "implant", run_copy, run_copy / "episodes" / "farm", "--name", "new", *diverging_options
    ).assert_rejected("loss became nan")
    assert sorted(path.name for path in (run_copy / "library").iterdir()) == ["farm", "mine", "port"]


def make_alias_bomb(depth):
    """Return YAML whose aliases expand exponentially in `depth` (the "billion laughs" pattern)."""
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, depth)]
    return "\n".join(["a0: &a0 [x]", *lines, f"env: {{id: a, args: {{x: *a{depth - 1}}}}}"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (make_alias_bomb(20), "100,000 values"),
        ("a: " + "[" * 9999, "nests deeper"),
        ("a: &a [*a]", "nests deeper"),
        ("#" * 2**19, "256 KiB"),
    ],
    ids=["aliases", "depth", "cycle", "size"],
)
def test_run_rejects_recipe_that_exceeds_limits(run_cli, tmp_path, text, words):
    (tmp_path / "a.yaml").write_text(text)
    run_cli("run", tmp_path / "a.yaml").assert_rejected(words)


def test_import_rejects_oversized_files_under_memory_limit(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.truncate(2**30)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("obs.npy", "")
        archive.filelist[0].file_size = 2**33
    for name, words in {"a.jsonl": "is longer than", "a.npz": "more than 4 GiB"}.items():
        result = subprocess.run(
            [BIN_DIRECTORY / "wormi", "import", tmp_path / name, "--out", tmp_path / "out"],
            env=get_subprocess_environment(OPENBLAS_NUM_THREADS=1, ARROW_DEFAULT_MEMORY_POOL="system"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29)),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 2 and words in result.stderr, result.stderr


def test_error_message_escapes_control_characters(run_cli, tmp_path):
    (tmp_path / "a.csv").write_text("observation,\x1b[2Jmove\nyard,go\n")
    stderr = run_cli("import", tmp_path / "a.csv", "--out", tmp_path / "out").stderr
    assert "\\x1b[2Jmove" in stderr and "\x1b" not in stderr
