"""Fixtures that run `wormi import`."""

import itertools

import pandas as pd
import pytest


@pytest.fixture
def import_episodes(run_cli, tmp_path):
    """Return a function that imports a source and returns its rows as a DataFrame.

    The function's `output_directory` and `stderr` attributes describe its latest call.
    """
    indices = itertools.count()

    def run_import(source, *options):
        run_import.output_directory = tmp_path / f"out-{next(indices)}"
        result = run_cli("import", source, "--out", run_import.output_directory, "--json", *options)
        run_import.stderr = result.stderr
        assert result.json()
        return pd.read_parquet(run_import.output_directory)

    return run_import


@pytest.fixture
def assert_import_rejected(run_cli, tmp_path):
    """Return a function which asserts that an import fails with `words` in its error, and writes nothing."""

    def assert_rejected(source, *words, options=()):
        paths_before = set(tmp_path.iterdir())
        run_cli("import", source, "--out", tmp_path / "never", *options).assert_rejected(*words)
        assert set(tmp_path.iterdir()) == paths_before

    return assert_rejected
