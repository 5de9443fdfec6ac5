"""Interleavings, kills and damage, at the granularity of store operations, on an in-memory file system.

WORMI_TEST_SCHEDULES sets the number of random schedules.
"""

import hashlib
import io
import json
import os
import random
import shutil
import threading
from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
from pyarrow import fs

from wormi_ray.storage.remote.local_cache import ObjectStoreCache
from wormi_ray.utils.errors import BadInput

URI = "s3://bucket/run"
ROOT = "bucket/run"
INITIAL_FILES = {"log": "", "constant": "constant", "nested/toggled": "initial"}
SCHEDULE_COUNT = int(os.environ.get("WORMI_TEST_SCHEDULES", "40"))


class Killed(BaseException):
    """Simulates SIGKILL at a store operation."""


class Process(threading.Thread):
    """Runs `function` only as far as `advance` allows."""

    def __init__(self, function):
        super().__init__(daemon=True)
        self.function = function
        self.result = None
        self.error = None
        self.is_killed = False
        self.is_done = False
        self.remaining_operations = 0
        self.resumed = threading.Semaphore(0)
        self.paused = threading.Semaphore(0)
        self.start()

    def run(self):
        self.resumed.acquire()
        try:
            self.result = self.function()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self.paused.release()

    def advance(self, operation_count=10**6):
        if not self.is_done:
            self.remaining_operations = operation_count
            self.resumed.release()
            self.paused.acquire()

    def kill(self):
        self.is_killed = True
        self.advance()

    def wait_for_turn(self):
        while self.remaining_operations == 0:
            self.paused.release()
            self.resumed.acquire()
        self.remaining_operations -= 1
        if self.is_killed:
            raise Killed


class MemoryFileSystem:
    """Weaker than S3: a write is visible half done, and a copy can end after its source is deleted."""

    def __init__(self):
        self.objects = {}
        self.write_count = 0
        self.read_paths = []

    def begin_operation(self):
        if isinstance(process := threading.current_thread(), Process):
            process.wait_for_turn()

    def put(self, path, content):
        self.write_count += 1
        self.objects[path] = (content, 1 + self.write_count // 4)  # a coarse clock, like S3's

    def get_file_info(self, selector):
        if isinstance(selector, str):
            return SimpleNamespace(is_file=selector in self.objects)
        self.begin_operation()
        return [
            SimpleNamespace(path=path, size=len(content), mtime_ns=mtime, is_file=True)
            for path, (content, mtime) in self.objects.items()
        ]

    def open_input_stream(self, path, compression=None):
        self.begin_operation()
        if path not in self.objects:
            raise FileNotFoundError(path)
        self.read_paths.append(path)
        return io.BytesIO(self.objects[path][0])

    @contextmanager
    def open_output_stream(self, path, compression=None):
        yield (stream := io.BytesIO())
        content = stream.getvalue()
        for part in [content[: len(content) // 2], content] if content else [content]:
            self.begin_operation()
            self.put(path, part)

    def copy_file(self, source, target):
        with self.open_output_stream(target) as stream:
            stream.write(self.open_input_stream(source).read())

    def delete_file(self, path):
        self.begin_operation()
        self.write_count += 1
        if self.objects.pop(path, None) is None:
            raise FileNotFoundError(path)

    def create_dir(self, path):
        pass


class Deployment:
    """One store, and machines that each have a cache."""

    def __init__(self, directory, monkeypatch):
        self.monkeypatch = monkeypatch
        self.directories = (directory / str(index) for index in count())
        self.reset()
        file_system = SimpleNamespace(from_uri=lambda uri: (self.store, ROOT))
        monkeypatch.setattr(
            "wormi_ray.storage.remote.object_store.fs",
            SimpleNamespace(FileSystem=file_system, FileSelector=fs.FileSelector),
        )
        monkeypatch.setattr(
            "wormi_ray.storage.remote.commit_log.time", SimpleNamespace(sleep=lambda seconds: None)
        )
        for module in ("local_cache", "directory"):
            monkeypatch.setattr(
                f"wormi_ray.storage.remote.{module}.open_progress_bar",
                lambda *_: nullcontext(lambda units: None),
            )

    def reset(self):
        self.store = MemoryFileSystem()
        self.directory = next(self.directories)

    def open_cache(self, machine, uri=URI):
        self.monkeypatch.setenv("WORMI_CACHE", str(self.directory / machine))
        return ObjectStoreCache(uri, URI)

    def write(self, machine, files=None):
        with self.open_cache(machine).open_writable() as directory:
            if files is not None:
                write_files(directory, files)

    def read(self, machine="fresh"):
        shutil.rmtree(self.directory / "fresh", ignore_errors=True)
        return read_files(self.open_cache(machine).fetch_to_local_path())

    def read_backups(self, machine):
        return [read_files(path) for path in (self.directory / machine).glob("*/unsent-*")]

    def write_unversioned(self, files):
        """Store `files` with an index that has no history."""
        for name, text in files.items():
            self.store.put(f"{ROOT}/{name}", text.encode())
        self.store.put(f"{ROOT}/_wormi_index.json", json.dumps({"files": hash_files(files)}).encode())

    def assert_published(self, files):
        objects = {
            path.removeprefix(f"{ROOT}/"): value[0].decode() for path, value in self.store.objects.items()
        }
        assert {key: text for key, text in objects.items() if not key.startswith("_wormi")} == files
        assert json.loads(objects["_wormi_index.json"])["files"] == hash_files(files)


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    return Deployment(tmp_path, monkeypatch)


def hash_files(files):
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}


def read_files(directory):
    return {
        str(file.relative_to(directory)): file.read_text() for file in directory.rglob("*") if file.is_file()
    }


def write_files(directory, files):
    shutil.rmtree(directory, ignore_errors=True)
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def apply_edit(files, writer):
    """Overwrite one file, add one, and delete or restore one. The file `log` lists the writers in order."""
    edited = files | {"log": files.get("log", "") + writer, f"added-{writer}": writer * 2}
    if edited.pop("nested/toggled", None) is None:
        edited["nested/toggled"] = f"restored by {writer}"
    return edited


class Scenario:
    """The writers named in `writers`, of which `n` changes nothing, and a reader `r`."""

    def __init__(self, deployment, writers, layout="versioned"):
        deployment.reset()
        self.deployment = deployment
        self.initial_files = {} if layout == "empty" else INITIAL_FILES
        if layout == "versioned":
            deployment.write("initial", INITIAL_FILES)
        elif layout == "unversioned":
            deployment.write_unversioned(INITIAL_FILES)
        self.edits = {}
        self.processes = {writer: self.start_writer(writer) for writer in writers}
        cache = deployment.open_cache("r")
        self.processes["r"] = Process(lambda: read_files(cache.fetch_to_local_path()))

    def start_writer(self, writer):
        cache = self.deployment.open_cache(writer)

        def write():
            with cache.open_writable() as directory:
                if writer != "n":
                    self.edits[writer] = apply_edit(read_files(directory), writer)
                    write_files(directory, self.edits[writer])

        return Process(write)

    def assert_consistent(self, files):
        expected = self.initial_files
        for writer in files.get("log", ""):
            expected = apply_edit(expected, writer)
        assert files == expected

    def read(self, machine="fresh"):
        try:
            return self.deployment.read(machine)
        except BadInput as error:
            assert not self.initial_files and "does not exist" in str(error)
            return {}

    def finish_and_check(self):
        for process in self.processes.values():
            process.advance()
        reader = self.processes.pop("r")
        if reader.error is None:
            self.assert_consistent(reader.result)
        else:
            assert not self.initial_files and "does not exist" in str(reader.error)
        objects = dict(self.deployment.store.objects)
        stored = self.read()
        assert self.deployment.store.objects == objects
        self.assert_consistent(stored)
        killed = [writer for writer, process in self.processes.items() if isinstance(process.error, Killed)]
        for writer, process in self.processes.items():
            is_stored = writer in stored.get("log", "")
            if process.error is None:
                assert is_stored or writer == "n"
            elif writer not in killed:
                assert "another command has written" in str(process.error), repr(process.error)
                assert writer != "n" and not is_stored and stored["log"]
            if writer in self.edits and not is_stored:
                assert self.edits[writer] in [self.read(writer), *self.deployment.read_backups(writer)]
        if stored and not killed:
            self.deployment.assert_published(stored)
        # A killed writer blocks nobody, and the next commit leaves no garbage.
        for writer in killed:
            self.deployment.write(writer)
        with self.deployment.open_cache("fresh").open_writable() as directory:
            final = apply_edit(read_files(directory), "z")
            write_files(directory, final)
        self.assert_consistent(final)
        assert final["log"].startswith(stored.get("log", ""))
        self.deployment.assert_published(final)
        assert len(self.deployment.store.objects) == len(final) + 3  # two indexes and the commit


@pytest.mark.parametrize(("other", "is_killed"), [("b", False), ("b", True), ("n", False)])
def test_cache_stays_consistent_when_a_writer_stops_at_each_operation(deployment, other, is_killed):
    """`b` runs entirely while `a` is stopped. `n` starts before `a`, and ends while `a` is stopped."""
    for operation_count in count(1):
        scenario = Scenario(deployment, ["a", other])
        writer = scenario.processes["a"]
        if other == "n":
            scenario.processes["n"].advance(4)  # its fetch and its check of write access
        writer.advance(operation_count)
        has_finished = writer.is_done
        if is_killed:
            writer.kill()
        scenario.processes["r"].advance(3)
        scenario.processes[other].advance()
        scenario.finish_and_check()
        if has_finished:
            break
    assert operation_count > 30


@pytest.mark.parametrize("operation_count", range(5))
def test_cache_has_one_winner_when_two_writers_have_claimed_ballots(deployment, operation_count):
    scenario = Scenario(deployment, "ab", "unversioned")
    for claim_count, writer in enumerate("ab", start=1):
        while sum(path.endswith(".claim") for path in deployment.store.objects) < claim_count:
            assert not scenario.processes[writer].is_done
            scenario.processes[writer].advance(1)
    scenario.processes["b"].advance(operation_count)
    scenario.finish_and_check()
    assert sum(process.error is None for process in scenario.processes.values()) == 1


def test_cache_stays_consistent_under_random_schedules(deployment):
    for seed in range(SCHEDULE_COUNT):
        generator = random.Random(seed)
        layout = generator.choice(["versioned", "unversioned", "empty"])
        scenario = Scenario(deployment, generator.choice(["ab", "ab", "abc", "abn"]), layout)
        for _ in range(generator.randrange(4, 50)):
            name = generator.choice(list(scenario.processes))
            scenario.processes[name].advance(generator.choice([1, 1, 2, 3, 5, 8, 20]))
            if name != "r" and generator.random() < 0.03:
                scenario.processes[name].kill()
        try:
            scenario.finish_and_check()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize(
    "pattern", ["constant", "_wormi_index.json", "_wormi/", "_wormi", ".index", "index", ""]
)
@pytest.mark.parametrize("is_versioned", [False, True])
@pytest.mark.parametrize("damage", ["deleted", "overwritten"])
def test_open_writable_repairs_the_store_from_a_good_copy(deployment, pattern, is_versioned, damage):
    if is_versioned:
        deployment.write("a", INITIAL_FILES)
    else:
        deployment.write_unversioned(INITIAL_FILES)
    deployment.write("a")
    for path, (content, _) in list(deployment.store.objects.items()):
        if pattern in path and damage == "deleted":
            del deployment.store.objects[path]
        elif pattern in path and (pattern or "_wormi" not in path):
            deployment.store.put(path, b"x" * len(content))
    deployment.write("a")
    deployment.assert_published(INITIAL_FILES)
    assert deployment.read() == INITIAL_FILES


def test_open_writable_stores_no_damage_from_the_local_copy(deployment):
    deployment.write("a", INITIAL_FILES)
    (deployment.open_cache("a").fetch_to_local_path() / "constant").write_text("constanu")
    deployment.write("a")
    assert deployment.read() == deployment.read("a") == INITIAL_FILES
    assert deployment.read_backups("a") == [INITIAL_FILES | {"constant": "constanu"}]


def test_open_writable_downloads_no_unchanged_file_twice(deployment):
    deployment.write("a", INITIAL_FILES)
    deployment.write("a", apply_edit(INITIAL_FILES, "a"))
    deployment.store.read_paths.clear()
    deployment.write("a", apply_edit(INITIAL_FILES, "b"))
    assert f"{ROOT}/constant" not in deployment.store.read_paths


def test_open_writable_starts_empty_when_the_directory_is_gone_and_restore_is_false(deployment):
    deployment.write("a", INITIAL_FILES)
    deployment.store.objects.clear()
    with deployment.open_cache("a").open_writable(restore=False) as directory:
        assert not directory.exists()
    assert deployment.store.objects == {}
    assert deployment.read_backups("a") == [INITIAL_FILES]


@pytest.mark.parametrize("replacement", ["another run", "an older version", "foreign files"])
def test_fetch_backs_up_the_copy_when_the_store_is_replaced(deployment, replacement):
    deployment.write("a", {"log": "old"})
    old_objects = dict(deployment.store.objects)
    deployment.write("a", INITIAL_FILES)
    deployment.store.objects.clear()
    if replacement == "another run":
        deployment.write("b", {"log": "old"})
    elif replacement == "an older version":
        deployment.store.objects.update(old_objects)
    else:
        deployment.store.put(f"{ROOT}/log", b"old")
    assert deployment.read("a") == {"log": "old"}
    assert deployment.read_backups("a") == [INITIAL_FILES]


def test_fetch_makes_no_backup_when_a_writer_replaced_the_files(deployment):
    deployment.write("a", INITIAL_FILES)
    deployment.write("b", {"log": "new"})
    assert deployment.read("a") == {"log": "new"}
    assert deployment.read_backups("a") == []


def test_fetch_follows_a_later_index_without_history(deployment):
    deployment.write("a", INITIAL_FILES)
    deployment.write_unversioned(INITIAL_FILES | {"log": "later"})
    assert deployment.read("a") == INITIAL_FILES | {"log": "later"}
    deployment.write("a", {"log": "last"})
    assert deployment.read() == {"log": "last"}
    deployment.assert_published({"log": "last"})


def test_cache_keeps_unstored_work_when_its_cache_key_included_the_password(deployment):
    uri = "s3://key:hush@bucket/run"
    cache_directory = deployment.directory / "a" / hashlib.sha256(uri.encode()).hexdigest()[:16]
    write_files(cache_directory, {"copy/run/log": "unstored", "unsent": "", "_wormi_index.json": "{}"})
    with deployment.open_cache("a", uri).open_writable():
        assert not cache_directory.exists()
    assert deployment.read() == {"log": "unstored"}
