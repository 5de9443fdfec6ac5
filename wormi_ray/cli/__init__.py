"""The `wormi` command. Each command imports what it needs lazily, so that light commands start quickly."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from wormi_ray.cli import collection, conversion, inspection, runs, server, studies
from wormi_ray.cli.signals import exit_with_signal_status
from wormi_ray.cli.stdout import reserve_stdout
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message


class _Command(TyperCommand):
    """A command whose standard output carries only its result."""

    def invoke(self, ctx: Any) -> Any:
        """Run the command with standard output reserved for its result. `--help` is printed before this."""
        reserve_stdout()
        return super().invoke(ctx)


app = typer.Typer(
    help="A library of world models that an agent retrieves, composes, implants and removes at test time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_add_command = partial(app.command, cls=_Command)
_add_command()(runs.run)
_add_command()(studies.sweep)
_add_command()(studies.experiment)
_add_command()(server.serve)
_add_command()(inspection.recipes)
_add_command()(collection.collect)
_add_command("import")(conversion.import_)
_add_command()(conversion.export)
_add_command()(runs.implant)
_add_command()(runs.remove)
_add_command()(runs.evaluate)
_add_command()(runs.predict)
_add_command()(inspection.show)
_add_command()(inspection.fetch)
_add_command()(inspection.doctor)


def main() -> None:
    """Run the command line. Exit with status 2 for invalid input, and 1 for an `OSError`."""
    # Makes a user's environment importable, as in my_module:Name-v0. Ray's workers do the same.
    sys.path.append(str(Path.cwd()))
    try:
        with exit_with_signal_status():
            app()
    except (BadInput, OSError) as error:
        log_message(f"error: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
