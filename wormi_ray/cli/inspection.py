"""The commands that describe stored data and the installation."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from wormi_ray.cli import output
from wormi_ray.cli.options import JsonOption
from wormi_ray.cli.stdout import print_result
from wormi_ray.config.loader import SHIPPED_RECIPES, dump_recipe, find_recipe, load_recipe
from wormi_ray.storage.paths import resolve_input_path
from wormi_ray.utils.progress import log_message


def recipes(name: Annotated[str | None, typer.Argument()] = None, as_json: JsonOption = False) -> None:
    """List the shipped recipes, or print one to edit."""
    if name:
        recipe = load_recipe(find_recipe(name))
        print_result(recipe.model_dump(mode="json"), as_json, lambda _: print(dump_recipe(recipe), end=""))
    else:
        descriptions = {name: load_recipe(path).description for name, path in SHIPPED_RECIPES.items()}
        print_result(
            descriptions,
            as_json,
            lambda _: output.print_table(["recipe", "what it does"], descriptions.items()),
        )


def show(path: str, as_json: JsonOption = False) -> None:
    """Describe a run, a library or episodes."""
    from wormi_ray.pipeline.describe import describe_path

    print_result(describe_path(resolve_input_path(path)), as_json, output.print_description)


def fetch(
    name: Literal["alfworld", "virtualhome", "supertuxkart"],
    out: Annotated[Path | None, typer.Option(help="By default, where the environment looks for it.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Download an environment's public data."""
    from wormi_envs.fetch import fetch as fetch_data

    try:
        directory = fetch_data(name, out, lambda file, done, total: log_message(f"{done}/{total} {file}"))
    except ValueError as error:
        raise OSError(error) from error
    print_result({"folder": str(directory)}, as_json, lambda _: print(directory))


def doctor(as_json: JsonOption = False) -> None:
    """Say what works on this machine, and how to get what is missing."""
    from wormi_ray.cli.diagnostics import run_diagnostics

    findings = run_diagnostics()
    rows = [(finding.name, "ok" if finding.ok else "missing", finding.detail) for finding in findings]
    ok = all(finding.ok for finding in findings if finding.required)
    result = {"ok": ok, "findings": [asdict(finding) for finding in findings]}

    def print_findings(_: object) -> None:
        output.print_table(["", "", ""], rows)
        if ok:
            print("The core works, for your own data too. Each game needs only its own rows.")

    print_result(result, as_json, print_findings)
    raise typer.Exit(0 if ok else 1)
