"""Adapter training. The baseline has the same initialization, batches, objectives, optimizer and schedule."""

import random
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from peft import PeftModel
from peft.optimizers import create_loraplus_optimizer
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from benchmarks.speed.decision_peers import load_model
from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, check_agreement, time_call
from wormi_ray.implanting.config import PrimerTrainingConfig, TrainingConfig, WorldModelConfig
from wormi_ray.implanting.data.loader import sample_bucketed_batches
from wormi_ray.implanting.data.samples import FormattedEpisode, TokenBatch
from wormi_ray.implanting.data.splits import sample_subsets, split_episodes
from wormi_ray.implanting.world_models.trainer import WorldModelTrainer
from wormi_ray.lm.optimizer import BETAS
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.progress import run_generator

_SEED = 0
_LOSS_TOLERANCE = 0.06


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    run = RunDirectory(inputs.implanting_run)
    recipe = run.load_recipe()
    device_config = DeviceConfig("cpu", "fp32")
    # transformers' Trainer has no branching sequences, so neither trainer uses the affordance objective.
    objectives = recipe.world_models.objectives.model_copy(update={"affordance": 0})
    config = recipe.world_models.model_copy(update={"objectives": objectives})
    splits = [split_episodes(run.episodes / name, 3, _SEED) for name in recipe.domains]
    transcript = EnvironmentFactory(recipe.env.id).transcript
    held_out = [episode for _, subset in splits for episode in subset.load_episodes(transcript)]
    for episode_count, epoch_count in inputs.select_size([(16, 6), (128, 1)], [(4, 2)]):
        subsets = sample_subsets([subset for subset, _ in splits], episode_count, _SEED)
        episodes = [episode for subset in subsets for episode in subset.load_episodes(transcript)]
        schedule = PrimerTrainingConfig(steps=episode_count * epoch_count // 2)
        trainer = WorldModelTrainer(config, device_config, None, _SEED)
        directory = inputs.scratch_directory / str(episode_count)
        trainer.save(directory)
        seconds, _ = time_call(partial(run_generator, trainer.fit(episodes, [], schedule)))
        baseline_seconds = _train_baseline(config, device_config, directory, episodes, schedule)
        loss, baseline_loss = (
            fmean(score.loss for score in candidate.score(held_out, []).values())
            for candidate in (trainer, WorldModelTrainer(config, device_config, directory, _SEED))
        )
        check_agreement(
            abs(loss / baseline_loss - 1) < _LOSS_TOLERANCE,
            f"our loss is {loss}, and Trainer's {baseline_loss}",
        )
        workload = f"Training on {episode_count} episodes × {epoch_count}, to a validation loss of {loss:.3f}"
        yield BenchmarkResult(
            workload,
            f"transformers' Trainer with PEFT, to {baseline_loss:.3f}",
            seconds,
            baseline_seconds,
            min_speedup=2,
        )


def _train_baseline(
    config: WorldModelConfig,
    device_config: DeviceConfig,
    directory: Path,
    episodes: Sequence[FormattedEpisode],
    schedule: TrainingConfig,
) -> float:
    """Train the adapter in `directory` in place, and return the seconds. Batches are bucketed by length."""
    model = PeftModel.from_pretrained(load_model(config.base, device_config), directory, is_trainable=True)
    batches = islice(
        sample_bucketed_batches(episodes, schedule.batch_size, random.Random(_SEED)), schedule.steps
    )
    arguments = transformers.TrainingArguments(
        str(directory / "trainer"),
        per_device_train_batch_size=schedule.batch_size,
        train_sampling_strategy="sequential",
        max_steps=schedule.steps,
        warmup_steps=min(10, schedule.steps // 10),
        use_cpu=True,
        remove_unused_columns=False,
        label_names=["labels"],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    adam_arguments = {"lr": schedule.learning_rate, "betas": BETAS, "fused": True}
    trainer = transformers.Trainer(
        model,
        arguments,
        _collate,
        [_encode_example(config, episode) for batch in batches for episode in batch],
        compute_loss_func=_compute_weighted_loss,
        optimizers=(
            create_loraplus_optimizer(
                model, torch.optim.AdamW, loraplus_lr_ratio=schedule.up_rate, **adam_arguments
            ),
            None,
        ),
    )
    with redirect_stdout(None):
        seconds, _ = time_call(trainer.train)
    model.save_pretrained(directory, save_embedding_layers=False)
    return seconds


def _encode_example(config: WorldModelConfig, episode: FormattedEpisode) -> Tensor:
    """Return [token_count, 3]: each token, the next token, and the loss weight of predicting it."""
    batch = TokenBatch(get_tokenizer(config.base))
    batch.add_episode(episode)
    tokens = torch.tensor(batch.sequences[0].tokens)
    weights = torch.zeros(len(tokens))
    for span in batch.target_spans:
        weights[span.row : span.row + len(span.tokens)] = getattr(config.objectives, span.objective)
    return torch.stack([tokens, tokens.roll(-1), weights], dim=1)


def _collate(examples: list[Tensor]) -> dict[str, Any]:
    """Pad on the right, which needs no attention mask, and skip the logits before the first target."""
    rows = pad_sequence(examples, batch_first=True)
    first_target = int(rows[..., 2].any(0).nonzero()[0])
    logit_count = rows.shape[1] - first_target
    return {
        "input_ids": rows[..., 0].long(),
        "labels": rows[:, first_target:, 1:],
        "logits_to_keep": logit_count,
        "use_cache": False,
    }


def _compute_weighted_loss(outputs: Any, labels: Tensor, **_: Any) -> Tensor:
    targets, weights = labels.flatten(end_dim=1).T
    return (
        cross_entropy(outputs.logits.flatten(end_dim=1), targets.long(), reduction="none")
        @ weights
        / weights.sum()
    )
