"""The commands that build, modify and evaluate a run."""

from pathlib import Path
from typing import Annotated

import typer

from wormi_ray.cli import output
from wormi_ray.cli.inspection import show
from wormi_ray.cli.options import EnvArgOption, EpisodesOption, JsonOption, RunArgument, SetOption
from wormi_ray.cli.stdout import print_result
from wormi_ray.config.loader import find_recipe, load_recipe, parse_pairs
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.pipeline.environments import get_checked_environment
from wormi_ray.pipeline.remove import remove_world_model
from wormi_ray.pipeline.run_directory import INFERENCE_SETTINGS, RunDirectory
from wormi_ray.storage.paths import (
    fetch_to_local_path,
    format_location,
    open_writable,
    resolve_input_path,
    resolve_path_arguments,
)
from wormi_ray.utils.progress import log_message
from wormi_ray.utils.uris import redact_uris


def run(
    recipe: Annotated[str, typer.Argument(help="A shipped recipe's name, or a YAML file.")],
    out: Annotated[
        str | None, typer.Option(help="A directory or URI. By default, runs/ and the recipe's name.")
    ] = None,
    settings: SetOption = None,
    restore: Annotated[
        list[str] | None, typer.Option(metavar="DOMAIN", help="Build a removed domain's world model again.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Collect, train and evaluate. Run it again to resume."""
    from wormi_ray.implanting.pipeline.pinning import pin_models
    from wormi_ray.implanting.pipeline.validation import check_models

    file = find_recipe(recipe)
    loaded_recipe = load_recipe(file, parse_pairs(settings))
    is_resuming = (
        file.resolve() == RunDirectory(file.parent).recipe_file and RunDirectory(file.parent).library.is_dir()
    )
    out = out or (str(file.parent.absolute()) if is_resuming else f"runs/{file.stem}")
    with open_writable(out) as path:
        run_directory = RunDirectory(path)
        run_directory.check_output_directory(loaded_recipe)
        if isinstance(loaded_recipe, ImplantingRecipe):
            check_models(pin_models(run_directory, loaded_recipe))
        loaded_recipe.check_k(
            len({*loaded_recipe.world_model_names, *run_directory.get_implanted_world_models()})
        )

        from wormi_ray.pipeline.describe import describe_path
        from wormi_ray.pipeline.runner import run_recipe

        metrics = run_recipe(run_directory, loaded_recipe, restore or ())
    print_result(metrics, as_json, lambda _: output.print_results(describe_path(run_directory.directory)))
    log_message(f"Report: {format_location(out, run_directory.report_file.name)}")


def implant(
    run_location: RunArgument,
    episodes: Annotated[str, typer.Argument(help="A directory of episodes, or a file that `import` reads.")],
    name: Annotated[str, typer.Option(help="The new world model's name.")],
    extend: Annotated[bool, typer.Option("--extend", help="Add to the memory of that name.")] = False,
    adapter: Annotated[
        str | None, typer.Option(help="Your own PEFT LoRA. The episodes then only say where it applies.")
    ] = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a world model to a run. Nothing else is retrained."""
    from wormi_ray.pipeline.implant import implant_world_model, open_episodes

    with (
        open_writable(run_location) as path,
        open_episodes(RunDirectory(path), resolve_input_path(episodes)) as dataset,
    ):
        adapter_path = resolve_input_path(adapter) if adapter else None
        implant_world_model(RunDirectory(path), dataset, name, parse_pairs(settings), extend, adapter_path)
    show(str(RunDirectory(path).library), as_json)


def remove(run_location: RunArgument, name: str, as_json: JsonOption = False) -> None:
    """Delete a world model from a run. Nothing else is retrained."""
    with open_writable(run_location) as path:
        remove_world_model(RunDirectory(path), name)
    show(str(RunDirectory(path).library), as_json)


def evaluate(
    run_location: RunArgument,
    split: Annotated[
        str | None, typer.Option(help="One of the recipe's splits. By default, its first.")
    ] = None,
    env_arg: EnvArgOption = None,
    episodes: EpisodesOption = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The first episode's seed; the others count up.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="A server that holds this run's agent, to play through.")
    ] = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Play a run's agent. The run's directory isn't changed."""
    run_directory = RunDirectory(fetch_to_local_path(run_location))
    env_overrides = resolve_path_arguments(parse_pairs(env_arg))
    recipe = run_directory.load_recipe(
        parse_pairs(settings), ("env.args", "evaluation") if url else INFERENCE_SETTINGS
    )
    if not url:
        run_directory.get_validated_world_models()
    split = split or recipe.first_split
    environment = get_checked_environment(recipe, recipe.get_split_args(split) | env_overrides)
    first_seed = recipe.evaluation.seed if seed is None else seed
    default_count = recipe.evaluation.episodes
    seeds = environment.get_seeds(
        first_seed,
        episodes or (None if env_overrides else default_count),
        default_episode_count=default_count,
    )
    title = (
        " ".join(f"{key}={redact_uris(value)}" for key, value in environment.args.items())
        if env_overrides
        else split or recipe.env.id
    )

    from wormi_ray.pipeline.evaluate import evaluate_agent, evaluate_served_agent
    from wormi_ray.pipeline.method import get_method

    if url:
        result = evaluate_served_agent(url, run_directory, recipe, title, environment, seeds)
    else:
        result = evaluate_agent(get_method(run_directory, recipe), title, environment, seeds)
    print_result(result, as_json, lambda _: output.print_metrics({title: result}))


def predict(
    run_location: RunArgument,
    episodes: Annotated[str, typer.Argument(help="Episodes of frames that its memories don't hold.")],
    horizon: Annotated[int | None, typer.Option(min=1, help="Steps ahead. By default, the recipe's.")] = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare imagined frames with real ones. The run's directory isn't changed."""
    from wormi_ray.search.pipeline.predict import predict_episodes

    overrides = parse_pairs(settings) | ({"prediction.horizon": horizon} if horizon else {})
    result = predict_episodes(
        RunDirectory(fetch_to_local_path(run_location)), resolve_input_path(episodes), overrides
    ).get_metrics()
    print_result(
        result, as_json, lambda _: output.print_predictions({Path(format_location(episodes)).name: result})
    )
