"""python -m benchmarks.speed LANGUAGE_RUN SEARCH_RUN [--only GROUP]... [--tiny]

Prints a Markdown table. It fails if a baseline's results differ, but not if a target is missed.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.speed.measuring import TABLE_HEADER, BenchmarkInputs, print_group
from wormi_ray.utils.progress import log_message

GROUPS = [
    "decisions",
    "library",
    "training",
    "precision",
    "searching",
    "environments",
    "placement",
    "scaling",
    "serving",
    "interfaces",
    "commands",
]


def main(
    language: Annotated[Path, typer.Argument(exists=True, help="A finished run of alfworld-held-out.")],
    search: Annotated[Path, typer.Argument(exists=True, help="A finished run of supertuxkart.")],
    only: Annotated[list[str] | None, typer.Option(help=", ".join(GROUPS))] = None,
    tiny: Annotated[bool, typer.Option(help="Check the results at sizes too small to time.")] = False,
) -> None:
    if unknown_groups := set(only or ()) - set(GROUPS):
        raise typer.BadParameter(f"{', '.join(unknown_groups)}: the groups are {', '.join(GROUPS)}")
    print(TABLE_HEADER, flush=True)
    for group in only or GROUPS:
        log_message(f"Measuring {group}")
        # One process per group, so that none inherits another's threads, caches or Ray connection.
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch_directory, executor:
            executor.submit(
                print_group,
                group,
                BenchmarkInputs(language.resolve(), search.resolve(), Path(scratch_directory), tiny),
            ).result()


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
