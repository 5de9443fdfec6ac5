"""The stages that build a library of memories: the encoder, each memory, and each memory's PlaNet."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.data.frame_dataset import FrameDataset
from wormi_ray.library.manifest import Manifest, WorldModelDirectory
from wormi_ray.library.prototypes import Prototypes
from wormi_ray.pipeline.datasets import EpisodesMetadata, WorldModelDataset, list_datasets
from wormi_ray.pipeline.environments import get_split_environment
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.search.baselines.planet import PlaNet
from wormi_ray.search.config import SearchRecipe
from wormi_ray.search.encoders import count_fitting_steps, create_encoder, load_encoder
from wormi_ray.search.memory import Memory
from wormi_ray.search.metadata import ENCODER_FILE, PLANET_FILE, EncoderMetadata, PlaNetMetadata
from wormi_ray.search.pipeline.artifacts import (
    compute_encoder_fingerprint,
    compute_memory_fingerprint,
    compute_planet_fingerprint,
    load_encoder_metadata,
)
from wormi_ray.search.pipeline.encoding import EncodedShard, encode_episodes
from wormi_ray.storage.atomic import create_scratch_directory
from wormi_ray.storage.checksums import is_artifact_current, publish_artifact
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.torch_utils.training import save_weights
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator, open_progress_bar

_ROWS_PER_PROTOTYPE = 16
_RESIDUAL_FRAME_COUNT = 256


class MemoryBuilder:
    """Builds the artifacts of a search run, skipping those that are up to date."""

    def __init__(
        self,
        run: RunDirectory,
        recipe: SearchRecipe,
        allocator: ResourceAllocator,
        device_config: DeviceConfig,
    ) -> None:
        self._run = run
        self._recipe = recipe
        self._allocator = allocator
        self._device_config = device_config

    def build_encoder(self) -> None:
        """Fit the encoder to frames sampled from all of the recipe's domains."""
        run = self._run
        recipe = self._recipe
        fingerprint = compute_encoder_fingerprint(run, recipe)
        if is_artifact_current(run.encoder / ENCODER_FILE, fingerprint):
            return
        paths = [run.episodes / name for name in recipe.all_domains]
        frame_counts = {path: FrameDataset(path).count_steps() for path in paths}
        if max_frames := recipe.encoder.frames:
            frame_counts = {
                path: min(count, max(max_frames // len(frame_counts), 1))
                for path, count in frame_counts.items()
            }
        metadata = EncoderMetadata(
            fingerprint=fingerprint, settings=recipe.encoder, frames=sum(frame_counts.values()), curve=[]
        )
        job = partial(_fit_encoder, run.encoder, metadata, frame_counts, recipe.seed, self._device_config)
        step_count = count_fitting_steps(recipe.encoder, metadata.frames)
        run_tasks("Fitting the encoder", step_count, [job], self._allocator.compute_task_resources(1))

    def build_memory(self, name: str, dataset: WorldModelDataset) -> None:
        """Encode `dataset`, and publish it as the memory `name`."""
        world_model = WorldModelDirectory(self._run.library / name)
        fingerprint = compute_memory_fingerprint(self._run, self._recipe, dataset.metadata.fingerprint)
        if not is_artifact_current(world_model.manifest_file, fingerprint):
            with self._encode_dataset(name, dataset) as memory:
                self._publish_memory(world_model, memory, dataset)

    def extend_memory(self, name: str, dataset: WorldModelDataset) -> None:
        """Append `dataset` to the memory `name`. Only the new episodes are encoded."""
        world_model = WorldModelDirectory(self._run.library / name)
        existing = list_datasets(self._run, self._recipe).get(name)
        if not existing:
            raise BadInput(
                f"{name} was added without its episodes, so it can't be extended: choose a new name"
            )
        old_episodes = FrameDataset(existing.directory)
        new_episodes = FrameDataset(dataset.directory)
        if old_episodes.schema_description != new_episodes.schema_description:
            raise BadInput(
                f"{new_episodes.path} has {new_episodes.schema_description}, "
                f"but {name} has {old_episodes.schema_description}"
            )
        if duplicate_ids := set(old_episodes.get_episode_ids()) & set(new_episodes.get_episode_ids()):
            raise BadInput(f"{name} already has an episode {min(duplicate_ids)}: collect with another --seed")
        metadata = EpisodesMetadata(
            fingerprint=compute_fingerprint(existing.metadata.fingerprint, dataset.metadata.fingerprint),
            extends=existing.metadata.extends if existing.implanted else existing.metadata.fingerprint,
        )
        memory = Memory.open(world_model.memory_directory)
        with self._encode_dataset(name, dataset) as new_memory:
            memory.extend(new_memory)
        self._publish_memory(world_model, memory, replace(dataset, metadata=metadata), old_episodes.files)

    def build_planets(self) -> None:
        """Train a PlaNet on each memory, unless `planet.steps` is 0."""
        recipe = self._recipe
        world_models = self._run.get_world_models()
        if not recipe.planet.steps:
            return
        jobs = []
        for name, world_model in world_models.items():
            directory = self._run.planets / name
            fingerprint = compute_planet_fingerprint(recipe, world_model)
            if not is_artifact_current(directory / PLANET_FILE, fingerprint):
                metadata = PlaNetMetadata(fingerprint=fingerprint, settings=recipe.planet, curve=[])
                jobs.append(
                    partial(_train_planet, directory, metadata, world_model, recipe.seed, self._device_config)
                )
        if jobs:
            resources = self._allocator.compute_task_resources(len(world_models))
            run_tasks("Training PlaNet", len(jobs) * recipe.planet.steps, jobs, resources)

    @contextmanager
    def _encode_dataset(self, name: str, dataset: WorldModelDataset) -> Iterator[Memory]:
        """Yield `dataset` as a memory whose latents are written directly to temporary memory maps."""
        episodes = FrameDataset(dataset.directory)
        recorded = episodes.load_sorted_steps()
        if name in self._recipe.imported and not dataset.implanted and self._recipe.first_split:
            # Python and HTTP clients expect actions with the shape and dtype of the environment's space.
            conform = get_split_environment(self._recipe, self._recipe.first_split).conform_actions
            recorded = replace(
                recorded, action=conform(recorded.action), expert_action=conform(recorded.expert_action)
            )
        last_rows, final_frames = episodes.read_final_frames(recorded)
        steps = recorded.insert_final_rows(last_rows)
        fingerprint = load_encoder_metadata(self._run).fingerprint
        shards = encode_episodes(
            episodes, self._run.encoder, fingerprint, self._device_config, self._allocator
        )
        if len(final_frames):
            final_shard = EncodedShard(
                recorded.episode[last_rows].tolist(),
                recorded.step[last_rows] + 1,
                load_encoder(self._run.encoder).encode(final_frames),
            )
            shards = chain(shards, [final_shard])
        arrays: dict[str, Any] = {}
        with create_scratch_directory(self._run.directory) as scratch_directory:
            with open_progress_bar(f"Encoding {name}", len(steps.step)) as advance:
                for shard in shards:
                    for field, values in vars(shard.latents).items():
                        if values is None:
                            continue
                        if field not in arrays:
                            shape = (len(steps.step), values.shape[1])
                            arrays[field] = _allocate_memmap(scratch_directory / field, shape)
                        arrays[field][steps.find_rows(shard.episode, shard.step)] = values
                    advance(len(shard.step))
            yield Memory.from_arrays(
                **arrays,
                action=steps.action,
                episode=steps.episode,
                reward=steps.reward,
                intended=steps.expert_action,
            )

    def _publish_memory(
        self,
        world_model: WorldModelDirectory,
        memory: Memory,
        dataset: WorldModelDataset,
        existing_files: Sequence[Path] = (),
    ) -> None:
        if not memory.steps_left.any():
            raise BadInput(f"{dataset.directory} has no episode of more than one step")
        encoder_fingerprint = load_encoder_metadata(self._run).fingerprint
        fingerprint = compute_memory_fingerprint(self._run, self._recipe, dataset.metadata.fingerprint)
        prototype_count = self._recipe.retrieval.prototypes
        # Successive frames are similar, so a strided sample covers them all.
        points = np.array(memory.latents.mean[:: len(memory) // (_ROWS_PER_PROTOTYPE * prototype_count) + 1])
        manifest = Manifest(
            fingerprint=fingerprint,
            kind="memory",
            base=encoder_fingerprint,
            implanted=dataset.implanted,
            episodes=int(memory.episode[-1]) + 1,
            steps=int((memory.steps_left > 0).sum()),
        )
        with publish_artifact(world_model.directory) as staging_path:
            staged = WorldModelDirectory(staging_path)
            memory.save(staged.memory_directory)
            prototypes = Prototypes(points, np.ones(len(points))).reduce_k_center(prototype_count)
            prototypes.save(staged.prototypes_file, encoder_fingerprint, fingerprint)
            if dataset.implanted and self._recipe.encoder.has_decoder:
                frames = FrameDataset(dataset.directory).sample_frames(
                    _RESIDUAL_FRAME_COUNT, np.random.default_rng(0)
                )
                np.save(
                    staged.mean_residual_file, load_encoder(self._run.encoder).compute_mean_residual(frames)
                )
            manifest.save(staged.manifest_file)
            dataset.copy_implanted_episodes(staged, existing_files)


def _allocate_memmap(file: Path, shape: tuple[int, int]) -> Any:
    """Preallocate a float32 map. On a full disk, a write to a sparse map would kill the process."""
    with file.open("wb") as stream:
        os.posix_fallocate(stream.fileno(), 0, 4 * math.prod(shape))
    return np.memmap(file, np.float32, "r+", shape=shape)


def _fit_encoder(
    directory: Path,
    metadata: EncoderMetadata,
    frame_counts: dict[Path, int],
    seed: int,
    device_config: DeviceConfig,
) -> ProgressGenerator[None]:
    torch.manual_seed(seed)
    encoder = create_encoder(metadata.settings).to(device_config.device)
    rng = np.random.default_rng(seed)
    frames = [
        FrameDataset(path).sample_frames(count, rng, encoder.resize_frames)
        for path, count in frame_counts.items()
    ]
    metadata.curve = yield from encoder.fit(np.concatenate(frames), device_config.dtype)
    with publish_artifact(directory) as staging_path:
        metadata.save(staging_path / ENCODER_FILE)
        save_weights(encoder, staging_path)


def _train_planet(
    directory: Path,
    metadata: PlaNetMetadata,
    world_model: WorldModelDirectory,
    seed: int,
    device_config: DeviceConfig,
) -> ProgressGenerator[None]:
    torch.manual_seed(seed)
    model = PlaNet(Memory.open(world_model.memory_directory), metadata.settings).to(device_config.device)
    metadata.curve = yield from model.fit(np.random.default_rng(seed))
    with publish_artifact(directory) as staging_path:
        metadata.save(staging_path / PLANET_FILE)
        save_weights(model, staging_path)
