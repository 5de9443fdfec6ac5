"""A run whose agent is a baseline, with the same episodes, trainer and step budget as the world models."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wormi_ray.config.hashing import compute_fingerprint
from wormi_ray.implanting.baselines.cached_runner import CachedModelRunner
from wormi_ray.implanting.baselines.prompts import METADATA_FILE, PromptBuilder, write_prompts
from wormi_ray.implanting.baselines.saycanpay import PayoffHead, SayCanPayAgent
from wormi_ray.implanting.baselines.single_model import SingleModelAgent
from wormi_ray.implanting.config import BaselineConfig
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.data.splits import sample_subsets, split_episodes
from wormi_ray.implanting.pipeline.artifacts import compute_domain_fingerprints
from wormi_ray.implanting.pipeline.method import ImplantingMethod
from wormi_ray.library.executor import ModelExecutor
from wormi_ray.library.manifest import MANIFEST_FILE, WorldModelDirectory
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.pipeline.datasets import WorldModelDataset
from wormi_ray.pipeline.fingerprints import load_episodes_fingerprint
from wormi_ray.rollout.agent import DEFAULT_CACHED_EPISODE_COUNT, Agent
from wormi_ray.storage.checksums import is_artifact_current, publish_artifact
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.torch_utils.training import load_weights, save_weights
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator

if TYPE_CHECKING:
    from wormi_ray.cluster.resources import ResourceAllocator

_METADATA_FILES = {
    "tuned": MANIFEST_FILE,
    "adapted": MANIFEST_FILE,
    "prompts": METADATA_FILE,
    "pay": "pay.json",
}
_MAX_PROMPT_EPISODES = 2000
_MAX_PAYOFF_EPISODES = 64


class BaselineMethod(ImplantingMethod):
    """Builds an implanting run, and then the baseline that replaces its composed agent."""

    @property
    def _config(self) -> BaselineConfig:
        assert self.recipe.baseline
        return self.recipe.baseline

    @property
    def _tuned_model(self) -> WorldModelDirectory:
        return WorldModelDirectory(self.run.baseline / ("adapted" if self.recipe.few_shot else "tuned"))

    def build_agent(self, allocator: ResourceAllocator, cache: Path) -> None:
        from wormi_ray.cluster.tasks import run_tasks
        from wormi_ray.implanting.pipeline.composer import build_composer

        run = self.run
        recipe = self.recipe
        device_config = self.get_device_config(allocator)
        outdated = self._find_outdated_artifacts()
        # The run must remain usable with the composed agent.
        build_composer(run, recipe, allocator, device_config, cache)
        builder = self._create_builder(allocator)
        domain_directories = [run.episodes / name for name in recipe.all_domains]
        if fingerprint := outdated.get("tuned"):
            training = recipe.world_models.training
            schedule = training.model_copy(update={"steps": training.steps * len(recipe.world_model_names)})
            builder.build_standalone_model(
                "the baseline",
                run.baseline / "tuned",
                fingerprint,
                schedule,
                domain_directories,
                builder.primer_directory,
            )
        if fingerprint := outdated.get("adapted"):
            builder.build_standalone_model(
                "it on the new domain",
                run.baseline / "adapted",
                fingerprint,
                recipe.world_models.implanting,
                [run.few_shot_episodes],
                run.baseline / "tuned",
            )

        def build_artifact(
            name: str,
            title: str,
            episodes: Sequence[FormattedEpisode],
            write: Callable[..., ProgressGenerator[None]],
        ) -> None:
            job = partial(
                _write_and_publish, run.baseline / name, partial(write, episodes, fingerprint=outdated[name])
            )
            run_tasks(title, len(episodes), [job], allocator.compute_task_resources(1))

        few_shot_episodes = (
            self._load_episodes([run.few_shot_episodes], _MAX_PROMPT_EPISODES) if recipe.few_shot else []
        )
        if "prompts" in outdated:
            episodes = few_shot_episodes + self._load_episodes(domain_directories, _MAX_PROMPT_EPISODES)
            write_index = partial(write_prompts, embedder_source=recipe.retrieval.embedder)
            build_artifact("prompts", "Indexing examples", episodes, write_index)
        if "pay" in outdated:
            # Like the composer, Pay trains on validation episodes where there are any.
            episodes = few_shot_episodes + self._load_episodes(
                domain_directories, _MAX_PAYOFF_EPISODES, prefer_validation=True
            )
            train_head = partial(
                _train_payoff_head,
                tuned_model=self._tuned_model,
                device_config=device_config,
                discount=self._config.discount,
                seed=recipe.seed,
            )
            build_artifact("pay", "Training Pay", episodes, train_head)

    def check_implantable(self, dataset: WorldModelDataset) -> None:
        raise BadInput(
            f"baseline.kind is {self._config.kind}, which has no library: add demonstrations with few_shot"
        )

    def load_agent(
        self,
        device_config: DeviceConfig,
        executor: ModelExecutor | None = None,
        episode_batch_size: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> Agent:
        if self._find_outdated_artifacts():
            raise self.run.create_unfinished_error()
        config = self._config
        transcript = self.recipe.transcript
        decoding = self.recipe.decoding
        load_tuned = partial(
            CachedModelRunner.load_tuned, self._tuned_model, device_config, episode_batch_size
        )
        if config.kind == "llm_ft":
            return SingleModelAgent(load_tuned(), None, transcript, decoding)
        model = CachedModelRunner(
            ModelRunner(self.recipe.composer.reasoner, device_config), episode_batch_size
        )
        prompt_builder = PromptBuilder(
            self.run.baseline / "prompts", 0 if config.kind == "zsp" else config.examples
        )
        if config.kind != "saycanpay":
            return SingleModelAgent(model, prompt_builder, transcript, decoding)
        payoff_head = PayoffHead(load_tuned())
        load_weights(payoff_head, self.run.baseline / "pay")
        return SayCanPayAgent(payoff_head, config.candidates, model, prompt_builder, transcript, decoding)

    def describe_protocol(self) -> dict[str, Any]:
        return super().describe_protocol() | {"baseline": self._config.kind}

    def list_agent_dependencies(self) -> list[Any]:
        return [
            self.recipe.decoding,
            self._config,
            self.recipe.composer.reasoner,
            self._compute_fingerprints(),
        ]

    def _compute_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each artifact that this baseline needs, by directory name."""
        recipe = self.recipe
        config = self._config
        episodes = [load_episodes_fingerprint(self.run.episodes / name) for name in recipe.all_domains]
        few_shot = recipe.few_shot and load_episodes_fingerprint(self.run.few_shot_episodes)
        tuned = compute_fingerprint(compute_domain_fingerprints(self.run, recipe), episodes)
        fingerprints = {}
        if config.is_tuned:
            fingerprints["tuned"] = tuned
        if config.is_tuned and few_shot:
            fingerprints["adapted"] = compute_fingerprint(tuned, few_shot, recipe.world_models.implanting)
        if config.kind != "llm_ft":
            fingerprints["prompts"] = compute_fingerprint(
                episodes, few_shot, recipe.retrieval.embedder, recipe.world_models.held_out
            )
        if config.kind == "saycanpay":
            fingerprints["pay"] = compute_fingerprint(
                tuned, few_shot, recipe.world_models.implanting, config.discount
            )
        return fingerprints

    def _find_outdated_artifacts(self) -> dict[str, str]:
        return {
            name: fingerprint
            for name, fingerprint in self._compute_fingerprints().items()
            if not is_artifact_current(self.run.baseline / name / _METADATA_FILES[name], fingerprint)
        }

    def _load_episodes(
        self, directories: Sequence[Path], max_count: int, prefer_validation: bool = False
    ) -> list[FormattedEpisode]:
        recipe = self.recipe
        transcript = recipe.transcript
        splits = [
            split_episodes(directory, recipe.world_models.held_out, recipe.seed) for directory in directories
        ]
        subsets = [
            validation if prefer_validation and validation.ids else training
            for training, validation in splits
        ]
        return [
            episode
            for subset in sample_subsets(subsets, max_count, recipe.seed)
            for episode in subset.load_episodes(transcript)
        ]


def _write_and_publish(
    directory: Path, write: Callable[..., ProgressGenerator[None]]
) -> ProgressGenerator[None]:
    with publish_artifact(directory) as staging_directory:
        yield from write(directory=staging_directory)


def _train_payoff_head(
    episodes: Sequence[FormattedEpisode],
    tuned_model: WorldModelDirectory,
    device_config: DeviceConfig,
    discount: float,
    seed: int,
    directory: Path,
    fingerprint: str,
) -> ProgressGenerator[None]:
    payoff_head = PayoffHead(CachedModelRunner.load_tuned(tuned_model, device_config))
    yield from payoff_head.fit(episodes, discount, random.Random(seed))
    VersionedMetadata(fingerprint=fingerprint).save(directory / _METADATA_FILES["pay"])
    save_weights(payoff_head, directory)
