"""Arguments and options that several commands share."""

from typing import Annotated

import typer

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's directory, or its URI.")]
OutOption = Annotated[str, typer.Option(help="A new directory or URI for the episodes.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
EnvArgOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="An argument of the environment.")
]
EpisodesOption = Annotated[
    int | None, typer.Option(min=1, help="By default, one for each task, if it lists them.")
]
