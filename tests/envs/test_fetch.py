"""Dataset downloads. Every pinned URL points to a loopback server, so no test contacts a real host."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from wormi_envs import pins
from wormi_envs.assets import alfworld, virtualhome
from wormi_envs.fetch import fetch

TASKS_SOURCE = b"""
raise SystemExit("this module must never run")
TASKS_SET: dict = {"Open box": [("box", "is", "open")], "Put pen on bed": [("pen", "on", "bed")]}
SEEN_TASKS: list[int] = [1]
SEEN_DOMAIN_TMOW: list[int] = [10, 11, 12, 13, 14, 15, 16]
UNSEEN_DOMAIN_TMOW: list[int] = [0]
"""
TASKS = {
    "tasks": [
        {"instruction": "Open box", "goal": [["box", "is", "open"]], "seen": False},
        {"instruction": "Put pen on bed", "goal": [["pen", "on", "bed"]], "seen": True},
    ],
    "seen_scenes": [10, 11, 12, 13, 14, 15],
    "unseen_scenes": [16, 0],
}
SCENES = {
    "tasks.json": json.dumps(TASKS, indent=1).encode(),
    "resources/properties.json": b"properties",
    "scenes/0.json": b"scene 0",
    "scenes/1.json": b"scene 1",
}
TRIALS = ["json_2.1.1/train/pick-Pen-1/trial_1", "json_2.1.1/valid_unseen/heat-Egg-10/trial_2"]
GAMES = {f"{trial}/game.tw-pddl": b"game" for trial in TRIALS}
DESCRIPTIONS = {f"{trial}/traj_data.json": b"description" for trial in TRIALS}
LAST_SCENE = "/graphs/1_m_graph.json"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, whose values are bytes or a function of the handler, and logs each path."""

    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        if callable(content):
            content(self)
        elif content is None:
            self.send_error(404)
        else:
            self.send_content(content, len(content))

    def send_content(self, content, length):
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def publish_archive(server, name, members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    server.files[f"/releases/{name}"] = buffer.getvalue()
    pins.ALFWORLD_ARCHIVE_DIGESTS[name] = compute_sha256(buffer.getvalue())


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.files = {
            "/tasks.py": TASKS_SOURCE,
            "/resources/properties.json": b"properties",
            "/graphs/0_m_graph.json": b"scene 0",
            LAST_SCENE: b"scene 1",
        }
        local_pins = {
            "ALFWORLD_RELEASES_URL": f"{server.url}/releases",
            "ALFWORLD_ARCHIVE_DIGESTS": {},
            "ALFWORLD_GAME_COUNTS": {"train": 1, "valid_unseen": 1},
            "TASKS_URL": f"{server.url}/tasks.py",
            "TASKS_DIGEST": compute_sha256(SCENES["tasks.json"]),
            "RESOURCES_URL": f"{server.url}/resources",
            "RESOURCE_DIGESTS": {"properties.json": compute_sha256(b"properties")},
            "SCENES_URL": f"{server.url}/graphs",
            "SCENE_DIGESTS": {0: compute_sha256(b"scene 0"), 1: compute_sha256(b"scene 1")},
        }
        for name, value in local_pins.items():
            monkeypatch.setattr(pins, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        publish_archive(server, "v2/games.zip", GAMES)
        publish_archive(server, "v1/descriptions.zip", DESCRIPTIONS)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "expected"), [("alfworld", GAMES | DESCRIPTIONS), ("virtualhome", SCENES)])
def test_fetch_downloads_each_file_once(server, tmp_path, name, expected):
    directory = tmp_path / "new" / "data"
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(fetch, [name] * 2, [directory] * 2)) == [directory] * 2
    assert fetch(name, directory) == directory
    assert read_files(directory) == expected
    assert len(server.requests) == len(set(server.requests))


@pytest.mark.parametrize(
    ("name", "cache"), [("alfworld", ".cache/alfworld"), ("virtualhome", ".cache/wormi/virtualhome")]
)
def test_fetch_uses_default_directory(server, tmp_path, monkeypatch, name, cache):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(f"{name.upper()}_DATA", raising=False)
    assert fetch(name) == tmp_path / cache
    monkeypatch.setenv(f"{name.upper()}_DATA", str(tmp_path / "chosen"))
    assert fetch(name) == tmp_path / "chosen"


def test_fetch_reports_progress_per_file(server, tmp_path):
    calls = []
    fetch("alfworld", tmp_path, lambda *call: calls.append(call))
    assert calls == [("games.zip", 0, 2), ("descriptions.zip", 1, 2), ("descriptions.zip", 2, 2)]


def test_fetch_adds_missing_files_and_preserves_existing_ones(server, tmp_path):
    user_files = {"scenes/0.json": b"edited", "scenes/mine.json": b"mine"}
    for name, content in {**user_files, ".fetching/scenes/9.json": b"left by a killed fetch"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    fetch("virtualhome", tmp_path)
    assert read_files(tmp_path) == SCENES | user_files


@pytest.mark.parametrize(
    ("path", "response", "error", "cause"),
    [
        (LAST_SCENE, None, OSError, "404"),
        (LAST_SCENE, lambda handler: handler.send_content(b"sce", length=7), OSError, "IncompleteRead"),
        (LAST_SCENE, lambda handler: handler.rfile.read(1), OSError, "timed out"),
        (LAST_SCENE, b"scene 2", ValueError, "SHA-256"),
        ("/tasks.py", b"<html>", ValueError, "SyntaxError"),
        ("/tasks.py", TASKS_SOURCE.replace(b"[1]", b"list([1])"), ValueError, "malformed"),
        ("/tasks.py", TASKS_SOURCE.replace(b"box", b"jar"), ValueError, "SHA-256"),
    ],
    ids=["missing", "truncated", "timeout", "corrupt", "not Python", "not a literal", "other tasks"],
)
def test_fetch_names_the_cause_and_writes_nothing_when_download_fails(
    server, tmp_path, monkeypatch, path, response, error, cause
):
    monkeypatch.setattr("wormi_envs.assets.download.TIMEOUT_SECONDS", 2)
    server.files[path] = response
    (tmp_path / "notes.txt").write_bytes(b"mine")
    with pytest.raises(error, match=cause) as error_info:
        fetch("virtualhome", tmp_path)
    assert server.url + path in str(error_info.value)
    assert read_files(tmp_path) == {"notes.txt": b"mine"}


def test_fetch_writes_nothing_when_interrupted(server, tmp_path):
    def interrupt(_name, completed_count, _total):
        if completed_count == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch("virtualhome", tmp_path, interrupt)
    assert read_files(tmp_path) == {}


def test_fetch_extracts_only_game_files(server, tmp_path):
    unrelated_members = [
        "../../outside",
        "json_2.1.1/train/../../game.tw-pddl",
        "json_2.1.1/valid_train/pick-Pen-2/trial_3/game.tw-pddl",
        "json_2.1.1/train/unsolvable-Pen-3/trial_4/traj_data.json",
    ]
    publish_archive(server, "v1/descriptions.zip", DESCRIPTIONS | dict.fromkeys(unrelated_members, b"other"))
    fetch("alfworld", tmp_path)
    assert read_files(tmp_path) == GAMES | DESCRIPTIONS


def test_fetch_rejects_archives_with_missing_games(server, tmp_path):
    publish_archive(server, "v2/games.zip", {f"{TRIALS[0]}/game.tw-pddl": b"game"})
    with pytest.raises(ValueError, match="lack some of the games"):
        fetch("alfworld", tmp_path)
    assert read_files(tmp_path) == {}


def test_fetch_error_lists_choices_when_name_is_unknown(tmp_path):
    with pytest.raises(ValueError, match="alfworld or virtualhome"):
        fetch("alfred", tmp_path)


def test_fetch_module_imports_neither_torch_nor_ray():
    script = "import sys, wormi_envs.fetch; print({'torch', 'ray', 'wormi_ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.skipif("VIRTUALHOME_DATA" not in os.environ, reason="needs VIRTUALHOME_DATA")
def test_pinned_digests_match_real_scenes():
    files = read_files(Path(os.environ["VIRTUALHOME_DATA"]))
    pinned = {download.path: download.sha256 for download in virtualhome.list_downloads()}
    assert {path: compute_sha256(files[path]) for path in pinned} == pinned


@pytest.mark.skipif("ALFWORLD_DATA" not in os.environ, reason="needs ALFWORLD_DATA")
def test_completeness_check_accepts_real_games():
    directory = Path(os.environ["ALFWORLD_DATA"])
    games = [
        game.relative_to(directory).as_posix() for game in directory.glob("json_2.1.1/*/*/*/game.tw-pddl")
    ]
    assert alfworld.has_games(directory)
    assert [game for game in games if not alfworld.GAME_FILE_PATTERN.fullmatch(game)] == []


def test_fetch_extracts_only_supertuxkart_data(server, monkeypatch, tmp_path):
    expected = {"data/supertuxkart.1.5": b"", "data/tracks/farm/track.xml": b"track"}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in (expected | {"src/main.cpp": b"code"}).items():
            member = tarfile.TarInfo(f"SuperTuxKart-1.5-src/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    server.files["/game.tar.gz"] = buffer.getvalue()
    monkeypatch.setattr(pins, "SUPERTUXKART_URL", f"{server.url}/game.tar.gz")
    monkeypatch.setattr(pins, "SUPERTUXKART_DIGEST", compute_sha256(buffer.getvalue()))
    assert read_files(fetch("supertuxkart", tmp_path)) == expected
