"""`wormi sweep`: validate the sweep, run its missing trials, and save the best run."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from wormi_ray.cluster import tune
from wormi_ray.cluster.resources import ResourceAllocator, open_allocator
from wormi_ray.config.hashing import compute_fingerprint, select_fields
from wormi_ray.config.loader import SHIPPED_RECIPES, dump_recipe, load_recipe
from wormi_ray.config.recipe import Recipe
from wormi_ray.evaluation.metrics import EpisodeResult
from wormi_ray.pipeline.describe import SWEEP_FILE
from wormi_ray.pipeline.environments import (
    get_checked_environment,
    get_split_environment,
    list_training_tasks,
)
from wormi_ray.pipeline.evaluate import Evaluator
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_cache import copy_run
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.environment import reset_env
from wormi_ray.storage.atomic import (
    LOCK_FILE,
    check_output_is_empty,
    lock_directory,
    replace_atomically,
    write_text,
)
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.storage.paths import fetch_to_local_path
from wormi_ray.sweeps.config import SweepConfig, build_trial_recipe
from wormi_ray.sweeps.report import build_rows, format_trial, write_report
from wormi_ray.sweeps.scoring import score_round, select_metric
from wormi_ray.sweeps.shared_runs import RunCache
from wormi_ray.sweeps.trial_store import Trial, TrialStore, TrialValues
from wormi_ray.utils.errors import BadInput, prefix_errors
from wormi_ray.utils.progress import log_message, open_progress_bar
from wormi_ray.utils.uris import redact_text, redact_uris


class SweepMetadata(VersionedMetadata):
    """The sweep's configuration as stored in its output directory, with credentials redacted."""

    sweep: SweepConfig


def run_sweep(sweep: SweepConfig, output_directory: Path, config_directory: Path) -> dict[str, Any]:
    """Run or resume `sweep` in `output_directory`. Return the ranking metric and the trials, best first.

    A relative `sweep.recipe` is first looked up in `config_directory`, the directory of the sweep's file.
    """
    with ExitStack() as stack:
        base_recipe, source_run = _load_base_recipe(sweep, config_directory)
        is_valid = partial(
            _is_valid_trial, base_recipe, list(source_run.get_implanted_world_models()) if source_run else []
        )
        _validate_sweep(sweep, base_recipe)
        fingerprint = compute_fingerprint(
            select_fields(sweep, exclude={"description", "recipe", "trials", "at_once"}), base_recipe
        )
        _check_output_directory(output_directory, fingerprint)
        store = TrialStore(
            sweep,
            output_directory / "trials",
            base_recipe.seed,
            is_valid,
            not _has_signal_at_reset(sweep, base_recipe),
        )
        if (
            not any(map(is_valid, sweep.generate_examples()))
            and not TrialStore(sweep, output_directory / "trials", 0, is_valid).propose_trial()
        ):
            raise BadInput(
                "space has no valid trial: retrieval.k exceeds the number of world models in every "
                "combination. Lower retrieval.k or raise retrieval.n"
            )
        stack.enter_context(lock_directory(output_directory))
        redacted_sweep = SweepConfig.model_validate(redact_uris(sweep.model_dump(mode="json")))
        SweepMetadata(fingerprint=fingerprint, sweep=redacted_sweep).save(output_directory / SWEEP_FILE)
        allocator = stack.enter_context(open_allocator(base_recipe.device, base_recipe.resources))
        run_cache = RunCache(
            output_directory / "shared",
            build_trial_recipe(base_recipe, next(sweep.generate_examples())),
            source_run,
        )
        errors = _run_missing_trials(
            sweep, base_recipe, run_cache, store, allocator, output_directory / "tune"
        )
        if trials := sorted(store.trials, key=lambda trial: trial.rank, reverse=True):
            write_report(sweep, trials, output_directory)
        if trials and trials[0].rounds:
            _save_best_run(
                run_cache,
                build_trial_recipe(base_recipe, trials[0].values),
                allocator,
                RunDirectory(output_directory / "best"),
            )
    if (missing_count := store.total - len(trials)) > 0:
        cause = str(errors[0]).strip().splitlines()[-1] if errors else "Tune stopped"
        raise OSError(f"{missing_count} trials are missing ({cause}): run the command again")
    if not trials[0].rounds:
        raise BadInput(f"no trial could be scored: {trials[0].error}")
    if (metric := select_metric(sweep.metric, trials)) != sweep.metric:
        log_message(
            f"No episode had a success signal, so the trials are ranked by {metric}, not {sweep.metric}"
        )
    return {"metric": metric, "trials": build_rows(sweep, trials)}


def _load_base_recipe(sweep: SweepConfig, config_directory: Path) -> tuple[Recipe, RunDirectory | None]:
    """Load the recipe that `sweep.recipe` names. Also return its run, if it names a run."""
    candidates = (
        SHIPPED_RECIPES.get(sweep.recipe),
        config_directory / sweep.recipe,
        Path(sweep.recipe).expanduser(),
    )
    if file := next((path for path in candidates if path and path.is_file()), None):
        return load_recipe(file, sweep.set), None
    with prefix_errors("recipe"):
        source_run = RunDirectory(fetch_to_local_path(sweep.recipe))
        source_run.load_recipe()
    return load_recipe(source_run.recipe_file, sweep.set), source_run


def _is_valid_trial(base_recipe: Recipe, implanted_names: list[str], values: TrialValues) -> bool:
    try:
        recipe = build_trial_recipe(base_recipe, values)
        recipe.check_k(len({*recipe.world_model_names, *implanted_names}))
    except BadInput:
        return False
    return True


def _validate_sweep(sweep: SweepConfig, base_recipe: Recipe) -> None:
    split_by_task = {
        task: name
        for name in base_recipe.evaluation.splits.keys() - {"validation"}
        for task in get_checked_environment(base_recipe, base_recipe.get_split_args(name)).list_task_ids()
    } | dict.fromkeys(list_training_tasks(base_recipe), "training")
    env_factories = [
        get_checked_environment(base_recipe, base_recipe.env.args | args)
        for args in sweep.validation.splits.values()
    ]
    for name, env_factory in zip(sweep.validation.splits, env_factories, strict=True):
        if overlap := split_by_task.keys() & set(task_ids := env_factory.list_task_ids()):
            raise BadInput(
                f"validation.splits.{name} shares the task {min(overlap)} with {split_by_task[min(overlap)]}"
            )
        seeds = env_factory.get_seeds(sweep.validation.seed, sweep.validation.episodes)
        if not task_ids and set(seeds) & set(
            env_factory.get_seeds(base_recipe.evaluation.seed, base_recipe.evaluation.episodes)
        ):
            raise BadInput(
                f"validation.seed is {sweep.validation.seed}, whose episodes overlap those of "
                f"evaluation.seed {base_recipe.evaluation.seed}: choose another"
            )
        if len(seeds) < sweep.rounds:
            raise BadInput(f"asha.rounds is {sweep.rounds}, but {name} has only {len(seeds)} episodes")
    for recipe in [build_trial_recipe(base_recipe, values) for values in sweep.generate_examples()]:
        get_method(RunDirectory("."), recipe).check_recipe(env_factories[:1])


def _has_signal_at_reset(sweep: SweepConfig, base_recipe: Recipe) -> bool:
    """Return whether `reset` gives a success signal, in which case no stored trial inferred one."""
    with get_checked_environment(
        base_recipe, base_recipe.env.args | next(iter(sweep.validation.splits.values()))
    ).make() as env:
        _, info = reset_env(env, sweep.validation.seed)
    return "won" in info


def _check_output_directory(output_directory: Path, fingerprint: str) -> None:
    if not (output_directory / SWEEP_FILE).exists():
        if [path.name for path in output_directory.glob("*")] != [LOCK_FILE]:
            check_output_is_empty(output_directory)
    elif VersionedMetadata.load(output_directory / SWEEP_FILE).fingerprint != fingerprint:
        raise BadInput(f"{output_directory} holds a sweep with other settings: choose another --out")


def _run_missing_trials(
    sweep: SweepConfig,
    base_recipe: Recipe,
    run_cache: RunCache,
    store: TrialStore,
    allocator: ResourceAllocator,
    log_directory: Path,
) -> list[Exception]:
    if (finished_count := len(store.trials)) >= store.total:
        return []
    # Build the first library in the driver, which displays its progress.
    run_cache.build_library_run(run_cache.first_recipe, allocator)
    previous_rounds = [[metrics.model_dump() for metrics in trial.rounds] for trial in store.trials]
    scheduler = (
        tune.create_asha_scheduler(sweep.rounds, sweep.asha.reduction, previous_rounds)
        if sweep.asha
        else None
    )
    # World-model actors reserve the whole cluster.
    uses_actors = any(
        build_trial_recipe(base_recipe, values).placement == "actors" for values in sweep.generate_examples()
    )
    max_concurrency = 1 if uses_actors else sweep.at_once or allocator.count_task_slots()
    with open_progress_bar("Trials", store.total) as advance:

        def log_trial(trial: Trial) -> None:
            log_message(f"Trial {len(store.trials)}/{store.total}: {format_trial(sweep, trial)}")
            advance(1)

        store.on_finish = log_trial
        advance(finished_count)
        return tune.run_trials(
            partial(_run_trial, sweep, base_recipe, run_cache),
            store,
            max_concurrency,
            scheduler,
            log_directory,
            partial(advance, 0),
        )


def _run_trial(
    sweep: SweepConfig, base_recipe: Recipe, run_cache: RunCache, values: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    success = sweep.validation.success or base_recipe.evaluation.success
    validation = sweep.validation.model_copy(update={"success": success})
    try:
        yield from _evaluate_rounds(
            sweep,
            build_trial_recipe(base_recipe, values).model_copy(update={"evaluation": validation}),
            run_cache,
        )
    except BadInput as error:
        yield {"round": sweep.rounds, "error": redact_text(str(error))}


def _evaluate_rounds(sweep: SweepConfig, recipe: Recipe, run_cache: RunCache) -> Iterator[dict[str, Any]]:
    allocator = ResourceAllocator(recipe.device, recipe.resources)
    method = get_method(run_cache.build_agent_run(recipe, allocator), recipe)
    env_factories = {name: get_split_environment(recipe, name) for name in sweep.validation.splits}
    seeds = {
        name: env_factory.get_seeds(sweep.validation.seed, sweep.validation.episodes)
        for name, env_factory in env_factories.items()
    }
    outcomes: list[EpisodeResult] = []
    with Evaluator(method, allocator) as evaluator:
        for round_index in range(sweep.rounds):
            for name, env_factory in env_factories.items():
                outcomes += evaluator.evaluate(
                    name, env_factory, seeds[name][round_index :: sweep.rounds]
                ).outcomes
            yield score_round(sweep.metric, round_index + 1, outcomes)


def _save_best_run(
    run_cache: RunCache, recipe: Recipe, allocator: ResourceAllocator, best_run: RunDirectory
) -> None:
    """Copy the run of `recipe` to `best_run`. A copy of the same trial is kept, with the user's additions."""
    if best_run.recipe_file.exists():
        if compute_fingerprint(best_run.load_recipe()) == compute_fingerprint(recipe):
            return
        fingerprint = compute_fingerprint(best_run.load_recipe())
        previous_directory = best_run.directory.rename(f"{best_run.directory}-{fingerprint}")
        log_message(f"The earlier best run is now {previous_directory}")
    with replace_atomically(best_run.directory) as staging_path:
        copy_run(run_cache.build_agent_run(recipe, allocator), RunDirectory(staging_path), shutil.copy2)
        write_text(RunDirectory(staging_path).recipe_file, dump_recipe(recipe))
