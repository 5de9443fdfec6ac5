"""The Serve application. The driver validates its configuration, and each replica builds it."""

import os
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from wormi_ray.cluster import haproxy, serve
from wormi_ray.cluster.connection import connect, uses_local_cluster
from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.tasks import check_shared_paths
from wormi_ray.config.base import BaseConfig
from wormi_ray.config.loader import validate_config
from wormi_ray.config.recipe import Recipe
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.serving.auth import hash_token, is_loopback
from wormi_ray.storage.paths import fetch_to_local_path, resolve_location
from wormi_ray.utils.errors import BadInput

_MAX_PLANNER_REPLICAS = 4
_MAX_REPLICATED_STEPS = 250_000

RunsByAgent = dict[str, tuple[str, RunDirectory, Recipe]]
"""Maps an agent's name to its run's location, local directory and recipe."""


class ServeConfig(BaseConfig):
    """The `args` of the application in a Serve config file."""

    runs: Annotated[list[str], Field(min_length=1)]
    replicas: PositiveInt | None = None
    set: dict[str, Any] = {}
    """Recipe overrides. Each applies to the runs whose method has that setting."""


def build(args: Mapping[str, Any]) -> Any:
    """Return the Serve application for `args`, which are the fields of `ServeConfig`."""
    config = validate_config(ServeConfig, args)
    return _bind_application(config, _load_runs(config))


def _bind_application(config: ServeConfig, runs: RunsByAgent) -> Any:
    replica_count = config.replicas or _choose_replica_count(runs)
    recipes = [recipe for _, _, recipe in runs.values()]
    # Each replica is one tenant of the cluster, plus one for each of its agents with `placement: actors`.
    tenant_count = replica_count * (1 + sum(recipe.placement == "actors" for recipe in recipes))
    allocators = [ResourceAllocator(recipe.device, recipe.resources, tenant_count) for recipe in recipes]
    gpus = max(allocator.compute_gpu_fraction() for allocator in allocators)
    check_shared_paths(*(run.recipe_file for _, run, _ in runs.values()))
    agent_specs = {
        name: (location, _select_overrides(config.set, recipe))
        for name, (location, _, recipe) in runs.items()
    }
    token_hash = hash_token(token) if (token := os.environ.get("WORMI_TOKEN")) else None
    build_app = partial(_build_replica_app, agent_specs, tenant_count, token_hash)
    return serve.bind_application(build_app, replica_count, gpus)


def _choose_replica_count(runs: RunsByAgent) -> int:
    """Replicate only small planners, which use one core each. A language model uses all of its cores."""
    for _, run, recipe in runs.values():
        step_count = sum(world_model.manifest.steps or 0 for world_model in run.get_world_models().values())
        if recipe.observes == "text" or recipe.placement == "actors" or step_count > _MAX_REPLICATED_STEPS:
            return 1
    return min(ResourceAllocator(recipe.device, recipe.resources).count_task_slots(), _MAX_PLANNER_REPLICAS)


def run_server(
    args: Mapping[str, Any], host: str, port: int, on_ready: Callable[[dict[str, Any]], None]
) -> None:
    """Serve on `host` and `port` until interrupted. `args` are the fields of `ServeConfig`.

    `on_ready` receives the server's URL, its agents' names and its metrics URL once it accepts requests.
    """
    if not is_loopback(host) and not os.environ.get("WORMI_TOKEN"):
        raise BadInput(f"host {host} is not loopback: set WORMI_TOKEN to a secret that clients must send")
    config = validate_config(ServeConfig, args)
    runs = _load_runs(config)
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except OSError as error:
        raise BadInput(f"can't listen on {host} port {port}: {error.strerror}") from error
    os.environ.setdefault("RAY_AUTH_SKIP_METRICS", "1")  # A scraper can't know a local Ray's random token.
    proxy = haproxy.enable_haproxy(host) if uses_local_cluster() else nullcontext()
    with proxy, connect(), serve.deploy_application(_bind_application(config, runs), host, port):
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        on_ready({"url": url, "agents": list(runs), "metrics": serve.get_metrics_url()})
        while True:
            signal.pause()


def _load_runs(config: ServeConfig) -> RunsByAgent:
    """Fetch and validate the runs of `config`. Raises BadInput for an override that no run accepts."""
    runs: RunsByAgent = {}
    unused_overrides = dict(config.set)
    for location in map(resolve_location, config.runs):
        run = RunDirectory(fetch_to_local_path(location))
        name = run.directory.name
        if name in runs:
            raise BadInput(f"runs: directory names must be unique agent names, but two are called {name}")
        overrides = _select_overrides(config.set, run.load_recipe())
        runs[name] = (location, run, run.load_recipe(overrides))
        run.get_validated_world_models()
        unused_overrides = {key: value for key, value in unused_overrides.items() if key not in overrides}
    run.load_recipe(unused_overrides)  # Raises the validation error for any that remain.
    return runs


def _select_overrides(overrides: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    return {
        key: value for key, value in overrides.items() if key.partition(".")[0] in type(recipe).model_fields
    }


def _build_replica_app(
    agent_specs: Mapping[str, tuple[str, dict[str, Any]]], tenant_count: int, token_hash: bytes | None
) -> Any:
    # Imported lazily, so that only replicas import torch.
    from wormi_ray.serving.agent_service import AgentService
    from wormi_ray.serving.routes import create_app

    services = {
        name: AgentService(name, location, overrides, tenant_count)
        for name, (location, overrides) in agent_specs.items()
    }
    return create_app(services, token_hash)
