"""The command that serves agents over HTTP."""

from typing import Annotated, Any

import typer

from wormi_ray.cli.options import JsonOption, SetOption
from wormi_ray.cli.stdout import print_result
from wormi_ray.config.loader import parse_pairs


def serve(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Each agent is named after its directory.")
    ],
    host: Annotated[str, typer.Option(help="Any but loopback needs WORMI_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="1, or for planners one a CPU, up to 4.")
    ] = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put agents on HTTP, with Ray Serve, until interrupted."""
    from wormi_ray.serving.application import run_server

    def print_status(status: dict[str, Any]) -> None:
        line = (
            f"Serving {', '.join(status['agents'])} at {status['url']}, with metrics at {status['metrics']}"
        )
        print_result(status, as_json, lambda _: print(line))

    run_server({"runs": runs, "replicas": replicas, "set": parse_pairs(settings)}, host, port, print_status)
