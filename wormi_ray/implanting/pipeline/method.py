"""An implanting run: language world models, and a composer that joins them to a reasoner."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wormi_ray.config.loader import dump_recipe
from wormi_ray.config.recipe import Recipe
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.evaluation.metrics import EvaluationResult
from wormi_ray.implanting.composer.metadata import METADATA_FILE, ComposerMetadata
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.implanting.pipeline.artifacts import (
    compute_domain_fingerprints,
    compute_few_shot_fingerprint,
    compute_primer_data_fingerprint,
    compute_primer_fingerprint,
    load_composer_metadata,
)
from wormi_ray.implanting.pipeline.pinning import get_model_sources, pin_models, record_revisions
from wormi_ray.implanting.pipeline.report import render_report
from wormi_ray.implanting.pipeline.validation import check_models, download_models
from wormi_ray.library.executor import ModelExecutor, ModelLoaders
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.pipeline.datasets import (
    EpisodesMetadata,
    WorldModelDataset,
    check_has_demonstrations,
    list_datasets,
)
from wormi_ray.pipeline.method import Method
from wormi_ray.pipeline.run_directory import EPISODES_METADATA_FILE, RunDirectory
from wormi_ray.rollout.agent import DEFAULT_CACHED_EPISODE_COUNT, Agent
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.storage.atomic import write_text
from wormi_ray.storage.checksums import verify_checksums
from wormi_ray.storage.model_revisions import resolve_source
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput, prefix_errors

if TYPE_CHECKING:
    from wormi_ray.cluster.resources import ResourceAllocator
    from wormi_ray.implanting.pipeline.world_models import WorldModelBuilder
    from wormi_ray.pipeline.collect import CollectionJob

# An episode skips the model at a step with only one admissible command, and must not be evicted meanwhile.
_EXTRA_CACHED_EPISODES = 2


class ImplantingMethod(Method):
    """Builds the primer, the world models and the composer, and loads the composed agent."""

    recipe: ImplantingRecipe
    """Its models are pinned to the run's revisions."""

    def __init__(self, run: RunDirectory, recipe: ImplantingRecipe) -> None:
        super().__init__(run, pin_models(run, recipe))
        self._unpinned_recipe = recipe

    def save_recipe(self) -> None:
        self._migrate_primer_fingerprint()
        check_models(self.recipe)
        download_models(self.recipe)
        record_revisions(self.run, self._unpinned_recipe)
        write_text(self.run.recipe_file, dump_recipe(self._unpinned_recipe))
        self.recipe = pin_models(self.run, self._unpinned_recipe)

    def _migrate_primer_fingerprint(self) -> None:
        """Add the stored recipe's seed and environment to a primer fingerprint that lacks them."""
        run = self.run
        primer = WorldModelDirectory(run.primer)
        if run.revisions_file.exists() or not (run.recipe_file.exists() and primer.manifest_file.exists()):
            return
        recipe = run.load_recipe()
        assert isinstance(recipe, ImplantingRecipe)
        has_episodes = all((run.episodes / name).exists() for name in recipe.all_domains)
        if has_episodes and primer.manifest.fingerprint == compute_primer_data_fingerprint(run, recipe):
            fingerprint = compute_primer_fingerprint(run, recipe)
            if fingerprint != primer.manifest.fingerprint:
                primer.manifest.model_copy(update={"fingerprint": fingerprint}).save(primer.manifest_file)

    def list_extra_collections(self) -> list[CollectionJob]:
        from wormi_ray.implanting.pipeline.few_shot_collection import create_few_shot_job  # imports Ray

        few_shot = self.recipe.few_shot
        return [create_few_shot_job(self.recipe, few_shot, self.run.few_shot_episodes)] if few_shot else []

    def check_implants(self) -> None:
        base = self._unpinned_recipe.world_models.base
        for name, entry in self.run.get_implanted_world_models().items():
            metadata_file = entry.episodes_directory / EPISODES_METADATA_FILE
            if not (metadata_file.exists() and EpisodesMetadata.load(metadata_file).own_adapter):
                continue
            if entry.manifest.base != base:
                raise BadInput(
                    f"world_models.base is {base}, but {name} is your adapter on {entry.manifest.base}: "
                    "remove it, or use another --out"
                )
            with prefix_errors(f"{name} is your adapter, and can't be rebuilt"):
                resolve_source(entry.manifest.base_source)

    def prepare_implant(
        self, recipe: Recipe, extend: bool, adapter: Path | None
    ) -> tuple[dict[str, Any], list[Path]]:
        assert isinstance(recipe, ImplantingRecipe)
        if extend:
            raise BadInput("--extend: only a memory can be extended. Implant these episodes under a new name")
        stored_schedule = self.recipe.world_models.implanting.model_dump()
        overrides = {
            key: value for key, value in recipe.world_models.implanting if value != stored_schedule[key]
        }
        if not adapter:
            return overrides, []
        if overrides:
            raise BadInput("an --adapter is not trained, so world_models.implanting has no effect")
        from wormi_ray.lm.lora import ADAPTER_FILES, check_adapter  # imports transformers

        check_adapter(adapter, recipe.world_models.base)
        return overrides, [adapter / name for name in ADAPTER_FILES]

    def check_recipe(self, environments: Sequence[EnvironmentFactory]) -> None:
        check_models(self.recipe)
        download_models(self.recipe)

    def build_library(self, allocator: ResourceAllocator) -> None:
        builder = self._create_builder(allocator)
        builder.build_primer()
        builder.build_world_models(list_datasets(self.run, self.recipe))
        self.run.prune_world_models(self.recipe.world_model_names)

    def build_agent(self, allocator: ResourceAllocator, cache: Path) -> None:
        from wormi_ray.implanting.pipeline.composer import build_composer
        from wormi_ray.implanting.pipeline.few_shot import adapt_composer

        build_composer(self.run, self.recipe, allocator, self.get_device_config(allocator), cache)
        adapt_composer(self.run, self.recipe, allocator, self.get_device_config(allocator))

    def check_implantable(self, dataset: WorldModelDataset) -> None:
        if load_composer_metadata(self.run).world_models != compute_domain_fingerprints(
            self.run, self.recipe
        ):
            raise self.run.create_unfinished_error()
        for source in get_model_sources(self.recipe):
            resolve_source(source)
        verify_checksums(self.run.primer)
        if not dataset.adapter:
            check_has_demonstrations(EpisodeDataset(dataset.directory))

    def implant_world_model(
        self, allocator: ResourceAllocator, name: str, dataset: WorldModelDataset
    ) -> None:
        self._create_builder(allocator).build_world_models({name: dataset})

    def _create_builder(self, allocator: ResourceAllocator) -> WorldModelBuilder:
        from wormi_ray.implanting.pipeline.world_models import WorldModelBuilder

        return WorldModelBuilder(self.run, self.recipe, allocator, self.get_device_config(allocator))

    def get_loaders(self, device_config: DeviceConfig, episode_batch_size: int) -> ModelLoaders:
        from wormi_ray.implanting.world_models.providers import LocalWorldModels

        return {
            name: partial(
                LocalWorldModels, {name: entry}, device_config, episode_batch_size + _EXTRA_CACHED_EPISODES
            )
            for name, entry in self.run.get_validated_world_models().items()
        }

    def load_agent(
        self,
        device_config: DeviceConfig,
        executor: ModelExecutor | None = None,
        episode_batch_size: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> Agent:
        # Imported lazily: transformers takes seconds to import, and a driver without an agent needs none.
        from wormi_ray.implanting.agent import ComposedAgent
        from wormi_ray.implanting.composer.model import Composer
        from wormi_ray.implanting.retrieval import StepRetriever
        from wormi_ray.implanting.world_models.providers import LocalWorldModels, RemoteWorldModels
        from wormi_ray.library.retriever import PrototypeRetriever
        from wormi_ray.lm.model_runner import ModelRunner

        entries = self.run.get_validated_world_models()
        retrieval = self.recipe.retrieval
        resolve_source(retrieval.embedder)  # `get_embedder` is cached, and would not check the revision again
        composer = Composer.load(self._get_composer_directory()).to(device_config.device)
        metadata = composer.metadata
        if metadata.fusion == "concat" and retrieval.k > metadata.slots:
            raise BadInput(
                f"retrieval.k is {retrieval.k}, expected at most {metadata.slots} with composer.fusion=concat"
            )
        retriever = PrototypeRetriever.from_library(entries, retrieval, retrieval.embedder)
        transcript = self.recipe.transcript
        max_cached_episodes = episode_batch_size + _EXTRA_CACHED_EPISODES
        world_models = (
            RemoteWorldModels(executor)
            if executor
            else LocalWorldModels(entries, device_config, max_cached_episodes)
        )
        base = world_models.base if isinstance(world_models, LocalWorldModels) else None
        shared_base = base if base and base.source == metadata.reasoner_source else None
        return ComposedAgent(
            shared_base or ModelRunner(metadata.reasoner_source, device_config),
            composer,
            world_models,
            StepRetriever(retriever, transcript, retrieval),
            transcript,
            self.recipe.decoding,
            max_cached_episodes,
        )

    def describe_protocol(self) -> dict[str, Any]:
        return {"admissible_commands": self.recipe.decoding.constrained}

    def list_agent_dependencies(self) -> list[Any]:
        metadata = ComposerMetadata.load(self._get_composer_directory() / METADATA_FILE)
        return [self.recipe.decoding, metadata.fingerprint]

    def _get_composer_directory(self) -> Path:
        if not self.recipe.few_shot:
            return self.run.composer
        metadata_file = self.run.few_shot_composer / METADATA_FILE
        if not (
            metadata_file.exists()
            and ComposerMetadata.load(metadata_file).fingerprint.startswith(
                compute_few_shot_fingerprint(self.run, self.recipe)
            )
        ):
            raise self.run.create_unfinished_error()
        verify_checksums(self.run.few_shot_composer)
        return self.run.few_shot_composer

    def render_report(self, allocator: ResourceAllocator, evaluations: Mapping[str, EvaluationResult]) -> str:
        run = self.run
        manifests = {name: entry.manifest for name, entry in run.get_world_models().items()}
        primer = WorldModelDirectory(run.primer).manifest if self.recipe.world_models.primer.steps else None
        return render_report(
            run.directory.name,
            dump_recipe(self._unpinned_recipe),
            evaluations,
            manifests,
            primer,
            load_composer_metadata(run),
        )
