"""Recipes are checked before work starts."""

import subprocess
import sys

import pytest

from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.config.loader import SHIPPED_RECIPES, dump_recipe, load_recipe


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("retreival.k=2", ["retreival", "did you mean retrieval?"]),
        ("world_models.training.setps=2", ["world_models.training.setps", "did you mean steps?"]),
        ("retrieval.K=2", ["did you mean k?"]),
        ("retrieval.k=4", ["retrieval.k is 4", "N = 3"]),
        ("retrieval.k=0", ["retrieval.k", "greater than 0"]),
        ("composer.layers=[[1, 3]]", ["no layer 3", "0 to 2"]),
        ("composer.layers=[[-4, 0]]", ["no layer -4"]),
        ("composer.layers=[[0, 2], [1, -1]]", ["twice"]),
        ("composer.heads=7", ["composer.heads", "64"]),
        ("composer.alpha=.nan", ["composer.alpha"]),
        ("placement=actor", ["'fused' or 'actors'"]),
        ("domains={../x: {}}", ["'../x' is not a name"]),
        ("domains.farm.site=1", ["Errands-v0", "site"]),
        ("env.id=wormi/ALFWorl-v0", ["ALFWorl"]),
        ("env={id: CartPole-v1}", ["CartPole-v1"]),
        ("world_models.base=/no/such/directory", ["world_models.base", "/no/such/directory"]),
        ("evaluation.splits.unseen.sites=[camp, farm]", ["unseen shares 2 tasks with the training data"]),
        ("seed", ["key=value"]),
        ("seed=[", ["not valid YAML"]),
    ],
)
def test_run_rejects_invalid_setting_before_writing(run_cli, recipe_file, tmp_path, setting, words):
    result = run_cli("run", recipe_file, "--out", tmp_path / "run", "--set", setting)
    assert result.assert_rejected(*words) and result.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_run_rejects_unrelated_output_directory(run_cli, recipe_file, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert run_cli("run", recipe_file, "--out", tmp_path).assert_rejected("something other than a run")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("name", SHIPPED_RECIPES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_printed_recipe_round_trips(run_cli, tmp_path, name, encoding):
    (tmp_path / "mine.yaml").write_text(run_cli("recipes", name).stdout, encoding, newline="\r\n")
    assert load_recipe(tmp_path / "mine.yaml") == load_recipe(SHIPPED_RECIPES[name])


def test_env_args_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("games", "train"):
        (tmp_path / directory).mkdir()
    recipe = load_recipe(SHIPPED_RECIPES["quickstart"], {"env.args": {"games": "./games", "split": "train"}})
    assert recipe.env.args == {"games": str(tmp_path / "games"), "split": "train"}


def test_section_keeps_defaults_when_partly_overridden(recipe_file, tmp_path):
    primer = load_recipe(
        SHIPPED_RECIPES["quickstart"], {"world_models.primer": {"batch_size": 3}}
    ).world_models.primer
    assert primer == type(primer)().model_copy(update={"batch_size": 3})


@pytest.mark.parametrize(
    "arguments", [["--help"], ["show", "{run}"], ["run", "{recipe}", "--set", "composer.layers=[[9, 9]]"]]
)
def test_light_commands_import_neither_torch_nor_ray(implanting_run, recipe_file, arguments):
    code = "import sys; sys.modules.update(torch=None, ray=None); from wormi_ray.cli import main; main()"
    formatted_arguments = [argument.format(run=implanting_run, recipe=recipe_file) for argument in arguments]
    result = subprocess.run(
        [sys.executable, "-c", code, *formatted_arguments], capture_output=True, text=True
    )
    assert result.returncode == (2 if arguments[0] == "run" else 0), result.stderr


def test_doctor_names_fetch_command_when_data_is_missing(run_cli, monkeypatch, tmp_path):
    monkeypatch.setenv("VIRTUALHOME_DATA", str(tmp_path / "nothing"))
    findings = {finding["name"]: finding for finding in run_cli("doctor", "--json").json()["findings"]}
    assert findings["ALFWorld, generated games"]["ok"]
    assert not findings["VirtualHome, scenes"]["ok"]
    assert "wormi fetch virtualhome" in findings["VirtualHome, scenes"]["detail"]


@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_stored_recipe_keeps_fingerprint(tmp_path, name):
    recipe = load_recipe(SHIPPED_RECIPES[name])
    (tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert compute_fingerprint(load_recipe(tmp_path / "recipe.yaml").model_dump()) == compute_fingerprint(
        recipe.model_dump()
    )
