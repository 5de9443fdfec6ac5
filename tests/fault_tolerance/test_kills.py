"""Recovery from SIGKILL at each stage. tests/cluster/test_nodes.py covers sweeps."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import wormi_ray
from processes import BIN_DIRECTORY, get_subprocess_environment, is_alive, start_process, wait_until
from wormi_ray.storage.atomic import compute_sha256, create_atomically

SELF_KILLING_SCRIPT = """
import itertools, os, sys
calls = itertools.count()

def kill_at_disk_change(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir") and next(calls) == int(os.environ["ALLOWED_CHANGES"]):
        os.kill(os.getpid(), 9)

{imports}
sys.addaudithook(kill_at_disk_change)
{body}
"""
CLI_SCRIPT = {"imports": "from wormi_ray.cli import main", "body": "main()"}


def kill_command_when(condition, *command):
    """Kill only the `command` process once `condition()` holds, and check that its Ray cleans itself up."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as state_directory,
        start_process(
            BIN_DIRECTORY / "wormi", *command, env=get_subprocess_environment(RAY_TMPDIR=state_directory)
        ) as process,
    ):
        wait_until(lambda: condition() or process.poll() is not None)
        children = process.children(recursive=True)
        process.kill()
        assert process.wait() == -9 and len(children) > 3
        wait_until(lambda: not any(map(is_alive, children)) and not any(Path(state_directory).iterdir()), 15)


def run_until_killed(allowed_changes, *arguments, imports, body):
    """Run `body`, and kill it after `allowed_changes` renames or deletions. Return whether it was killed."""
    command = [
        sys.executable,
        "-c",
        SELF_KILLING_SCRIPT.format(imports=imports, body=body),
        *map(str, arguments),
    ]
    result = subprocess.run(
        command,
        env=get_subprocess_environment(ALLOWED_CHANGES=allowed_changes),
        capture_output=True,
        text=True,
    )
    assert result.returncode in (0, -9), result.stderr
    return bool(result.returncode)


def hash_files(directory):
    """Hash every file, including temporary ones. The report is skipped because it contains timings.

    safetensors writes its metadata in a random order, so tensors are compared, not their checksums.
    """
    skipped_names = (".lock", "report.html", "_checksums.json")
    files = (file for file in directory.rglob("*") if file.is_file() and file.name not in skipped_names)
    return {
        str(file.relative_to(directory)): repr(hash_tensors(file))
        if file.suffix == ".safetensors"
        else compute_sha256(file)
        for file in files
    }


def hash_tensors(file):
    return {name: hash(tensor.tobytes()) for name, tensor in sorted(load_file(file).items())}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_fixture", "recipe_fixture", "stages"),
    [
        ("implanting_run", "recipe_file", ["episodes/farm", "primer", "library/[a-z]*", "composer"]),
        (
            "search_run",
            "search_recipe",
            ["episodes/.unfinished*/*.parquet", "encoder", "planet/[a-z]*", "evaluations/*"],
        ),
    ],
)
def test_run_matches_uninterrupted_run_when_killed_at_each_stage(
    run_cli, request, tmp_path, run_fixture, recipe_fixture, stages
):
    reference_run = request.getfixturevalue(run_fixture)
    run = tmp_path / "run"
    command = ("run", request.getfixturevalue(recipe_fixture), "--out", run)
    for stage in stages:
        kill_command_when(lambda stage=stage: any(run.glob(stage)), *command)
        assert run_cli("show", run, "--json").json()["kind"] == "run"
    run_cli(*command, "--json").json()
    actual = hash_files(run)
    expected = hash_files(reference_run)
    assert actual.keys() == expected.keys()
    assert [name for name in actual if actual[name] != expected[name] and "adapter_config" not in name] == []


def test_implant_counts_each_episode_once_when_killed_and_rerun(run_cli, search_run, tmp_path):
    run, reference_run = (Path(shutil.copytree(search_run, tmp_path / name)) for name in ("run", "whole"))
    implant_args = (search_run / "held_out" / "forest", "--name", "forest", "--extend", "--json")
    kill_command_when(lambda: any(run.glob(".unfinished*")), "implant", run, *implant_args)
    assert hash_files(run / "library") == hash_files(search_run / "library")
    for directory in (run, reference_run):
        assert run_cli("implant", directory, *implant_args).json()["world_models"]["forest"]["episodes"] == 9
    assert hash_files(run) == hash_files(reference_run)


def test_world_model_stays_loadable_when_replacement_is_killed(run_cli, search_run, tmp_path):
    script = {
        "imports": "import shutil; from wormi_ray.storage.atomic import *; path = Path(sys.argv[1])",
        "body": "with replace_atomically(path) as staging_path: shutil.copytree(path, staging_path)",
    }
    for allowed_changes in range(4):
        run = Path(shutil.copytree(search_run, tmp_path / str(allowed_changes)))
        assert run_until_killed(allowed_changes, run / "library" / "forest", **script)
        assert wormi_ray.load(run).policy(["desert"])(np.zeros((24, 32, 3), np.uint8)) in range(3)
        run_cli("remove", run, "desert", "--json").json()
        assert hash_files(run / "library") == {
            f"forest/{name}": digest for name, digest in hash_files(search_run / "library" / "forest").items()
        }


def test_remove_is_atomic_when_killed(run_cli, search_run, tmp_path):
    is_present = []
    for allowed_changes in (2, 3, 6):  # the first two write the removal marker
        run = Path(shutil.copytree(search_run, tmp_path / str(allowed_changes)))
        assert run_until_killed(allowed_changes, "remove", run, "desert", **CLI_SCRIPT)
        is_present.append(
            wormi_ray.load(run).policy()(np.zeros((24, 32, 3), np.uint8)) in range(3)
            and (run / "library" / "desert").exists()
        )
        assert run_cli("remove", run, "desert").status == (0 if is_present[-1] else 2)
        assert [path.name for path in (run / "library").iterdir()] == ["forest"]
    assert is_present == [True, False, False]


def test_import_clears_partial_output_of_killed_import(run_cli, tmp_path):
    csv_file = tmp_path / "a.csv"
    csv_file.write_text("observation,action\nyard,go\nbarn,take\n")
    command = ("import", csv_file, "--out", tmp_path / "out")
    assert (
        run_until_killed(0, *command, **CLI_SCRIPT)
        and any(tmp_path.rglob("*.parquet"))
        and not (tmp_path / "out").exists()
    )
    run_cli("show", tmp_path).assert_rejected("is not a run")
    run_cli(*command, "--json").json()
    assert list(pd.read_parquet(tmp_path / "out").action) == ["go", "take"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "out"]


def test_import_rejects_concurrent_writer(run_cli, tmp_path):
    csv_file = tmp_path / "a.csv"
    csv_file.write_text("observation,action\nyard,go\n")
    with create_atomically(tmp_path / "out") as staging_path:
        (staging_path / "first").touch()
        run_cli("import", csv_file, "--out", tmp_path / "out").assert_rejected(
            "another wormi command", f"{tmp_path}/out"
        )
    run_cli("import", csv_file, "--out", tmp_path / "out").assert_rejected("isn't an empty directory")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["first"]
