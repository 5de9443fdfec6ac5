"""The search method as the pipeline sees it: one encoder, and a memory for each domain."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wormi_ray.data.actions import conform_actions
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.evaluation.metrics import EvaluationResult
from wormi_ray.library.executor import LocalExecutor, ModelExecutor, ModelLoaders
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.library.retriever import PrototypeRetriever
from wormi_ray.pipeline.datasets import WorldModelDataset, list_datasets
from wormi_ray.pipeline.method import Method
from wormi_ray.rollout.agent import DEFAULT_CACHED_EPISODE_COUNT
from wormi_ray.rollout.environment import EnvironmentFactory, is_action_in_space
from wormi_ray.search.agent import MemoryWorldModel, SearchAgent
from wormi_ray.search.baselines.planet import PlaNet
from wormi_ray.search.config import SearchRecipe
from wormi_ray.search.encoders import IMAGE_SIZE, load_encoder
from wormi_ray.search.memory import Memory
from wormi_ray.search.metadata import PLANET_FILE
from wormi_ray.search.pipeline.artifacts import (
    compute_encoder_fingerprint,
    compute_planet_fingerprint,
    load_encoder_metadata,
)
from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.storage.checksums import is_artifact_current, verify_checksums
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput, prefix_errors

if TYPE_CHECKING:
    from wormi_ray.cluster.resources import ResourceAllocator
    from wormi_ray.search.pipeline.world_models import MemoryBuilder


class SearchMethod(Method):
    """Builds, loads and reports on a run with `method: search`."""

    recipe: SearchRecipe

    def check_recipe(self, environments: Sequence[EnvironmentFactory]) -> None:
        recoveries = {key: planner.reflex for key, planner in self.recipe.planners.items() if planner.reflex}
        if not recoveries:
            return
        for environment in environments:
            with environment.make() as env:
                space = env.action_space
            for key, recovery in recoveries.items():
                if invalid := [
                    action for action in recovery.actions if not is_action_in_space(action, space)
                ]:
                    raise BadInput(f"{key}.reflex.actions has {invalid[0]!r}, which is not in {space}")

    def check_stored_actions(self, environment: EnvironmentFactory) -> None:
        for name, world_model in self.run.get_validated_world_models().items():
            with prefix_errors(name):
                environment.conform_actions(Memory.open(world_model.memory_directory).intended)

    def build_library(self, allocator: ResourceAllocator) -> None:
        builder = self._create_builder(allocator)
        builder.build_encoder()
        for name, dataset in list_datasets(self.run, self.recipe).items():
            builder.build_memory(name, dataset)
        self.run.prune_world_models(self.recipe.world_model_names)

    def build_agent(self, allocator: ResourceAllocator, cache: Path) -> None:
        self._create_builder(allocator).build_planets()

    def check_implantable(self, dataset: WorldModelDataset) -> None:
        if load_encoder_metadata(self.run).fingerprint != compute_encoder_fingerprint(self.run, self.recipe):
            raise self.run.create_unfinished_error()
        verify_checksums(self.run.encoder)
        actions = FrameDataset(dataset.directory).load_sorted_steps().action
        if self.recipe.env.id and (world_model := next(iter(self.run.get_world_models().values()), None)):
            conform_actions(actions, Memory.open(world_model.memory_directory).action, len(actions))

    def implant_world_model(
        self, allocator: ResourceAllocator, name: str, dataset: WorldModelDataset
    ) -> None:
        builder = self._create_builder(allocator)
        if name in self.run.get_world_models():
            builder.extend_memory(name, dataset)
        else:
            builder.build_memory(name, dataset)

    def _create_builder(self, allocator: ResourceAllocator) -> MemoryBuilder:
        from wormi_ray.search.pipeline.world_models import MemoryBuilder

        return MemoryBuilder(self.run, self.recipe, allocator, self.get_device_config(allocator))

    def get_loaders(self, device_config: DeviceConfig, episode_batch_size: int) -> ModelLoaders:
        exact = self.recipe.search.exact
        return {
            name: partial(
                _load_world_model, world_model, self.get_planet_directory(world_model), device_config, exact
            )
            for name, world_model in self.run.get_validated_world_models().items()
        }

    def load_agent(
        self,
        device_config: DeviceConfig,
        executor: ModelExecutor | None = None,
        episode_batch_size: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> SearchAgent:
        recipe = self.recipe
        world_models = self.run.get_validated_world_models()
        return SearchAgent(
            load_encoder(self.run.encoder, device_config.device),
            PrototypeRetriever.from_library(
                world_models, recipe.retrieval, load_encoder_metadata(self.run).fingerprint
            ),
            executor or LocalExecutor(self.get_loaders(device_config, episode_batch_size)),
            recipe.search,
            recipe.planner,
            episode_batch_size,
        )

    def get_planet_directory(self, world_model: WorldModelDirectory) -> Path | None:
        """Return the directory of the PlaNet of `world_model`, or None if it is missing or outdated."""
        directory = self.run.planets / world_model.name
        fingerprint = compute_planet_fingerprint(self.recipe, world_model)
        return directory if is_artifact_current(directory / PLANET_FILE, fingerprint) else None

    def describe_protocol(self) -> dict[str, Any]:
        return {"planner": self.recipe.planner.kind, "reflex": self.recipe.planner.reflex is not None}

    def list_agent_dependencies(self) -> list[Any]:
        return [
            self.recipe.planner,
            self.recipe.search.exact,
            self.recipe.planner.kind == "planet" and self.recipe.planet,
        ]

    def render_report(self, allocator: ResourceAllocator, evaluations: Mapping[str, EvaluationResult]) -> str:
        from wormi_ray.search.pipeline.report import build_report

        return build_report(self, allocator, evaluations)


def _load_world_model(
    world_model: WorldModelDirectory, planet_directory: Path | None, device_config: DeviceConfig, exact: bool
) -> MemoryWorldModel:
    memory = Memory.open(world_model.memory_directory, on_gpu=device_config.device.type == "cuda")
    memory.exact = exact
    if not memory.steps_left.any():
        raise BadInput(
            f"{world_model.name} has no step with a successor, expected an episode of 2 or more steps"
        )
    file = world_model.mean_residual_file
    with wrap_read_errors(file):
        mean_residual = np.load(file).reshape(3, IMAGE_SIZE, IMAGE_SIZE) if file.exists() else None
    planet = PlaNet.load(planet_directory, memory, device_config.device) if planet_directory else None
    return MemoryWorldModel(memory, planet, mean_residual)
