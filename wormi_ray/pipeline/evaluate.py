"""The stage that evaluates a run's agent: with either placement, or through a server."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from wormi_ray.cluster.actor_pool import ActorExecutor, start_world_model_actors
from wormi_ray.cluster.episode_tasks import run_episode_tasks
from wormi_ray.cluster.resources import ResourceAllocator, ResourceRequest, open_allocator
from wormi_ray.cluster.tasks import NodeLostError, check_shared_paths
from wormi_ray.config.recipe import Recipe
from wormi_ray.evaluation.evaluator import evaluate_episodes
from wormi_ray.evaluation.metrics import EpisodeResult, EvaluationResult
from wormi_ray.pipeline.environments import get_split_environment
from wormi_ray.pipeline.fingerprints import compute_evaluation_fingerprint
from wormi_ray.pipeline.leakage import count_training_overlap
from wormi_ray.pipeline.method import Method
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.agent import Agent
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.rollout.remote_agent import AgentClient, RemoteAgent
from wormi_ray.storage.metadata import is_current
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message
from wormi_ray.utils.uris import redact_text, redact_uri, redact_uris


class Evaluator(ExitStack):
    """Evaluates the agent of `method`, and keeps the world models' actors alive between evaluations."""

    def __init__(self, method: Method, allocator: ResourceAllocator) -> None:
        super().__init__()
        self._method = method
        self._allocator = allocator
        self._actors: ActorExecutor | None = None

    def evaluate(
        self, title: str, environment: EnvironmentFactory, seeds: range, video_seeds: Collection[int] = ()
    ) -> EvaluationResult:
        """Run one episode for each of `seeds`, recording video for `video_seeds`. Retry after a node loss."""
        try:
            return self._evaluate_once(title, environment, seeds, video_seeds)
        except NodeLostError:
            self.close()
            self._actors = None
            self._allocator.refresh_nodes()
            log_message(
                f"A node was lost. Playing {title} again on the {self._allocator.total} that are left"
            )
            return self.evaluate(title, environment, seeds, video_seeds)

    def _evaluate_once(
        self, title: str, environment: EnvironmentFactory, seeds: range, video_seeds: Collection[int]
    ) -> EvaluationResult:
        method = self._method
        allocator = self._allocator
        device_config = method.get_device_config(allocator)
        batch_size = environment.limit_concurrency(method.recipe.evaluation.batch_size)
        if method.recipe.placement == "actors":
            if not self._actors:
                loaders = method.get_loaders(device_config, batch_size)
                self._actors = self.enter_context(start_world_model_actors(allocator, loaders))
            worker_count = 1
            resources = self._actors.resources
            bundle = self._actors.agent_bundle
        else:
            worker_count = min(allocator.count_task_slots(), math.ceil(len(seeds) / batch_size))
            resources = allocator.compute_task_resources(worker_count)
            bundle = None
        load_agent = partial(method.load_agent, device_config, self._actors, batch_size)
        result = _evaluate_on_workers(
            title, load_agent, environment, seeds, batch_size, worker_count, video_seeds, resources, bundle
        )
        overlap = count_training_overlap(method.run, environment.list_task_ids(), result.outcomes)
        result.protocol |= method.describe_agent() | {"training_overlap": overlap}
        return result


def evaluate_agent(
    method: Method, title: str, environment: EnvironmentFactory, seeds: range
) -> dict[str, Any]:
    """Run the agent of `method` in `environment` for one episode per seed, and return its metrics."""
    recipe = method.recipe
    method.check_recipe([environment])
    method.check_stored_actions(environment)
    with (
        open_allocator(recipe.device, recipe.resources) as allocator,
        Evaluator(method, allocator) as evaluator,
    ):
        check_shared_paths(method.run.recipe_file)
        return evaluator.evaluate(title, environment, seeds).compute_metrics()


def evaluate_served_agent(
    url: str, run: RunDirectory, recipe: Recipe, title: str, environment: EnvironmentFactory, seeds: range
) -> dict[str, Any]:
    """Evaluate the agent that the server at `url` has for `run`, for one episode per seed."""
    client = AgentClient(url, run.directory.name)
    description = client.describe_agent()
    if description["observes"] != recipe.observes:
        raise BadInput(
            f"the agent {client.agent} at {client.url} reads {description['observes']}: "
            f"expected {recipe.observes}"
        )
    with environment.make() as env:
        load_agent = partial(RemoteAgent, client, env.action_space, description["window"])
    batch_size = environment.limit_concurrency(recipe.evaluation.batch_size)
    with open_allocator("cpu", recipe.resources) as allocator:
        batch_count = math.ceil(min(len(seeds), recipe.evaluation.batch_size) / batch_size)
        worker_count = min(allocator.count_task_slots(), batch_count)
        result = _evaluate_on_workers(title, load_agent, environment, seeds, batch_size, worker_count)
    overlap = count_training_overlap(run, environment.list_task_ids(), result.outcomes)
    result.protocol |= description["setup"] | {"url": redact_uri(client.url), "training_overlap": overlap}
    return result.compute_metrics()


def evaluate_splits(
    method: Method, allocator: ResourceAllocator, directory: Path, title_prefix: str = ""
) -> dict[str, EvaluationResult]:
    """Return the result of each split of the recipe. Only those outdated in `directory` are evaluated."""
    recipe = method.recipe
    environments = {name: get_split_environment(recipe, name) for name in recipe.evaluation.splits}
    files = {name: directory / f"{name}.json" for name in environments}
    with Evaluator(method, allocator) as evaluator:
        for name, environment in environments.items():
            fingerprint = compute_evaluation_fingerprint(
                method.run, recipe, method.list_agent_dependencies(), name, environment.list_task_ids()
            )
            if not (
                is_current(files[name], fingerprint) and EvaluationResult.load(files[name]).explicit_success
            ):
                seeds = environment.get_seeds(recipe.evaluation.seed, recipe.evaluation.episodes)
                result = evaluator.evaluate(title_prefix + name, environment, seeds, video_seeds=seeds[:1])
                # A result with simulator faults gets no fingerprint, so that the next run retries it.
                if not any(outcome.fault for outcome in result.outcomes):
                    result.fingerprint = fingerprint
                result.save(files[name])
    return {name: EvaluationResult.load(file) for name, file in files.items()}


def _evaluate_on_workers(
    title: str,
    load_agent: Callable[[], Agent],
    environment: EnvironmentFactory,
    seeds: range,
    batch_size: int,
    worker_count: int,
    video_seeds: Collection[int] = (),
    resources: ResourceRequest | None = None,
    bundle: Any = None,
) -> EvaluationResult:
    def evaluate_group(worker_environment: EnvironmentFactory, group_seeds: Sequence[int]) -> Any:
        return evaluate_episodes(load_agent(), worker_environment, group_seeds, batch_size, video_seeds)

    # Contiguous ranges: where seeds cycle through task types, striding would give one worker the hard ones.
    boundaries = [len(seeds) * worker // worker_count for worker in range(worker_count + 1)]
    seed_groups = [seeds[start:stop] for start, stop in pairwise(boundaries)]
    group_results, faults = run_episode_tasks(
        f"Playing {title}", evaluate_group, environment, seed_groups, resources, bundle
    )
    with environment.make() as env:
        step_limit: Any = env.spec and env.spec.max_episode_steps
    outcomes = list(chain(*group_results))
    min_return = min(0, *(outcome.episode_return for outcome in outcomes))
    outcomes += [
        EpisodeResult.from_fault(seed, redact_text(cause), step_limit, min_return)
        for seed, cause in faults.items()
    ]
    protocol = {
        "env": environment.id,
        "env_args": redact_uris(environment.args),
        "first_seed": seeds[0],
        "step_limit": step_limit,
    }
    outcomes.sort(key=lambda outcome: outcome.seed)
    return EvaluationResult(protocol=protocol, outcomes=outcomes, explicit_success=True)
