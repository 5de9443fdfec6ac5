"""The stages that build the library: the primer, prototypes, and a world model for each domain."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from wormi_envs import Transcript
from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.implanting.config import ImplantingRecipe, TrainingConfig, WorldModelConfig
from wormi_ray.implanting.data.samples import FormattedEpisode, list_verbs
from wormi_ray.implanting.data.splits import EpisodeSubset, sample_subsets, split_episodes
from wormi_ray.implanting.pipeline.artifacts import (
    compute_primer_fingerprint,
    compute_prototypes_fingerprint,
    compute_world_model_fingerprint,
)
from wormi_ray.implanting.pipeline.prototypes import build_prototypes
from wormi_ray.implanting.pipeline.user_adapter import import_adapter
from wormi_ray.implanting.world_models.trainer import WorldModelTrainer
from wormi_ray.library.manifest import Manifest, WorldModelDirectory
from wormi_ray.library.prototypes import Prototypes
from wormi_ray.pipeline.datasets import WorldModelDataset, check_has_demonstrations
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.storage.checksums import is_artifact_current, publish_artifact, verify_checksums
from wormi_ray.storage.model_revisions import split_source
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator


@dataclass(frozen=True)
class _TrainingJob:
    """One Ray task, which trains and scores a model and publishes `directory` atomically."""

    directory: Path
    fingerprint: str
    config: WorldModelConfig
    schedule: TrainingConfig
    checkpoint: Path | None
    training_subsets: list[EpisodeSubset]
    validation_subsets: list[EpisodeSubset]
    transcript: type[Transcript]
    device_config: DeviceConfig
    seed: int
    implanted: bool = False

    @property
    def step_count(self) -> int:
        return self.schedule.get_step_count(sum(len(subset.ids) for subset in self.training_subsets))

    def __call__(
        self, finalize: Callable[[WorldModelDirectory], None] | None = None
    ) -> ProgressGenerator[None]:
        training_episodes = self._load_episodes(self.training_subsets)
        validation_episodes = self._load_episodes(self.validation_subsets)
        inherited_verbs = WorldModelDirectory(self.checkpoint).manifest.verbs if self.checkpoint else []
        verbs = sorted({*list_verbs(training_episodes), *inherited_verbs})
        trainer = WorldModelTrainer(self.config, self.device_config, self.checkpoint, self.seed)
        loss_history = yield from trainer.fit(training_episodes, verbs, self.schedule)
        base, base_revision = split_source(self.config.base)
        manifest = Manifest(
            fingerprint=self.fingerprint,
            kind=self.config.kind,
            base=base,
            base_revision=base_revision,
            implanted=self.implanted,
            episodes=len(training_episodes),
            verbs=verbs,
            scores=trainer.score(validation_episodes, verbs),
            curve=loss_history,
        )
        with publish_artifact(self.directory) as staging_directory:
            trainer.save(staging_directory)
            manifest.save(WorldModelDirectory(staging_directory).manifest_file)
            if finalize:
                finalize(WorldModelDirectory(staging_directory))

    def _load_episodes(self, subsets: list[EpisodeSubset]) -> list[FormattedEpisode]:
        return [episode for subset in subsets for episode in subset.load_episodes(self.transcript)]


class WorldModelBuilder:
    """Trains the outdated language models of a run, as Ray tasks."""

    def __init__(
        self,
        run: RunDirectory,
        recipe: ImplantingRecipe,
        allocator: ResourceAllocator,
        device_config: DeviceConfig,
    ) -> None:
        self._run = run
        self._recipe = recipe
        self._allocator = allocator
        self._device_config = device_config
        self._transcript = recipe.transcript
        self.primer_directory = run.primer if recipe.world_models.primer.steps else None

    def build_primer(self) -> None:
        """Train the shared initialization on all domains, unless it is current or disabled."""
        fingerprint = compute_primer_fingerprint(self._run, self._recipe)
        if fingerprint and not is_artifact_current(
            WorldModelDirectory(self._run.primer).manifest_file, fingerprint
        ):
            directories = [self._run.episodes / domain for domain in self._recipe.all_domains]
            self.build_standalone_model(
                "the primer", self._run.primer, fingerprint, self._recipe.world_models.primer, directories
            )

    def build_standalone_model(
        self,
        label: str,
        output_directory: Path,
        fingerprint: str,
        schedule: TrainingConfig,
        episode_directories: list[Path],
        checkpoint: Path | None = None,
    ) -> None:
        """Train an unscored model outside the library on `episode_directories`, from `checkpoint`."""
        job = self._create_job(output_directory, fingerprint, schedule, episode_directories, checkpoint)
        job = replace(job, validation_subsets=[])
        run_tasks(f"Training {label}", job.step_count, [job], self._allocator.compute_task_resources(1))

    def build_world_models(self, datasets: Mapping[str, WorldModelDataset]) -> None:
        """Bring the world model and the prototypes of each of `datasets` up to date."""
        recipe = self._recipe
        jobs = []
        step_count = 0
        for name, prototypes in self._load_or_build_prototypes(datasets).items():
            entry = WorldModelDirectory(self._run.library / name)
            dataset = datasets[name]
            fingerprint = compute_world_model_fingerprint(
                self._run, recipe, dataset.metadata.fingerprint, dataset.implanted
            )
            finalize = partial(_finalize_world_model, recipe, dataset, prototypes)
            if dataset.adapter:
                jobs.append(
                    partial(import_adapter, entry.directory, dataset, recipe, self._device_config, finalize)
                )
                step_count += 1
                continue
            if dataset.metadata.own_adapter or is_artifact_current(entry.manifest_file, fingerprint):
                _update_prototypes(recipe, dataset, prototypes, entry)
                continue
            if not dataset.implanted or entry.directory.exists():  # `wormi implant` has checked a new dataset
                is_expert = not dataset.implanted and name in recipe.domains
                check_has_demonstrations(EpisodeDataset(dataset.directory), is_expert)
            defaults = recipe.world_models.implanting if dataset.implanted else recipe.world_models.training
            schedule = TrainingConfig(**defaults.model_dump() | dataset.metadata.schedule)
            job = self._create_job(
                entry.directory, fingerprint, schedule, [dataset.directory], self.primer_directory
            )
            jobs.append(partial(replace(job, implanted=dataset.implanted), finalize))
            step_count += job.step_count
        if jobs:
            # Sized for all datasets: the thread count affects rounding, and a resumed run must be identical.
            run_tasks(
                "Training world models",
                step_count,
                jobs,
                self._allocator.compute_task_resources(len(datasets)),
            )

    def _load_or_build_prototypes(self, datasets: Mapping[str, WorldModelDataset]) -> dict[str, Prototypes]:
        stored = {
            name: prototypes
            for name, dataset in datasets.items()
            if (
                prototypes := _load_current_prototypes(
                    self._recipe, dataset, WorldModelDirectory(self._run.library / name)
                )
            )
        }
        missing = {
            name: EpisodeDataset(dataset.directory)
            for name, dataset in datasets.items()
            if name not in stored
        }
        return stored | (
            build_prototypes(missing, self._transcript, self._recipe.retrieval) if missing else {}
        )

    def _create_job(
        self,
        output_directory: Path,
        fingerprint: str,
        schedule: TrainingConfig,
        episode_directories: list[Path],
        checkpoint: Path | None,
    ) -> _TrainingJob:
        config = self._recipe.world_models
        seed = self._recipe.seed
        splits = [split_episodes(directory, config.held_out, seed) for directory in episode_directories]
        max_episode_count = max(schedule.steps, 1) * schedule.batch_size
        return _TrainingJob(
            output_directory,
            fingerprint,
            config,
            schedule,
            checkpoint,
            sample_subsets([training for training, _ in splits], max_episode_count, seed),
            [validation for _, validation in splits],
            self._transcript,
            self._device_config,
            seed,
        )


def _load_current_prototypes(
    recipe: ImplantingRecipe, dataset: WorldModelDataset, entry: WorldModelDirectory
) -> Prototypes | None:
    """Return the prototypes that are stored in `entry`, or None if they are missing or outdated."""
    if not entry.prototypes_file.exists():
        return None
    prototypes, metadata = Prototypes.load(entry.prototypes_file)
    expected_fingerprint = compute_prototypes_fingerprint(recipe, dataset.metadata.fingerprint)
    return prototypes if metadata["fingerprint"] == expected_fingerprint else None


def _save_prototypes(
    recipe: ImplantingRecipe, dataset: WorldModelDataset, prototypes: Prototypes, entry: WorldModelDirectory
) -> None:
    fingerprint = compute_prototypes_fingerprint(recipe, dataset.metadata.fingerprint)
    prototypes.save(entry.prototypes_file, recipe.retrieval.embedder, fingerprint)


def _update_prototypes(
    recipe: ImplantingRecipe, dataset: WorldModelDataset, prototypes: Prototypes, entry: WorldModelDirectory
) -> None:
    """Republish `entry` if its prototypes are outdated, so that they and their checksum change atomically."""
    if not _load_current_prototypes(recipe, dataset, entry):
        verify_checksums(entry.directory)
        with publish_artifact(entry.directory) as staging_directory:
            shutil.copytree(entry.directory, staging_directory)
            _save_prototypes(recipe, dataset, prototypes, WorldModelDirectory(staging_directory))


def _finalize_world_model(
    recipe: ImplantingRecipe, dataset: WorldModelDataset, prototypes: Prototypes, entry: WorldModelDirectory
) -> None:
    _save_prototypes(recipe, dataset, prototypes, entry)
    dataset.copy_implanted_episodes(entry)
