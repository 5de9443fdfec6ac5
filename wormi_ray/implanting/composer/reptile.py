"""Meta-learning the composer over subsets of the library (section 3.4, algorithm 1)."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from wormi_ray.implanting.composer.dataset import ComposerSample
from wormi_ray.implanting.composer.model import Composer
from wormi_ray.implanting.config import ComposerConfig
from wormi_ray.implanting.data.loader import cycle_shuffled
from wormi_ray.implanting.data.samples import TokenBatch, flatten_targets
from wormi_ray.implanting.retrieval import RetrievalResult
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.torch_utils.training import step_optimizer
from wormi_ray.utils.progress import ProgressGenerator


def compute_action_loss(
    composer: Composer,
    reasoner: ModelRunner,
    samples: Sequence[ComposerSample],
    subset: Sequence[str],
    priors: Sequence[float] = (1.0,),
) -> Tensor:
    """Return equation 9 on `samples`, averaged over command tokens, with the world models in `subset`.

    `priors` has one value per world model, or one for all.
    """
    batch = TokenBatch(get_tokenizer(reasoner.source))
    for sample in samples:
        batch.add_episode(sample.episode)
    commands = [span for span in batch.target_spans if span.objective == "behaviour"]
    rows, targets = flatten_targets(commands, reasoner.device)
    world_states = torch.cat(
        [torch.stack([sample.world_states[name] for name in subset], dim=1) for sample in samples]
    )
    prior = torch.tensor(priors, device=reasoner.device).expand(world_states.shape[:2])
    reasoner_states = torch.cat([sample.reasoner_states for sample in samples]).to(reasoner.device)
    hidden, _ = composer(reasoner, batch.sequences, world_states.to(reasoner.device), prior, reasoner_states)
    return cross_entropy(reasoner.compute_logits(hidden[rows]), targets, reduction="sum") / max(
        len(targets), 1
    )


def train_reptile(
    composer: Composer,
    reasoner: ModelRunner,
    datasets: Mapping[str, Sequence[ComposerSample]],
    config: ComposerConfig,
    rng: random.Random,
) -> ProgressGenerator[list[float]]:
    """Train `composer` by Reptile (algorithm 1, lines 6 to 16) on `datasets`, keyed by world model name.

    Yields 1 per inner step, and returns the mean inner-loop loss of each meta step.
    """
    theta = parameters_to_vector(composer.parameters()).detach()
    loss_history = []
    for meta_step in range(config.meta_steps):
        adapted_thetas = []
        losses = []
        for _ in range(config.subsets):
            subset, samples = _sample_subset(datasets, config, rng)
            vector_to_parameters(theta.clone(), composer.parameters())
            optimizer = torch.optim.Adam(
                composer.parameters(), _compute_learning_rate(config, meta_step), fused=True
            )
            for _ in range(config.inner_steps):
                loss = compute_action_loss(
                    composer, reasoner, list(islice(samples, config.batch_size)), subset
                )
                step_optimizer(optimizer, loss)
                losses.append(loss.item())
                yield 1
            adapted_thetas.append(parameters_to_vector(composer.parameters()).detach())
        theta = theta + config.beta * (torch.stack(adapted_thetas).mean(0) - theta)
        loss_history.append(round(fmean(losses), 4))
    vector_to_parameters(theta, composer.parameters())
    return loss_history


def train_jointly(
    composer: Composer,
    reasoner: ModelRunner,
    datasets: Mapping[str, Sequence[ComposerSample]],
    config: ComposerConfig,
    rng: random.Random,
) -> ProgressGenerator[list[float]]:
    """Train for the same steps as `train_reptile`, but with one optimizer and a new subset at each step."""
    optimizer = torch.optim.Adam(composer.parameters(), fused=True)
    loss_history = []
    for meta_step in range(config.meta_steps):
        optimizer.param_groups[0]["lr"] = _compute_learning_rate(config, meta_step)
        losses = []
        for _ in range(config.subsets * config.inner_steps):
            subset, samples = _sample_subset(datasets, config, rng)
            loss = compute_action_loss(composer, reasoner, list(islice(samples, config.batch_size)), subset)
            step_optimizer(optimizer, loss)
            losses.append(loss.item())
            yield 1
        loss_history.append(round(fmean(losses), 4))
    return loss_history


def train_few_shot(
    composer: Composer,
    reasoner: ModelRunner,
    samples: Sequence[tuple[ComposerSample, RetrievalResult]],
    step_count: int,
    learning_rate: float,
    rng: random.Random,
) -> ProgressGenerator[None]:
    """Run one inner loop on `samples` of a new domain, each with the world models retrieved for it.

    This is the paper's few-shot learning. Yields 1 per step.
    """
    optimizer = torch.optim.Adam(composer.parameters(), learning_rate, fused=True)
    for sample, retrieval in islice(cycle_shuffled(samples, rng), step_count):
        loss = compute_action_loss(composer, reasoner, [sample], retrieval.names, retrieval.priors)
        step_optimizer(optimizer, loss)
        yield 1


def _compute_learning_rate(config: ComposerConfig, meta_step: int) -> float:
    return config.alpha * (1 + math.cos(math.pi * meta_step / config.meta_steps)) / 2


def _sample_subset(
    datasets: Mapping[str, Sequence[ComposerSample]], config: ComposerConfig, rng: random.Random
) -> tuple[list[str], Iterator[ComposerSample]]:
    subset = rng.sample(sorted(datasets), min(rng.choice(config.subset_sizes), len(datasets)))
    return subset, cycle_shuffled([sample for name in subset for sample in datasets[name]], rng)
