"""Import of a user's PEFT adapter as a world model, with its weights unchanged."""

import shutil
from collections.abc import Callable
from pathlib import Path

from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.implanting.data.samples import list_verbs
from wormi_ray.implanting.data.splits import EpisodeSubset, sample_subsets
from wormi_ray.library.manifest import Manifest, WorldModelDirectory
from wormi_ray.lm.lora import ADAPTER_FILES, attach_adapters
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.pipeline.datasets import WorldModelDataset
from wormi_ray.storage.checksums import publish_artifact
from wormi_ray.storage.model_revisions import split_source
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator

_MAX_EPISODES_FOR_VERBS = 256


def import_adapter(
    directory: Path,
    dataset: WorldModelDataset,
    recipe: ImplantingRecipe,
    device_config: DeviceConfig,
    finalize: Callable[[WorldModelDirectory], None],
) -> ProgressGenerator[None]:
    """Publish `dataset.adapter` as the world model in `directory`. `finalize` adds its other files."""
    assert dataset.adapter
    runner = ModelRunner(recipe.world_models.base, device_config)
    attach_adapters(runner, {directory.name: dataset.adapter})  # rejects an incompatible adapter
    base, base_revision = split_source(recipe.world_models.base)
    all_episodes = EpisodeSubset(dataset.directory, EpisodeDataset(dataset.directory).get_episode_ids())
    (sampled_episodes,) = sample_subsets([all_episodes], _MAX_EPISODES_FOR_VERBS, recipe.seed)
    manifest = Manifest(
        fingerprint=dataset.metadata.fingerprint,
        kind="adapter",
        base=base,
        base_revision=base_revision,
        implanted=True,
        episodes=len(all_episodes.ids),
        verbs=list_verbs(sampled_episodes.load_episodes(recipe.transcript)),
    )
    with publish_artifact(directory) as staging_directory:
        manifest.save(WorldModelDirectory(staging_directory).manifest_file)
        for name in ADAPTER_FILES:
            shutil.copyfile(dataset.adapter / name, staging_directory / name)
        finalize(WorldModelDirectory(staging_directory))
    yield 1
