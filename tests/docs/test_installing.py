"""Installation into a new virtual environment. To work offline, it links to the declared packages."""

import json
import shutil
import subprocess
import sys
import venv
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from processes import get_subprocess_environment
from tiny_models import write_model

ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


def iter_dependencies(package, extras, seen):
    for requirement in map(Requirement, package.requires or ()):
        is_required = not requirement.marker or any(
            requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)
        )
        if is_required and (key := (requirement.name, *requirement.extras)) not in seen:
            seen.add(key)
            yield (dependency := distribution(requirement.name))
            yield from iter_dependencies(dependency, requirement.extras, seen)


def install_package(source, directory, *extras):
    venv.create(directory / "venv", symlinks=True)
    site = next((directory / "venv").glob("lib/*/site-packages"))
    run_command(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source
    )
    for package in iter_dependencies(PathDistribution(next(site.glob("wormi_ray-*"))), extras, set()):
        for top_level_name in {
            line.partition(",")[0].partition("/")[0] for line in package.read_text("RECORD").splitlines()
        }:
            if not (site / top_level_name).exists():
                (site / top_level_name).symlink_to(package.locate_file(top_level_name))

    def run_cli(*arguments, settings=()):
        set_options = [part for setting in settings for part in ("--set", setting)]
        command = [directory / "venv/bin/python", site / "bin/wormi", *arguments, *set_options]
        return subprocess.run(
            command,
            cwd=directory,
            env=get_subprocess_environment(PYTHONPATH=""),
            capture_output=True,
            text=True,
        )

    return run_cli


def test_wheel_runs_atari_when_no_extra_is_installed(tmp_path):
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    run_cli = install_package(next(tmp_path.glob("*.whl")), tmp_path)
    small_settings = [
        "env.args.max_episode_steps=40",
        "demonstrations.episodes=2",
        "evaluation.episodes=1",
        "planet.steps=1",
    ]
    result = run_cli(
        "run", "atari", "--json", settings=[*small_settings, "prediction={episodes: 1, starts: 2}"]
    )
    assert result.returncode == 0 and list(json.loads(result.stdout)) == ["seaquest", "space_invaders"], (
        result.stderr
    )
    for extra, command in {
        "alfworld": ["wormi/ALFWorld-v0"],
        "crafter": ["wormi/Crafter-v0"],
        "supertuxkart": ["wormi/SuperTuxKart-v0"],
        "rllib": ["wormi/Atari-v0", "--policy", "."],
    }.items():
        result = run_cli("collect", *command, "--out", "episodes")
        assert result.returncode == 2 and f"pip install 'wormi-ray[{extra}]'" in result.stderr, result.stderr


@pytest.mark.slow
def test_git_install_runs_quickstart(tmp_path, models):
    source = tmp_path / "source"
    for directory in ("wormi_ray", "envs"):
        shutil.copytree(ROOT / directory, source / directory)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    for git_arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"],
    ):
        run_command("git", *git_arguments, cwd=source)
    model = write_model(tmp_path / "model", layer_count=2, context_length=8192)
    model_settings = [
        f"world_models.base={model}",
        f"composer.reasoner={model}",
        f"retrieval.embedder={models['embedder']}",
    ]
    small_settings = ["env.args.max_episode_steps=3", "demonstrations.episodes=2", "evaluation.episodes=2"]
    result = install_package(f"git+{source.as_uri()}", tmp_path, "alfworld")(
        "run", "quickstart", settings=model_settings + small_settings
    )
    assert result.returncode == 0 and (tmp_path / "runs/quickstart/report.html").exists(), result.stderr
