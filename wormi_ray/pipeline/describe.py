"""Summaries of runs, sweeps, libraries and episode datasets, for `wormi show`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wormi_ray.data.dataset import EpisodeDataset, list_parquet_files
from wormi_ray.library.manifest import WorldModelDirectory, read_library
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.utils.errors import BadInput

SWEEP_FILE = "sweep.json"


def describe_path(path: Path) -> dict[str, Any]:
    """Return a JSON summary of what is stored at `path`. Its key `kind` says what that is."""
    run = RunDirectory(path)
    if not path.exists():
        raise BadInput(f"{path} does not exist")
    if run.recipe_file.exists():
        recipe = run.load_recipe()
        return {
            "kind": "run",
            "method": recipe.method,
            "env": recipe.env.id,
            **run.get_artifact_checks().describe_models(recipe),
            "k": recipe.retrieval.k,
            **_describe_state(run),
            "world_models": describe_library(run.get_world_models()),
            "metrics": _read_json(run.metrics_file),
            **{
                file.stem: _read_json(file)
                for file in (run.predictions_file, run.comparison_file)
                if file.exists()
            },
        }
    if (path / SWEEP_FILE).exists():
        outputs = {
            name: str(path / name) for name in ("trials.csv", "report.html", "best") if (path / name).exists()
        }
        return {"kind": "sweep", "finished_trials": len(list(path.glob("trials/*.json"))), **outputs}
    world_model = WorldModelDirectory(path)
    if world_model.manifest_file.exists():
        return {"kind": "world model", "world_models": describe_library({run.directory.name: world_model})}
    if (world_models := read_library(path)) or RunDirectory(run.directory.parent).library == run.directory:
        return {"kind": "library", "world_models": describe_library(world_models)}
    if path.is_file() or list_parquet_files(path):
        return {"kind": "episodes", **EpisodeDataset(path).summarize()}
    raise BadInput(f"{path} is not a run, a library or a directory of episodes")


def _read_json(file: Path) -> Any:
    with wrap_read_errors(file):
        return json.loads(file.read_bytes()) if file.exists() else {}


def _describe_state(run: RunDirectory) -> dict[str, Any]:
    state: dict[str, Any] = {"playable": True}
    try:
        run.get_validated_world_models()
    except BadInput as error:
        state = {"playable": False, "problem": str(error)}
    if removed := run.get_removed_domains():
        state["removed"] = removed
    return state


def describe_library(world_models: Mapping[str, WorldModelDirectory]) -> dict[str, Any]:
    """Return the user-facing manifest fields of each of `world_models`, by name."""
    fields = {"kind", "base", "base_revision", "implanted", "episodes", "steps", "scores"}
    return {name: model.manifest.model_dump(include=fields) for name, model in world_models.items()}
