"""The stage that adapts a copy of the composer to a few demonstrations, as the paper does."""

import random
from functools import partial

from wormi_ray.cluster.resources import ResourceAllocator
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.data.failures import list_demonstrations
from wormi_ray.implanting.composer.dataset import (
    ComposerSample,
    compute_reasoner_states,
    compute_world_states,
)
from wormi_ray.implanting.composer.metadata import METADATA_FILE
from wormi_ray.implanting.composer.model import Composer
from wormi_ray.implanting.composer.reptile import train_few_shot
from wormi_ray.implanting.composer.token_alignment import TokenAligner
from wormi_ray.implanting.config import ImplantingRecipe
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.pipeline.artifacts import compute_adaptation_fingerprint
from wormi_ray.implanting.retrieval import StepRetriever
from wormi_ray.implanting.world_models.providers import LocalWorldModels
from wormi_ray.library.retriever import PrototypeRetriever
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.storage.checksums import is_artifact_current, publish_artifact
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator, run_generator


def adapt_composer(
    run: RunDirectory, recipe: ImplantingRecipe, allocator: ResourceAllocator, device_config: DeviceConfig
) -> None:
    """Build the adapted composer of `run`, if `recipe.few_shot` is set and the stored one is outdated."""
    if recipe.few_shot and not is_artifact_current(
        run.few_shot_composer / METADATA_FILE, compute_adaptation_fingerprint(run, recipe)
    ):
        job = partial(_train_adapted_composer, run, recipe, device_config)
        run_tasks("Adapting the composer", recipe.few_shot.steps, [job], allocator.compute_task_resources(1))


def _train_adapted_composer(
    run: RunDirectory, recipe: ImplantingRecipe, device_config: DeviceConfig
) -> ProgressGenerator[None]:
    assert recipe.few_shot
    composer = Composer.load(run.composer).to(device_config.device)
    entries = run.get_world_models()
    metadata = composer.metadata
    transcript = recipe.transcript
    reasoner = ModelRunner(metadata.reasoner_source, device_config)
    provider = LocalWorldModels(entries, device_config)
    aligner = TokenAligner(get_tokenizer(metadata.reasoner_source), get_tokenizer(metadata.base_source))
    prototype_retriever = PrototypeRetriever.from_library(
        entries, recipe.retrieval, recipe.retrieval.embedder
    )
    retriever = StepRetriever(prototype_retriever, transcript, recipe.retrieval)
    dataset = EpisodeDataset(run.few_shot_episodes)
    samples = []
    for transitions in dataset.read_episodes(list_demonstrations(dataset)):
        episode = FormattedEpisode.from_episode(transitions, transcript)
        first_observation = transitions[0].observation
        retrieval = retriever.retrieve(first_observation, first_observation)
        world_states = {
            name: run_generator(
                compute_world_states(provider, name, [episode], aligner, metadata.world_layers)
            )[0]
            for name in retrieval.names
        }
        (reasoner_states,) = run_generator(
            compute_reasoner_states(reasoner, [episode], metadata.reasoner_layers[0])
        )
        samples.append((ComposerSample(episode, reasoner_states, world_states), retrieval))
    yield from train_few_shot(
        composer, reasoner, samples, recipe.few_shot.steps, recipe.few_shot.alpha, random.Random(recipe.seed)
    )
    metadata.fingerprint = compute_adaptation_fingerprint(run, recipe)
    with publish_artifact(run.few_shot_composer) as staging_directory:
        composer.save(staging_directory)
