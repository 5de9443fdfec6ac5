"""Commands on a tmpfs that is full or read-only."""

import shutil
import subprocess

import numpy as np
import pytest


@pytest.fixture
def disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    if subprocess.call(
        ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory], stderr=subprocess.DEVNULL
    ):
        pytest.skip("needs permission to mount a tmpfs")
    yield directory
    subprocess.check_call(["umount", "--lazy", directory])


def remount_disk(disk, options):
    subprocess.check_call(["mount", "-o", f"remount,{options}", disk])


def set_free_space(disk, kibibytes):
    remount_disk(disk, f"size={shutil.disk_usage(disk).used // 1024 + kibibytes}k")


def has_failed(result, cause):
    line = result.stderr.strip().splitlines()[-1]
    return result.status == 1 and line.startswith("error: ") and cause in line


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("run_fixture", "episodes", "options"),
    [("implanting_run", "farm", ["--set", "world_models.implanting.steps=1"]), ("search_run", "forest", [])],
)
def test_implant_leaves_run_unchanged_when_disk_is_full(
    run_cli, request, disk, run_fixture, episodes, options
):
    run = shutil.copytree(request.getfixturevalue(run_fixture), disk / "run")
    before = read_files(disk)
    command = ("implant", run, run / "episodes" / episodes, "--name", "new", *options)
    set_free_space(disk, 16)
    assert has_failed(run_cli(*command), "No space left") and read_files(disk) == before
    set_free_space(disk, 2**14)
    assert "new" in run_cli(*command, "--json").json()["world_models"]


def test_run_and_import_clean_up_when_disk_is_full(run_cli, cluster, disk, search_recipe, tmp_path):
    np.savez(
        tmp_path / "a.npz", obs=np.random.default_rng(0).integers(256, size=(99, 64, 64, 3)), action=range(99)
    )
    set_free_space(disk, 256)
    assert has_failed(run_cli("import", tmp_path / "a.npz", "--out", disk / "episodes"), "No space left")
    assert list(disk.iterdir()) == []
    assert has_failed(run_cli("run", search_recipe, "--out", disk / "run"), "No space left")
    assert not any(disk.rglob(".unfinished*"))
    run_cli("evaluate", disk / "run").assert_rejected("unfinished")


def test_read_only_run_allows_only_evaluation(run_cli, search_run, disk):
    run = shutil.copytree(search_run, disk / "run")
    remount_disk(disk, "ro")
    assert run_cli("evaluate", run, "--json").json()["success_rate"] == 1
    for command in (
        ("run", run / "recipe.yaml"),
        ("remove", run, "forest"),
        ("implant", run, run / "episodes" / "forest", "--name", "new"),
        ("export", run / "episodes" / "forest", "--out", disk / "forest-v0"),
    ):
        assert has_failed(run_cli(*command), "Read-only")
