"""Implants and removes world models while serving. Only the run directory changes; replicas reload it."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import HTTPException
from fastapi.concurrency import contextmanager_in_threadpool

from wormi_ray.config.base import check_name
from wormi_ray.library.archive import extract_world_model
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.pipeline.datasets import EpisodesMetadata
from wormi_ray.pipeline.method import get_method
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.serving.agent_service import AgentService
from wormi_ray.serving.decision_queue import ServiceUnavailableError
from wormi_ray.storage.atomic import create_scratch_directory
from wormi_ray.storage.checksums import verify_checksums, write_checksums
from wormi_ray.storage.paths import open_writable
from wormi_ray.utils.errors import BadInput, DirectoryLockedError, prefix_errors


async def implant_archive(service: AgentService, name: str, chunks: AsyncIterator[bytes]) -> None:
    """Validate the archive uploaded as `chunks`, and add its world model to the library as `name`."""
    with prefix_errors("name"):
        check_name(name)
    async with contextmanager_in_threadpool(_lock_run(service)) as staging_directory:
        with (staging_directory / "archive").open("wb") as file:
            async for chunk in chunks:
                file.write(chunk)
        with prefix_errors("body"):
            world_model = await asyncio.to_thread(_stage_world_model, staging_directory, name)
            if existing := service.run.get_world_models().get(name):
                if existing.manifest.fingerprint == world_model.manifest.fingerprint:
                    return  # A repeated upload is idempotent.
                raise HTTPException(
                    409, f"name: a different world model is named {name}: choose a new name, or delete it"
                )
            await service.call_agent(lambda agent: _validate_world_model(service, agent, world_model))
        world_model.directory.rename(service.run.library / name)


def remove_world_model(service: AgentService, name: str) -> None:
    """Delete the world model `name` from the library, unless it is the only one."""
    with _lock_run(service):
        world_models = service.run.get_world_models()
        if name not in world_models:
            raise HTTPException(404, f"name: expected one of {', '.join(world_models)}")
        if len(world_models) == 1:
            raise HTTPException(409, f"name: {name} is the last world model, and the agent needs one")
        service.run.discard_world_model(world_models[name])


@contextmanager
def _lock_run(service: AgentService) -> Iterator[Path]:
    """Lock the run for writing, and yield a staging directory inside it."""
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(open_writable(service.location))
                stack.enter_context(service.run.lock_for_writing())
            except DirectoryLockedError as error:
                raise ServiceUnavailableError("another writer has locked this library") from error
            except BadInput as error:
                raise HTTPException(409, "agent: its run is stored in a read-only location") from error
            yield stack.enter_context(create_scratch_directory(service.run.directory))
    except OSError as error:
        cause = error.strerror or "object store error"
        raise ServiceUnavailableError(f"failed to store the change: {cause}") from error


def _stage_world_model(staging_directory: Path, name: str) -> WorldModelDirectory:
    """Extract the uploaded archive into `staging_directory`, as a library whose only entry is `name`."""
    library = staging_directory / "library"
    library.mkdir()
    with _wrap_archive_errors(staging_directory):
        extracted = extract_world_model(staging_directory / "archive", staging_directory / "files")
        world_model = WorldModelDirectory(extracted.directory.rename(library / name))
        manifest = world_model.manifest
        verify_checksums(world_model.directory)
        manifest.model_copy(update={"implanted": True}).save(world_model.manifest_file)
        write_checksums(world_model.directory)
        if world_model.episodes_directory.exists():
            EpisodesMetadata.load(world_model.episodes_directory / EPISODES_METADATA_FILE)
    return WorldModelDirectory(world_model.directory)


def _validate_world_model(service: AgentService, agent: Any, world_model: WorldModelDirectory) -> None:
    """Raise BadInput unless an agent whose library holds only `world_model` can make a decision."""
    kind = world_model.manifest.kind
    modality = service.recipe.observes
    if (kind == "memory") != (modality == "frames"):
        raise BadInput(
            f"the archive holds a world model of the wrong kind ({kind}): this agent observes {modality}"
        )
    staged_run = copy.copy(service.run)
    staged_run.library = world_model.directory.parent
    observation = "." if service.window is None else np.zeros((64, 64, 3), np.uint8)
    # Imported memories may differ in action schema, but the memories of one environment must agree.
    actions = [agent.decide([DecisionRequest([observation])])[0].action] if service.recipe.env.id else []
    with _wrap_archive_errors(world_model.directory.parent.parent):
        staged_agent = get_method(staged_run, service.recipe).load_agent(service.device_config)
        staged_agent.decide([DecisionRequest([observation] * 2, actions)])


@contextmanager
def _wrap_archive_errors(staging_directory: Path) -> Iterator[None]:
    """Re-raise any exception as BadInput about the archive, with the server's paths removed."""
    try:
        yield
    except Exception as error:
        run_directory = staging_directory.parent
        cause = (
            str(error).replace(f"{staging_directory}/", "").replace(str(run_directory), run_directory.name)
        )
        raise BadInput(f"the archive is not a valid world model for this agent: {cause}") from error
