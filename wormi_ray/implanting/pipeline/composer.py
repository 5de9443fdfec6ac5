"""The stage that trains the composer: it caches the frozen models' states in parallel, then runs Reptile."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.implanting.composer.dataset import (
    ComposerSample,
    compute_reasoner_states,
    compute_world_states,
)
from wormi_ray.implanting.composer.initialization import initialize_projection
from wormi_ray.implanting.composer.metadata import METADATA_FILE, ComposerMetadata
from wormi_ray.implanting.composer.model import Composer
from wormi_ray.implanting.composer.reptile import train_jointly, train_reptile
from wormi_ray.implanting.composer.token_alignment import TokenAligner
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.data.splits import sample_subsets, split_episodes
from wormi_ray.implanting.pipeline.artifacts import compute_composer_fingerprint, compute_domain_fingerprints
from wormi_ray.implanting.pipeline.validation import check_models
from wormi_ray.implanting.world_models.providers import LocalWorldModels
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.pipeline.datasets import list_datasets
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.storage.atomic import replace_atomically
from wormi_ray.storage.checksums import is_artifact_current, publish_artifact
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator

_FALLBACK_EPISODE_COUNT = 16
"""The training episodes that are used of a domain without validation episodes."""


@dataclass(frozen=True)
class _CachedDomainStates:
    """A domain's episodes, and the files of the frozen models' states on them."""

    episodes: Sequence[FormattedEpisode]
    state_files: Mapping[str | None, Path]
    """By world model name. The key of the reasoner is None."""

    def load_samples(self) -> list[ComposerSample]:
        states = {name: load_file(file) for name, file in self.state_files.items()}
        reasoner_states = states[None]
        return [
            ComposerSample(
                episode,
                reasoner_states[str(index)],
                {name: tensors[str(index)] for name, tensors in states.items() if name},
            )
            for index, episode in enumerate(self.episodes)
        ]


def build_composer(
    run: RunDirectory,
    recipe: ImplantingRecipe,
    allocator: ResourceAllocator,
    device_config: DeviceConfig,
    cache_directory: Path,
) -> None:
    """Train the composer of `run` unless it is current. Hidden states are cached in `cache_directory`."""
    world_models = compute_domain_fingerprints(run, recipe)
    architecture = check_models(recipe)
    fingerprint = compute_composer_fingerprint(recipe, world_models, architecture.slots)
    if is_artifact_current(run.composer / METADATA_FILE, fingerprint):
        return
    metadata = architecture.model_copy(update={"fingerprint": fingerprint, "world_models": world_models})
    datasets = list_datasets(run, recipe)
    library = run.get_world_models()
    if not (names := [name for name, dataset in datasets.items() if not dataset.implanted] or list(datasets)):
        raise BadInput("no world model has episodes to train the composer on: `wormi remove` one of them")
    entries = {None: None} | {name: library[name] for name in sorted(names)}

    domains = {}
    for name in sorted(names):
        episodes = _load_episodes(recipe, datasets[name].directory)
        inputs = (
            [episode.segments for episode in episodes],
            metadata.reasoner_source,
            metadata.layers,
            device_config,
        )
        state_files = {
            model_name: cache_directory
            / f"{compute_fingerprint(inputs, entry and entry.manifest.fingerprint)}.safetensors"
            for model_name, entry in entries.items()
        }
        domains[name] = _CachedDomainStates(episodes, state_files)
    with FileLock(cache_directory / ".lock"):
        _cache_states(entries, list(domains.values()), metadata, allocator, device_config)

    step_count = recipe.composer.meta_steps * recipe.composer.subsets * recipe.composer.inner_steps
    job = partial(_train_composer, run.composer, recipe, metadata, domains, device_config)
    run_tasks("Training the composer", step_count, [job], allocator.compute_task_resources(1))


def _load_episodes(recipe: ImplantingRecipe, directory: Path) -> list[FormattedEpisode]:
    """Load validation episodes if there are any: a world model is overconfident on its training data."""
    training, subset = split_episodes(directory, recipe.world_models.held_out, recipe.seed)
    if not subset.ids:
        (subset,) = sample_subsets([training], _FALLBACK_EPISODE_COUNT, recipe.seed)
    return subset.load_episodes(recipe.transcript)


def _cache_states(
    entries: Mapping[str | None, WorldModelDirectory | None],
    domains: Sequence[_CachedDomainStates],
    metadata: ComposerMetadata,
    allocator: ResourceAllocator,
    device_config: DeviceConfig,
) -> None:
    jobs = []
    episode_count = 0
    for name, entry in entries.items():
        missing = {
            domain.state_files[name]: domain.episodes
            for domain in domains
            if not domain.state_files[name].exists()
        }
        if missing:
            jobs.append(partial(_write_states, entry, metadata, missing, device_config))
            episode_count += sum(map(len, missing.values()))
    if jobs:
        run_tasks("Caching states", episode_count, jobs, allocator.compute_task_resources(len(entries)))


def _write_states(
    entry: WorldModelDirectory | None,
    metadata: ComposerMetadata,
    episodes_by_file: Mapping[Path, Sequence[FormattedEpisode]],
    device_config: DeviceConfig,
) -> ProgressGenerator[None]:
    """Write the states of the world model in `entry`, or of the reasoner if `entry` is None."""
    if entry:
        aligner = TokenAligner(get_tokenizer(metadata.reasoner_source), get_tokenizer(metadata.base_source))
        provider = LocalWorldModels({entry.name: entry}, device_config)
        compute_states = partial(
            compute_world_states, provider, entry.name, aligner=aligner, layers=metadata.world_layers
        )
    else:
        reasoner = ModelRunner(metadata.reasoner_source, device_config)
        compute_states = partial(compute_reasoner_states, reasoner, layer=metadata.reasoner_layers[0])
    for file, episodes in episodes_by_file.items():
        states = yield from compute_states(episodes)
        with replace_atomically(file) as staging_path:
            save_file({str(index): tensor for index, tensor in enumerate(states)}, staging_path)


def _train_composer(
    directory: Path,
    recipe: ImplantingRecipe,
    metadata: ComposerMetadata,
    domains: Mapping[str, _CachedDomainStates],
    device_config: DeviceConfig,
) -> ProgressGenerator[None]:
    torch.manual_seed(recipe.seed)
    composer = Composer(metadata, recipe.composer.gain).to(device_config.device)
    reasoner = ModelRunner(metadata.reasoner_source, device_config)
    datasets = {name: domain.load_samples() for name, domain in domains.items()}
    if metadata.base_source != metadata.reasoner_source:
        initialize_projection(
            composer,
            ModelRunner(metadata.base_source, device_config),
            reasoner,
            [sample for samples in datasets.values() for sample in samples],
        )
    train = train_reptile if recipe.composer.learning == "reptile" else train_jointly
    metadata.curve = yield from train(
        composer, reasoner, datasets, recipe.composer, random.Random(recipe.seed)
    )
    with publish_artifact(directory) as staging_directory:
        composer.save(staging_directory)
