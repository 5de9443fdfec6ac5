"""Fixtures that all tests share: the command line, a Ray cluster, tiny models and finished runs."""

import io
import json
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import yaml
from filelock import FileLock
from playwright.sync_api import sync_playwright

import errands
import trails

os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # so that Ray's workers find `errands`

OFFLINE_BROWSER_ARGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUICK_DIRECTORIES = (
    "config",
    "data",
    "envs",
    "evaluation",
    "library",
    "lm",
    "reports",
    "rollout",
    "search",
    "stored",
)


def pytest_collection_modifyitems(items):
    """Order quick files last, so that the processes of `make test` finish together."""
    items.sort(key=lambda item: item.path.parent.name in QUICK_DIRECTORIES)


class Result(NamedTuple):
    """The exit status and output of one command."""

    status: int
    stdout: str
    stderr: str

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def assert_rejected(self, *words):
        assert (self.status, self.stdout) == (2, ""), self
        line = self.stderr.strip().splitlines()[-1]
        assert line.startswith("error: ") and all(word in line for word in words), line
        return True


@pytest.fixture(scope="session")
def run_cli():
    """Return a function that runs `wormi` in this process, so that all tests share one Ray cluster."""
    from wormi_ray.cli import main

    def run_command(*arguments):
        stdout = io.StringIO()
        stderr = io.StringIO()
        argv = patch.object(sys, "argv", ["wormi", *map(str, arguments)])
        with argv, redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
            main()
        return Result(exit_info.value.code, stdout.getvalue(), stderr.getvalue())

    return run_command


@pytest.fixture(scope="session")
def cluster():
    """Start a local Ray cluster with two CPUs and one logical GPU."""
    from wormi_ray.cluster.connection import connect

    with connect(num_cpus=2, num_gpus=1):
        yield


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that writes a named directory once, for all test processes to share."""
    process_directory = tmp_path_factory.getbasetemp()
    shared_directory = (
        process_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else process_directory
    ) / "shared"

    def build_directory(name, write):
        with FileLock(shared_directory / f"{name}.lock"):
            if not (marker_file := shared_directory / f"{name}.done").exists():
                write(shared_directory / name)
                marker_file.touch()
        return shared_directory / name

    return build_directory


@pytest.fixture(scope="session")
def models(build_once):
    from tiny_models import write_embedder, write_model

    writers = {
        "base": partial(write_model, hidden_size=64),
        "other": lambda directory: write_model(directory, "gpt2", "bytes", hidden_size=48, layer_count=2),
        "metaspace": partial(write_model, style="metaspace"),
        "embedder": write_embedder,
    }
    return {name: str(build_once(name, write)) for name, write in writers.items()}


@pytest.fixture(scope="session")
def recipe_file(tmp_path_factory, models):
    sites = ["farm", "port", "mine"]
    recipe = {
        "device": "cpu",
        "precision": "fp32",
        "env": {"id": errands.ID},
        "demonstrations": {"episodes": 64, "noise": 0.15},
        "domains": {site: {"sites": [site]} for site in sites},
        "world_models": {
            "base": models["base"],
            "adapted_layers": 1,
            "primer": {"steps": 30, "learning_rate": 1e-3},
            "training": {"steps": 150, "learning_rate": 1e-3, "max_epochs": None},
            "implanting": {"steps": 150, "learning_rate": 1e-3},
        },
        "retrieval": {"embedder": models["embedder"], "k": 2},
        "composer": {"reasoner": models["base"], "alpha": 3e-3},
        "evaluation": {"splits": {"known": {"sites": sites}, "new": {"sites": ["camp"]}}, "batch_size": 2},
    }
    file = tmp_path_factory.mktemp("recipe") / "errands.yaml"
    file.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return file


@pytest.fixture(scope="session")
def implanting_run(build_once, run_cli, cluster, recipe_file):
    """Return a finished implanting run. Tests that modify it take `run_copy`."""
    return build_once(
        "errands", lambda directory: run_cli("run", recipe_file, "--out", directory, "--json").json()
    )


@pytest.fixture(scope="session")
def mixed_architecture_run(build_once, run_cli, cluster, recipe_file, models):
    """Return a run of fully fine-tuned world models, fused with the reasoner at two layer pairs.

    The reasoner has another architecture, size and tokenizer.
    """
    settings = {
        "world_models.kind": "whole",
        "world_models.primer.steps": 0,
        "world_models.training.steps": 80,
        "world_models.training.learning_rate": 3e-3,
        "composer.reasoner": models["other"],
        "composer.layers": "[[1, 0], [2, 1]]",
        "composer.gain": 1,
        "composer.meta_steps": 28,
        "composer.alpha": 0.004,
        "composer.inner_steps": 20,
    }
    set_options = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    return build_once(
        "mismatched",
        lambda directory: run_cli("run", recipe_file, "--out", directory, "--json", *set_options).json(),
    )


@pytest.fixture(scope="session")
def search_recipe(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipe") / "trails.yaml"
    file.write_text(yaml.safe_dump(trails.RECIPE, sort_keys=False))
    return file


@pytest.fixture(scope="session")
def search_run(build_once, run_cli, cluster, search_recipe):
    """Return a finished search run."""
    return build_once(
        "trails", lambda directory: run_cli("run", search_recipe, "--out", directory, "--json").json()
    )


@pytest.fixture
def run_copy(implanting_run, tmp_path):
    return Path(shutil.copytree(implanting_run, tmp_path / "moved"))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_BROWSER_ARGS)


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens HTML. Then check that the page requested and logged nothing."""
    file = tmp_path / "report.html"
    page = browser.new_page(offline=True)
    requests = []
    messages = []
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(error.message))

    def open_html(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_html
    page.close()
    assert requests == [file.as_uri()]
    assert messages == []
