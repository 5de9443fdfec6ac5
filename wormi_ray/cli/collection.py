"""The command that records episodes."""

from typing import Annotated

import typer

from wormi_ray.cli.inspection import show
from wormi_ray.cli.options import EnvArgOption, EpisodesOption, JsonOption, OutOption
from wormi_ray.config.loader import parse_pairs
from wormi_ray.storage.paths import (
    fetch_to_local_path,
    open_writable,
    resolve_input_path,
    resolve_path_arguments,
)
from wormi_ray.utils.errors import BadInput


def collect(
    env_id: Annotated[str, typer.Argument(help="A Gymnasium id, such as wormi/ALFWorld-v0.")],
    out: OutOption,
    episodes: EpisodesOption = None,
    env_arg: EnvArgOption = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**62, help="The first episode's seed: by default 0, or 1000000 for frames."),
    ] = None,
    noise: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The probability that noise actions begin at a step, as in recipes."),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="An RLlib checkpoint that you trust, to play instead.")
    ] = None,
    encoder: Annotated[str | None, typer.Option(help="The run whose latents that checkpoint reads.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Record an environment's scripted expert, or random play if it shows frames and has none."""
    from wormi_ray.pipeline.collect import collect_episodes
    from wormi_ray.rollout.environment import EnvironmentFactory

    environment = EnvironmentFactory(env_id, resolve_path_arguments(parse_pairs(env_arg)))
    if policy:
        try:
            from wormi_ray.rl.modules import CheckpointEnvironmentFactory
        except ImportError as error:
            raise BadInput(f"--policy needs RLlib ({error}): pip install 'wormi-ray[rllib]'") from error

        environment = CheckpointEnvironmentFactory(
            env_id,
            environment.args,
            resolve_input_path(policy).resolve(),
            fetch_to_local_path(encoder) if encoder else None,
        )
    elif encoder:
        raise BadInput("--encoder is for a checkpoint: give --policy too")
    with open_writable(out, restore=False) as output_directory:
        collect_episodes(environment, output_directory, episodes, seed, noise)
    show(str(output_directory), as_json)
