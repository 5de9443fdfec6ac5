"""The commands that convert episodes from and to other formats."""

from typing import Annotated

import typer

from wormi_ray.cli import output
from wormi_ray.cli.inspection import show
from wormi_ray.cli.options import JsonOption, OutOption
from wormi_ray.cli.stdout import print_result
from wormi_ray.config.loader import split_pairs
from wormi_ray.storage.paths import format_location, open_writable, resolve_input_path


def import_(
    source: Annotated[str, typer.Argument(help="A file or a directory.")],
    out: OutOption,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=YOURS", help="Such as action=command, or action=steer,gas."),
    ] = None,
    actions: Annotated[
        str | None, typer.Option(help="The table for a video or images, if it is stored elsewhere.")
    ] = None,
    size: Annotated[
        int, typer.Option(min=8, max=512, help="Frames with a longer side are downscaled.")
    ] = 256,
    as_json: JsonOption = False,
) -> None:
    """Turn tables, JSON, chat logs, .npz, Minari, RLlib, MineRL, or frames with a table, into episodes."""
    from wormi_ray.data.formats.convert import import_episodes

    with open_writable(out, restore=False) as output_directory:
        import_episodes(
            resolve_input_path(source),
            output_directory,
            split_pairs(column),
            resolve_input_path(actions) if actions else None,
            size,
        )
    show(str(output_directory), as_json)


def export(
    episodes: Annotated[str, typer.Argument(help="A directory of episodes.")],
    out: Annotated[str, typer.Option(help="A new directory, named as the dataset: demos-v0.")],
    as_json: JsonOption = False,
) -> None:
    """Write episodes as a Minari dataset."""
    from wormi_ray.data.dataset import EpisodeDataset
    from wormi_ray.data.formats.convert import export_episodes

    dataset = EpisodeDataset(resolve_input_path(episodes))
    with open_writable(out, restore=False) as output_directory:
        export_episodes(dataset, output_directory)
    print_result({"dataset": format_location(out), **dataset.summarize()}, as_json, output.print_description)
