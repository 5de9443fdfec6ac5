"""Runs behind a URI, against a local S3 server, and relative paths in a job."""

import hashlib
import json
import shutil
import traceback
from contextlib import ExitStack
from types import SimpleNamespace

import pandas as pd
import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs
from rich.progress import Progress

import trails
from processes import find_free_port
from wormi_ray.storage.paths import fetch_to_local_path, open_writable
from wormi_ray.utils.errors import BadInput


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port := find_free_port(), verbose=False)
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def s3(endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = f"region=us-east-1&scheme=http&endpoint_override={endpoint}&allow_bucket_creation=true"
    uri = f"s3://key:hush@bucket/{tmp_path.name}/{{}}?{options}".format
    store, root = fs.FileSystem.from_uri(uri("x"))
    store.create_dir("bucket")

    def switch_machine(name):
        monkeypatch.setenv("WORMI_CACHE", str(tmp_path / name))

    switch_machine("first")
    return SimpleNamespace(uri=uri, store=store, root=root.removesuffix("/x"), switch_machine=switch_machine)


def read_texts(directory):
    return {file.name: file.read_text() for file in directory.rglob("*") if file.is_file()}


def test_s3_run_is_usable_from_different_machines(run_cli, cluster, search_recipe, s3):
    overrides = (
        "--set",
        "planet.steps=0",
        "--set",
        "comparison.planners={}",
        "--set",
        "prediction.episodes=0",
    )
    run_result = run_cli("run", search_recipe, "--out", s3.uri("run"), *overrides, "--json")
    assert run_result.json()["forest"]["success_rate"] == 1 and "hush" not in run_result.stderr
    episode_options = ("--episodes", 3, "--env-arg", "trail=moor", "--json")
    step_count = run_cli("collect", trails.ID, "--out", s3.uri("moor"), *episode_options).json()["steps"]
    assert len(pd.read_parquet(f"{s3.root}/moor", filesystem=s3.store)) == step_count
    s3.switch_machine("second")
    run_cli("implant", s3.uri("run"), s3.uri("moor"), "--name", "moor", "--json").json()
    run_cli("remove", s3.uri("run"), "desert", "--json").json()
    s3.switch_machine("first")
    evaluation = run_cli("evaluate", s3.uri("run"), *episode_options).json()
    assert (evaluation["success_rate"], evaluation["protocol"]["world_models"]) == (1, ["forest", "moor"])
    assert run_cli("show", s3.uri("nothing")).assert_rejected("does not exist")


def write_texts(uri, **contents):
    with open_writable(uri) as directory:
        directory.mkdir(exist_ok=True)
        for name, text in contents.items():
            (directory / name).write_text(text)


def list_keys(s3, name):
    infos = s3.store.get_file_info(fs.FileSelector(f"{s3.root}/{name}", recursive=True))
    return {info.path.removeprefix(f"{s3.root}/{name}/") for info in infos if info.is_file}


def read_object(s3, key):
    with s3.store.open_input_stream(f"{s3.root}/{key}", None) as stream:
        return stream.read()


def write_object(s3, key, content):
    with s3.store.open_output_stream(f"{s3.root}/{key}", None) as stream:
        stream.write(content)


def compute_checksums(**contents):
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in contents.items()}


def test_open_writable_keeps_another_upload_when_it_changed_nothing(s3, monkeypatch):
    write_texts(s3.uri("run"), a="old a", b="old b")
    s3.switch_machine("second")
    with ExitStack() as idle_command, monkeypatch.context() as patched:
        idle_command.enter_context(open_writable(s3.uri("run")))
        s3.switch_machine("first")
        patched.setattr(Progress, "update", lambda *_, **__: idle_command.close())  # after the first file
        write_texts(s3.uri("run"), a="new a", b="new b")
    s3.switch_machine("third")
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "new a", "b": "new b"}


def test_open_writable_stores_each_file_once_under_its_own_name(s3, monkeypatch):
    monkeypatch.setattr("wormi_ray.storage.remote.object_store._MAX_SERVER_COPY_BYTES", 3)
    contents = {"a.gz": "not gzip", "b": "b", "empty": ""}
    write_texts(s3.uri("run"), b="old", removed="old")
    with open_writable(s3.uri("run")) as directory:
        (directory / "removed").unlink()
    write_texts(s3.uri("run"), **contents)
    assert {name: read_object(s3, f"run/{name}").decode() for name in contents} == contents
    assert json.loads(read_object(s3, "run/_wormi_index.json"))["files"] == compute_checksums(**contents)
    keys = list_keys(s3, "run") - {"_wormi_index.json", *contents}
    assert len(keys) == 2 and all(key.startswith("_wormi/") for key in keys)  # the commit and its index


def test_fetch_keeps_the_local_copy_when_the_stored_run_disappears(run_cli, s3):
    write_texts(s3.uri("run"), a="last copy")
    copy = fetch_to_local_path(s3.uri("run"))
    s3.store.delete_dir(f"{s3.root}/run")
    assert run_cli("show", s3.uri("run")).assert_rejected("does not exist", str(copy))
    assert read_texts(copy) == {"a": "last copy"}
    write_texts(s3.uri("run"))
    s3.switch_machine("second")
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "last copy"}


def test_open_writable_repairs_a_damaged_file(s3):
    write_texts(s3.uri("run"), a="good")
    write_object(s3, "run/a", b"gooe")
    s3.switch_machine("second")
    with pytest.raises(BadInput, match=r"run/a is .*damaged"):
        fetch_to_local_path(s3.uri("run"))
    s3.switch_machine("first")
    write_texts(s3.uri("run"))
    s3.switch_machine("second")
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "good"}


def test_fetch_opens_a_directory_whose_index_has_no_history(s3):
    """The writer was killed after its commit, so `b` is still staged."""
    files = compute_checksums(a="a", b="new b")
    index = {"format_version": 1, "fingerprint": "", "files": files, "ours": True}
    write_object(s3, "run/_wormi_index.json", json.dumps(index).encode())
    for key, content in {"a": b"a", "b": b"old b", f"_wormi_waiting/{files['b']}": b"new b"}.items():
        write_object(s3, f"run/{key}", content)
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "a", "b": "new b"}
    write_texts(s3.uri("run"), c="c")
    assert read_object(s3, "run/b") == b"new b"
    assert not any(key.startswith("_wormi_waiting") for key in list_keys(s3, "run"))
    s3.switch_machine("second")
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "a", "b": "new b", "c": "c"}


@pytest.mark.parametrize("password", ["zq/xj", "zq@xj", "zq?xj", "zq#xj %"])
def test_open_writable_uses_one_copy_whatever_the_password(s3, tmp_path, capsys, password):
    write_texts(s3.uri("run").replace("hush", password), a="a")
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "a"}
    assert len(list((tmp_path / "first").iterdir())) == 1
    output = capsys.readouterr().err + str(read_texts(tmp_path / "first"))
    assert "zq" not in output and "xj" not in output


@pytest.mark.parametrize(
    ("password", "path", "option"),
    [
        ("zq/xj", "a b/../run", "&bad=%"),
        ("zq?xj", "[run]", ""),
        ("zq@x/xj", "run", ""),
        ("zqxj", "run", "&session_token=zq|xj"),
        ("zqxj", "run", "&secret_key=zq%2Fxj"),
    ],
)
def test_fetch_shows_no_secret_when_the_uri_is_invalid(s3, password, path, option):
    uri = s3.uri(path).replace("hush", password) + option
    with pytest.raises(BadInput) as raised:
        fetch_to_local_path(uri)
    output = "".join(traceback.format_exception(raised.value))
    assert "zq" not in output and "xj" not in output


def test_open_writable_backs_up_the_losing_write_when_writers_conflict(s3, tmp_path):
    with (
        pytest.raises(OSError, match="another command has written"),
        open_writable(s3.uri("run")) as slow_directory,
    ):
        s3.switch_machine("second")
        with open_writable(s3.uri("run")) as fast_directory:
            for directory, text in {slow_directory: "slow", fast_directory: "quick"}.items():
                directory.mkdir()
                (directory / "a").write_text(text)
    s3.switch_machine("first")
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "quick"}
    assert [file.read_text() for file in tmp_path.glob("first/*/unsent-*/a")] == ["slow"]


def test_external_directory_is_read_only(run_cli, s3, search_run):
    fs.copy_files(
        str(search_run / "episodes" / "forest"), f"{s3.root}/external", destination_filesystem=s3.store
    )
    assert run_cli("show", s3.uri("external"), "--json").json()["episodes"] == 8
    assert run_cli("run", "atari", "--out", s3.uri("external")).assert_rejected("only read")


def test_open_writable_downloads_files_deleted_from_the_cache(s3):
    with open_writable(s3.uri("run")) as directory:
        (directory / "best").mkdir(parents=True)
        (directory / "best" / "a").write_text("kept")
    shutil.rmtree(directory / "best")
    with open_writable(s3.uri("run")):
        pass
    s3.switch_machine("second")
    assert read_texts(fetch_to_local_path(s3.uri("run"))) == {"a": "kept"}


def test_job_rejects_paths_in_its_temporary_directory(run_cli, search_run, tmp_path, monkeypatch):
    (working_directory := tmp_path / "working_dir_files").mkdir()
    shutil.copytree(search_run, tmp_path / "wormi" / "runs" / "trails")
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert list(run_cli("remove", "runs/trails", "desert", "--json").json()["world_models"]) == ["forest"]
    (working_directory / "data" / "games").mkdir(parents=True)
    assert run_cli("run", "atari", "--set", "env.args.games=data/games").assert_rejected(
        "data/games", "temporary directory"
    )
    with pytest.raises(BadInput, match="temporary directory"), open_writable(working_directory / "runs"):
        pass
