"""The interface that each method implements. The commands are written once, against it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from wormi_ray.config.loader import dump_recipe
from wormi_ray.config.recipe import Recipe
from wormi_ray.config.registry import METHODS
from wormi_ray.evaluation.metrics import EvaluationResult
from wormi_ray.library.executor import ModelExecutor, ModelLoaders
from wormi_ray.pipeline.datasets import WorldModelDataset
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.agent import DEFAULT_CACHED_EPISODE_COUNT, Agent
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.storage.atomic import write_text
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput

if TYPE_CHECKING:  # loading an agent must not import Ray
    from wormi_ray.cluster.resources import ResourceAllocator
    from wormi_ray.pipeline.collect import CollectionJob


class Method(ABC):
    """The method-specific stages that build and load the agent of `recipe` in `run`."""

    def __init__(self, run: RunDirectory, recipe: Any) -> None:
        self.run = run
        self.recipe = recipe

    def save_recipe(self) -> None:
        """Write the recipe to the run, before any artifact is built from it."""
        write_text(self.run.recipe_file, dump_recipe(self.recipe))

    def list_extra_collections(self) -> list[CollectionJob]:
        """Return the jobs that collect episodes beyond those of the recipe's domains."""
        return []

    def check_implants(self) -> None:  # noqa: B027
        """Reject the recipe if an implanted world model could not be rebuilt for it."""

    def prepare_implant(
        self, recipe: Recipe, extend: bool, adapter: Path | None
    ) -> tuple[dict[str, Any], list[Path]]:
        """Check the options of `wormi implant`, where `recipe` has the command's overrides.

        Returns the overrides of the training schedule, and the files of `adapter`.
        """
        if adapter:
            raise BadInput("--adapter is for language world models, and this run has memories")
        return {}, []

    def get_device_config(self, allocator: ResourceAllocator) -> DeviceConfig:
        """Return the recipe's device and precision, or the CPU if `allocator` assigns no GPUs."""
        return DeviceConfig(self.recipe.device if allocator.on_gpu else "cpu", self.recipe.precision)

    def describe_agent(self) -> dict[str, Any]:
        """Return the agent's settings, for the `protocol` field of its metrics."""
        library = {"world_models": list(self.run.get_world_models()), "k": self.recipe.retrieval.k}
        return self.describe_protocol() | library | {"placement": self.recipe.placement}

    @abstractmethod
    def check_recipe(self, environments: Sequence[EnvironmentFactory]) -> None:
        """Reject settings that don't fit the models or `environments`, before anything is written."""

    def check_stored_actions(self, environment: EnvironmentFactory) -> None:  # noqa: B027
        """Reject a library whose actions don't fit the action space of `environment`."""

    @abstractmethod
    def build_library(self, allocator: ResourceAllocator) -> None:
        """Build each world model that is missing, or outdated by its episodes or settings."""

    @abstractmethod
    def build_agent(self, allocator: ResourceAllocator, cache: Path) -> None:
        """Train the models that depend on the library. `cache` holds results that other settings reuse."""

    @abstractmethod
    def check_implantable(self, dataset: WorldModelDataset) -> None:
        """Reject `dataset` if no world model of this run can be built from it."""

    @abstractmethod
    def implant_world_model(
        self, allocator: ResourceAllocator, name: str, dataset: WorldModelDataset
    ) -> None:
        """Build the world model `name` from `dataset`, and add it to the library."""

    @abstractmethod
    def get_loaders(self, device_config: DeviceConfig, episode_batch_size: int) -> ModelLoaders:
        """Return, by name, the function that loads each world model in its actor."""

    @abstractmethod
    def load_agent(
        self,
        device_config: DeviceConfig,
        executor: ModelExecutor | None = None,
        episode_batch_size: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> Agent:
        """Load the agent, with caches for `episode_batch_size` concurrent episodes.

        Its world models run on `executor`, or in this process if that is None.
        """

    @abstractmethod
    def describe_protocol(self) -> dict[str, Any]:
        """Return the method-specific part of `describe_agent`."""

    @abstractmethod
    def list_agent_dependencies(self) -> list[Any]:
        """Return all that the agent's decisions depend on, beyond the library and the shared settings."""

    @abstractmethod
    def render_report(self, allocator: ResourceAllocator, evaluations: Mapping[str, EvaluationResult]) -> str:
        """Take any further measurements that the report of `evaluations` shows, and return its HTML."""


def get_method(run: RunDirectory, recipe: Recipe) -> Method:
    """Return the method that builds and evaluates `recipe` in `run`."""
    return resolve_name(METHODS[recipe.method].factory)(run, recipe)
