"""The commands that compare settings or methods."""

from pathlib import Path
from typing import Annotated

import typer

from wormi_ray.cli import output
from wormi_ray.cli.options import JsonOption, SetOption
from wormi_ray.cli.stdout import print_result
from wormi_ray.config.loader import parse_pairs
from wormi_ray.experiments.registry import EXPERIMENTS, Scale, find_experiment
from wormi_ray.storage.paths import format_location, open_writable
from wormi_ray.utils.progress import log_message


def sweep(
    config: Annotated[Path, typer.Argument(help="A YAML file, such as those in tune_configs/.")],
    out: Annotated[
        str | None, typer.Option(help="A directory or URI. By default, runs/ and the file's name.")
    ] = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score many settings on a validation split, with Ray Tune. Run it again to resume."""
    from wormi_ray.sweeps.config import load_sweep

    sweep_config = load_sweep(config, parse_pairs(settings))
    out = out or f"runs/{config.stem}"

    from wormi_ray.sweeps.runner import run_sweep

    with open_writable(out) as output_directory:
        result = run_sweep(sweep_config, output_directory.resolve(), config.parent)
    print_result(result | {"best": format_location(out, "best")}, as_json, output.print_trials)
    log_message(f"Best run: {format_location(out, 'best')}\nReport: {format_location(out, 'report.html')}")


def experiment(
    name: Annotated[str | None, typer.Argument(help="With none, lists them.")] = None,
    out: Annotated[
        str | None,
        typer.Option(help="A directory or URI that experiments share. By default, runs/experiments-SCALE."),
    ] = None,
    scale: Annotated[Scale, typer.Option(help="quick only shows that it runs. paper needs GPUs.")] = "cpu",
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a table of either paper, beside its published values. Run it again to resume."""
    if not name:
        summaries = {name: spec.summary for name, spec in EXPERIMENTS.items()}
        print_result(
            summaries,
            as_json,
            lambda _: output.print_table(["experiment", "what it measures"], summaries.items()),
        )
        return
    find_experiment(name)
    out = out or f"runs/experiments-{scale}"
    overrides = parse_pairs(settings)

    from wormi_ray.experiments.runner import run_experiment

    with open_writable(out) as output_directory:
        results = run_experiment(name, output_directory.resolve(), scale, overrides)
    print_result(results.model_dump(), as_json, lambda _: print(results.render_markdown()))
    log_message(f"Tables: {format_location(out, f'{name}.md')}\nPlot: {format_location(out, f'{name}.png')}")
