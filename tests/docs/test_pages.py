"""The manual's commands and programs, on scaled-down recipes, and its links."""

import os
import re
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import typer

from tiny_models import write_model
from wormi_ray import cli
from wormi_ray.config.loader import SHIPPED_RECIPES, dump_recipe, load_recipe
from wormi_ray.experiments.scales import scale_recipe
from wormi_ray.implanting.world_models import predictor

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]
ONLY_PARSED = {
    "wormi fetch": "envs/test_fetch.py",
    "wormi experiment zero-shot": "experiments/test_experiments.py",
    "wormi run alfworld-cpu": "experiments/test_experiments.py",
    "wormi run atari": "docs/test_installing.py",
    "wormi import demos.csv": "pipeline/test_own_data.py",
    "wormi run mine.yaml": "pipeline/test_own_data.py",
    "wormi serve": "docs/test_tutorials.py",
    "wormi sweep": "sweeps/test_sweeps.py",
}
"""Commands that are not run here, each with the test file that runs a similar one."""
_CPU_OVERRIDES = {"device": "cpu"}  # on the cluster's logical GPU, each task would import torch anew


@pytest.fixture(scope="module")
def run_page(tmp_path_factory, run_cli, cluster, models, read_commands, read_code_blocks):
    """Yield a function that runs a page's commands and programs, in a directory that all pages share."""
    directory = tmp_path_factory.mktemp("manual")
    model = write_model(directory / "model", layer_count=2, context_length=8192)
    track = {"lighthouse": {"track": "lighthouse"}}
    overrides_by_recipe = {
        "quickstart": {
            "world_models.base": model,
            "composer.reasoner": model,
            "retrieval.embedder": models["embedder"],
        },
        "supertuxkart": {"domains": track, "evaluation.splits": track, "retrieval.k": 1, "comparison": {}},
    }

    def run_examples(name, skipped_commands=()):
        for words in read_commands(name):
            line = " ".join(words)
            if words[0] == "wormi" and not line.startswith((*ONLY_PARSED, *skipped_commands)):
                if words[1] == "collect":
                    shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
                    if "wormi/ALFWorld-v0" not in words:  # an implant needs won text episodes
                        words += ["--env-arg", "max_episode_steps=8"]
                result = run_cli(*words[1:], *["--episodes", 2] * (words[1] in ("collect", "evaluate")))
                assert result.status == 0, (line, result.stderr)
        for program in read_code_blocks(name, "python"):
            if "=..." not in program:
                exec(program, {})

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(gym, "make", partial(gym.make, max_episode_steps=3))
        patch.setattr(predictor, "_MAX_ANSWER_TOKENS", 4)  # a random model never ends an answer
        for name, overrides in overrides_by_recipe.items():
            (file := directory / f"{name}.yaml").write_text(
                dump_recipe(
                    scale_recipe("quick", load_recipe(SHIPPED_RECIPES[name], overrides | _CPU_OVERRIDES))
                )
            )
            patch.setitem(SHIPPED_RECIPES, name, file)
        yield run_examples


def test_usage_examples_run(run_cli, run_page):
    run_cli("run", "quickstart", "--json").json()  # what `make quickstart` does
    for page in ("README.md", "docs/usage.md"):
        run_page(page, skipped_commands=["wormi run supertuxkart"])


@pytest.mark.slow
@pytest.mark.skipif("SUPERTUXKART_DATADIR" not in os.environ, reason="needs the game's data")
def test_search_examples_run(run_page):
    run_page("docs/search.md")


@pytest.mark.parametrize("page", PAGES)
def test_page_has_valid_commands_and_links(read_commands, page):
    group = typer.main.get_command(cli.app)
    for words in (line[line.index("wormi") + 1 :] for line in read_commands(page) if "wormi" in line):
        group.commands[words[0]].make_context(words[0], words[1:])
        assert all((ROOT / word).exists() for word in words if word.startswith("tune_configs/"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / target if target else ROOT / page).read_text()
        headings = [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))
            for heading in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings, (target, anchor)
