"""Training and scoring of a world model on dynamics, affordance and behavior cloning (section 3.2)."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from heapq import nlargest
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers.pytorch_utils import Conv1D

from wormi_ray.implanting.config import TrainingConfig, WorldModelConfig
from wormi_ray.implanting.data.augmentation import EntitySubstitution
from wormi_ray.implanting.data.loader import MicroBatch, PrefetchLoader, sample_bucketed_batches
from wormi_ray.implanting.data.samples import (
    FormattedEpisode,
    TargetSpan,
    TokenBatch,
    flatten_targets,
    sample_affordance_query,
)
from wormi_ray.library.manifest import ObjectiveMetrics
from wormi_ray.lm.batch_layout import CachedLayerOutput
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.optimizer import MixedPrecisionAdamW, open_worker_threads
from wormi_ray.lm.sampled_softmax import VocabularySample, VocabularySampler
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import ProgressGenerator

_CHECKED_EPISODE_COUNT = 32


class WorldModelTrainer:
    """Trains an adapter or a full model, from the weights in `checkpoint` or else from the base model."""

    def __init__(
        self, config: WorldModelConfig, device_config: DeviceConfig, checkpoint: Path | None, seed: int
    ) -> None:
        torch.manual_seed(seed)
        self._rng = random.Random(seed)
        self._loss_weights = config.objectives.model_dump()
        self._tokenizer = get_tokenizer(config.base)
        if config.kind == "whole":
            self._runner = ModelRunner(str(checkpoint or config.base), device_config)
            self._trainable_model = self._runner.model.requires_grad_(True)
        else:
            self._runner = ModelRunner(config.base, device_config)
            self._trainable_model = _add_trainable_adapter(self._runner, config, checkpoint)
            for layer in self._runner.model.modules():
                if isinstance(layer, lora.Linear):
                    layer.forward = partial(_run_lora_layer, layer)  # type: ignore[method-assign]
        self._sampler = config.shortlist and VocabularySampler(
            self._runner.vocabulary_size, config.shortlist, seed
        )

    def fit(
        self, episodes: Sequence[FormattedEpisode], verbs: Sequence[str], schedule: TrainingConfig
    ) -> ProgressGenerator[list[dict[str, float]]]:
        """Train on `episodes` according to `schedule`, with affordance queries about `verbs`.

        Yields 1 per step, and returns each step's loss by objective.
        """
        step_count = schedule.get_step_count(len(episodes))
        # Check the longest episodes first, so that one beyond the context length fails before training.
        for episode in nlargest(_CHECKED_EPISODE_COUNT, episodes, FormattedEpisode.count_characters):
            self._runner.check_context_length(len(self._tokenizer.encode_segments(episode.segments)))
        optimizer = MixedPrecisionAdamW(
            self._trainable_model, step_count, schedule.learning_rate, schedule.up_rate, schedule.decay
        )
        batches = islice(sample_bucketed_batches(episodes, schedule.batch_size, self._rng), step_count)
        augment = EntitySubstitution(episodes, schedule.renaming, self._rng)
        thread_count = (
            min(torch.get_num_threads(), schedule.batch_size) if self._runner.device.type == "cpu" else 1
        )
        loss_history = []
        with open_worker_threads(thread_count) as pool:
            steps = (self._split_batch(list(map(augment, batch)), verbs, thread_count) for batch in batches)
            loader = PrefetchLoader(self._runner, pool, steps)
            if step_count * schedule.batch_size > 1.5 * len(episodes) and not schedule.renaming:
                loader.cache_episodes(episodes, self._tokenizer)
            for micro_batches in loader:
                if micro_batches:
                    loss_history.append(self._train_step(micro_batches, optimizer, pool, loader))
                yield 1
        return loss_history

    def _split_batch(
        self, episodes: Sequence[FormattedEpisode], verbs: Sequence[str], count: int
    ) -> list[TokenBatch]:
        """Split `episodes` into at most `count` batches of similar length, without zero-weight targets."""
        batches = [TokenBatch(self._tokenizer) for _ in range(count)]
        for episode in sorted(episodes, key=FormattedEpisode.count_characters, reverse=True):
            queries = self._sample_queries(episode, verbs, 1 if self._loss_weights["affordance"] else 0)
            min(batches, key=TokenBatch.count_rows).add_episode(episode, queries)
        for batch in batches:
            batch.target_spans = [span for span in batch.target_spans if self._loss_weights[span.objective]]
        return [batch for batch in batches if batch.target_spans]

    def _train_step(
        self,
        micro_batches: Sequence[MicroBatch],
        optimizer: MixedPrecisionAdamW,
        pool: Executor,
        loader: PrefetchLoader,
    ) -> dict[str, float]:
        spans = [span for batch, _ in micro_batches for span in batch.target_spans]
        total_weight = sum(self._get_token_weights(spans))
        token_ids = (token for batch, _ in micro_batches for token in batch.collect_token_ids())
        vocabulary_sample = (
            self._sampler.sample_tokens(token_ids, self._runner.device) if self._sampler else None
        )

        def compute_gradients(micro_batch: MicroBatch) -> tuple[Tensor, Sequence[Tensor], Tensor]:
            batch, frozen_output = micro_batch
            hidden, losses, _ = self._compute_token_losses(batch, frozen_output.result(), vocabulary_sample)
            weights = losses.new_tensor(self._get_token_weights(batch.target_spans))
            return losses, optimizer.compute_gradients(losses @ weights / total_weight), hidden.detach()

        results = pool.map(compute_gradients, micro_batches)
        loader.prefetch_steps()
        losses, gradients, hidden = zip(*results, strict=True)
        if self._sampler:
            self._sampler.update_probabilities(torch.cat(hidden), self._runner)
        optimizer.step(gradients)
        return {
            name: _compute_mean(group)
            for name, group in _group_by_objective(spans, torch.cat(losses)).items()
        }

    def _get_token_weights(self, spans: Sequence[TargetSpan]) -> list[float]:
        return [self._loss_weights[span.objective] for span in spans for _ in span.tokens]

    @torch.no_grad()
    def score(
        self, episodes: Sequence[FormattedEpisode], verbs: Sequence[str]
    ) -> dict[str, ObjectiveMetrics]:
        """Return each objective's metrics on `episodes`, with affordance queries about `verbs`.

        A target is an exact match if greedy decoding would produce all of its tokens.
        """
        spans = []
        losses = []
        matches = []
        for episode in episodes:
            batch = TokenBatch(self._tokenizer)
            batch.add_episode(episode, self._sample_queries(episode, verbs, 3))
            _, token_losses, is_correct = self._compute_token_losses(batch, None)
            spans += batch.target_spans
            losses.append(token_losses)
            matches.append(is_correct)
        if not spans:
            return {}
        losses_by_objective = _group_by_objective(spans, torch.cat(losses))
        metrics = {}
        for objective, span_matches in _group_by_objective(spans, torch.cat(matches)).items():
            target_counts = Counter(span.tokens for span in spans if span.objective == objective)
            metrics[objective] = ObjectiveMetrics(
                questions=len(span_matches),
                exact_match=sum(bool(match.all()) for match in span_matches) / len(span_matches),
                commonest_answer=max(target_counts.values()) / len(span_matches),
                loss=_compute_mean(losses_by_objective[objective]),
            )
        return metrics

    def save(self, directory: Path) -> None:
        """Write the adapter, or the full model, to `directory`."""
        self._trainable_model.save_pretrained(directory, save_embedding_layers=False)
        (directory / "README.md").unlink(missing_ok=True)  # PEFT's blank model card

    def _sample_queries(
        self, episode: FormattedEpisode, verbs: Sequence[str], count: int
    ) -> list[tuple[int, str]]:
        return [sample_affordance_query(episode, verbs, self._rng) for _ in range(count if verbs else 0)]

    def _compute_token_losses(
        self,
        batch: TokenBatch,
        frozen_output: CachedLayerOutput | None,
        vocabulary_sample: VocabularySample | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return, per target token, the state that predicts it, its loss, and whether it is the argmax."""
        rows, targets = flatten_targets(batch.target_spans, self._runner.device)
        hidden = self._runner.run(batch.sequences, cached_output=frozen_output)[rows]
        if vocabulary_sample:
            logits = (
                self._runner.compute_logits(hidden, vocabulary_sample.tokens) + vocabulary_sample.log_weights
            )
            targets = vocabulary_sample.token_to_column[targets]
        else:
            logits = self._runner.compute_logits(hidden)
        return hidden, cross_entropy(logits, targets, reduction="none"), logits.argmax(-1) == targets


def _compute_mean(losses: list[Tensor]) -> float:
    return round(torch.cat(losses).mean().item(), 4)


def _group_by_objective(spans: Sequence[TargetSpan], token_values: Tensor) -> dict[str, list[Tensor]]:
    groups = defaultdict(list)
    parts = token_values.detach().split([len(span.tokens) for span in spans])
    for span, part in zip(spans, parts, strict=True):
        groups[span.objective].append(part)
    return groups


def _run_lora_layer(layer: Any, inputs: Tensor) -> Tensor:
    """Compute PEFT's LoRA `layer`, without its separate passes over the output to scale and to add it."""
    base_output = layer.base_layer(inputs)
    low_rank = layer.lora_A.default(inputs) * layer.scaling["default"]
    output = base_output.flatten(end_dim=-2).addmm(
        low_rank.flatten(end_dim=-2), layer.lora_B.default.weight.T
    )
    return output.view_as(base_output)


def _add_trainable_adapter(runner: ModelRunner, config: WorldModelConfig, checkpoint: Path | None) -> Any:
    if checkpoint:
        with wrap_read_errors(checkpoint):
            return PeftModel.from_pretrained(
                runner.model, checkpoint, is_trainable=True, autocast_adapter_dtype=False
            ).eval()
    modules = set(runner.layers[-math.ceil(config.adapted_layers * len(runner.layers)) :].modules())
    mixers = [module for module in modules if hasattr(module, "conv1d")]
    modules -= {getattr(mixer, "out_proj", None) for mixer in mixers}  # PEFT rejects Mamba's `out_proj`
    modules -= {module for module in modules if hasattr(module, "top_k")}  # routers, which return tuples
    target_modules = {
        name: module
        for name, module in runner.model.named_modules()
        if module in modules and isinstance(module, torch.nn.Linear | Conv1D)
    }
    lora_config = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=2 * config.rank,
        target_modules=list(target_modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in target_modules.values()),
    )
    return get_peft_model(runner.model, lora_config, autocast_adapter_dtype=False).eval()
