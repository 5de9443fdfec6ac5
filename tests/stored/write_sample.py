"""Writes the sample of the current format version: a run of each method, a sweep, and the decisions.

Its tiny models are stored in a separate Hugging Face cache, so that the runs contain no local path.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

sys.path.insert(0, str(TESTS_DIRECTORY := Path(__file__).parents[1]))
import errands
import trails
from tiny_models import write_embedder, write_model
from wormi_ray.storage.metadata import FORMAT_VERSION

DECIDE_SCRIPT = """
import json, numpy, wormi_ray
from wormi_ray.rollout.agent import DecisionRequest

frames = numpy.random.default_rng(0).integers(256, size=(3, 24, 32, 3), dtype="uint8")
sites = ("farm", "camp")
requests = {
    "text": [DecisionRequest([f"{site}. fetch hay"], [], ["go barn", "go tent"]) for site in sites],
    "frames": [DecisionRequest([frame]) for frame in frames],
}
print(json.dumps({
    name: [[decision.action, [(item.name, item.distance, item.attention) for item in decision.world_models]]
           for decision in wormi_ray.load(name).decide(batch)]
    for name, batch in requests.items()
}))
"""
SHORT_SCHEDULE = {"steps": 20, "learning_rate": 0.01}
TEXT_RECIPE = {
    "device": "cpu",
    "precision": "fp32",
    "env": {"id": errands.ID},
    "demonstrations": {"episodes": 4},
    "domains": {site: {"sites": [site]} for site in ("farm", "port")},
    "world_models": {
        "base": "sample/base",
        "rank": 2,
        "primer": SHORT_SCHEDULE,
        "training": SHORT_SCHEDULE,
        "implanting": SHORT_SCHEDULE,
    },
    "retrieval": {"embedder": "sample/embedder"},
    "composer": {"reasoner": "sample/base", "heads": 2, "meta_steps": 1},
    "evaluation": {"splits": {"known": {"sites": ["farm"]}}},
}
FRAMES_RECIPE = trails.RECIPE | {
    "demonstrations": {"episodes": 2},
    "encoder": {"width": 2},
    "planet": {"steps": 1, "hidden": 4, "state": 2},
    "prediction": {"episodes": 1, "horizon": 1, "starts": 1},
    "comparison": {},
}
SWEEP_CONFIG = {
    "recipe": "frames.yaml",
    "space": {"planner.k": [2]},
    "validation": {"splits": {"moor": {"trail": "moor"}}, "episodes": 1},
}


def run_command(directory, *command):
    env = os.environ | {
        "HF_HUB_CACHE": str(directory / "hub"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(TESTS_DIRECTORY),
    }
    return subprocess.check_output(command, cwd=directory, env=env, text=True)


def write_sample(directory):
    for name, writer in {
        "base": lambda path: write_model(path, hidden_size=16, layer_count=2),
        "embedder": write_embedder,
    }.items():
        writer((repository := directory / "hub" / f"models--sample--{name}") / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0" * 40)
    for name, recipe in {"text": TEXT_RECIPE, "frames": FRAMES_RECIPE, "sweep": SWEEP_CONFIG}.items():
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
        run_command(directory, "wormi", "sweep" if name == "sweep" else "run", f"{name}.yaml", "--out", name)
    run_command(directory, "wormi", "collect", errands.ID, "--env-arg", "sites=[camp]", "--out", "camp")
    run_command(directory, "wormi", "implant", "text", "camp", "--name", "camp")
    run_command(directory, "wormi", "implant", "frames", "frames/held_out/forest", "--name", "again")
    for path in (directory / "sweep").iterdir():
        if path.is_dir() and path.name != "trials":  # logs, and more runs
            shutil.rmtree(path)
    (directory / "decide.py").write_text(DECIDE_SCRIPT)
    (directory / "decided.json").write_text(run_command(directory, sys.executable, "decide.py"))


if __name__ == "__main__":
    sample = Path(__file__).with_name(f"version-{FORMAT_VERSION}")
    if sample.with_suffix(".tar.xz").exists():
        sys.exit(f"{sample} already exists, and must never change")
    with tempfile.TemporaryDirectory() as staging_directory:
        write_sample(Path(staging_directory))
        shutil.make_archive(str(sample), "xztar", staging_directory)
