"""Training of world models and of the composer."""

import random
from itertools import cycle

import pytest
import torch
from transformers import AutoModelForCausalLM

from wormi_ray.implanting.composer.reptile import train_reptile
from wormi_ray.implanting.config import ComposerConfig, TrainingConfig, WorldModelConfig
from wormi_ray.implanting.data.samples import FormattedEpisode
from wormi_ray.implanting.world_models.trainer import WorldModelTrainer
from wormi_ray.lm.sampled_softmax import VocabularySampler
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import run_generator

FP32 = DeviceConfig("cpu", "fp32")
EPISODE = FormattedEpisode(
    ["farm. fetch hay\n", "go barn\t", " you see hay\n"], [True], [{"go": ["barn", "coop"]}]
)
OBJECTIVES = ["behaviour", "dynamics", "affordance"]


def create_trainer(models, **config):
    return WorldModelTrainer(WorldModelConfig(base=models["base"], **config), FP32, None, 0)


def test_score_matches_transformers_loss(models):
    tokenizer = get_tokenizer(models["base"])
    tokens = torch.tensor([tokenizer.encode_segments(EPISODE.segments[:2])])
    prompt_length = len(tokenizer.encode_segments(EPISODE.segments[:1]))
    labels = tokens.clone()
    labels[0, :prompt_length] = -100
    expected = AutoModelForCausalLM.from_pretrained(models["base"])(tokens, labels=labels).loss.item()
    scores = create_trainer(models).score([EPISODE], ["go"])
    assert scores["behaviour"].loss == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("disabled_objective", OBJECTIVES)
def test_fit_learns_only_weighted_objectives(models, disabled_objective):
    trainer = create_trainer(models, kind="whole", objectives={disabled_objective: 0})
    run_generator(
        trainer.fit([EPISODE], ["go"], TrainingConfig(steps=40, learning_rate=3e-3, max_epochs=None))
    )
    matches = {name: score.exact_match for name, score in trainer.score([EPISODE], ["go"]).items()}
    assert matches == {name: float(name != disabled_objective) for name in OBJECTIVES}


def test_fit_is_independent_of_thread_count(models):
    episodes = [EPISODE, FormattedEpisode(["port. fetch rope\n", "go dock\t"], [True], [{"go": ["dock"]}])]
    schedule = TrainingConfig(steps=4, batch_size=4, learning_rate=0.01)
    loss_histories = []
    original_thread_count = torch.get_num_threads()
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        loss_histories.append(run_generator(create_trainer(models).fit(episodes, ["go"], schedule)))
        assert torch.get_num_threads() == thread_count
    torch.set_num_threads(original_thread_count)
    assert loss_histories[1] == [pytest.approx(losses, abs=1e-3) for losses in loss_histories[0]]


def test_fit_raises_when_loss_is_not_finite(models):
    trainer = create_trainer(models, kind="whole")
    with pytest.raises(BadInput, match="lower the learning rate"):
        run_generator(
            trainer.fit([EPISODE], ["go"], TrainingConfig(steps=8, learning_rate=1e30, batch_size=1))
        )


def test_reptile_interpolates_to_mean_adapted_parameters_by_beta(monkeypatch):
    """Under a constant gradient, each Adam step is exactly `-alpha * sign(gradient)`."""
    composer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(composer.weight)
    gradients = cycle(torch.tensor([[1.0, 2.0]] * 3 + [[5.0, -1.0]] * 3))
    calls = []

    def compute_loss(composer, _, samples, subset):
        calls.append((subset, samples))
        return composer(next(gradients)).sum()

    monkeypatch.setattr("wormi_ray.implanting.composer.reptile.compute_action_loss", compute_loss)
    config = ComposerConfig(meta_steps=1, subsets=2, inner_steps=3, alpha=0.1, beta=0.25, subset_sizes=[2])
    run_generator(train_reptile(composer, None, {name: [name] for name in "abcd"}, config, random.Random(0)))
    torch.testing.assert_close(composer.weight.detach(), 0.25 * torch.tensor([[-0.3, 0.0]]))
    assert all(len(subset) == 2 and set(samples) == set(subset) for subset, samples in calls)


def test_sampled_softmax_denominator_is_unbiased():
    logits = torch.randn(1000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    sampler = VocabularySampler(1000, 100, 0)
    targets = [7, 950]
    estimates = []
    for _ in range(500):
        sample = sampler.sample_tokens(targets, torch.device("cpu"))
        assert len(sample.tokens.unique()) == 100
        assert sample.tokens[sample.token_to_column[targets]].tolist() == targets
        estimates.append((logits[sample.tokens] + sample.log_weights).exp().sum())
    assert torch.stack(estimates).mean().item() == pytest.approx(logits.exp().sum().item(), rel=0.03)


def test_sampled_softmax_training_generalizes_to_full_vocabulary(models):
    trainer = create_trainer(models, kind="whole", shortlist=40)
    run_generator(
        trainer.fit([EPISODE], ["go"], TrainingConfig(steps=40, learning_rate=3e-3, max_epochs=None))
    )
    assert [score.exact_match for score in trainer.score([EPISODE], ["go"]).values()] == [1, 1, 1]
