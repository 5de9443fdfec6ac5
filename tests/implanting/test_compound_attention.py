"""Compound attention, compared with a direct implementation of equations 5 to 8."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from wormi_ray.implanting.composer.compound_attention import CompoundAttention

WORLD_DIM = 6
HIDDEN_SIZE = 8
HEAD_COUNT = 2


@pytest.fixture
def attention():
    torch.manual_seed(0)
    attention = CompoundAttention(WORLD_DIM, HIDDEN_SIZE, HEAD_COUNT, gain=1.0).double()
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    return attention.requires_grad_(False)


def sample_states(length, k):
    return torch.randn(length, HIDDEN_SIZE).double(), torch.randn(length, k, WORLD_DIM).double()


def apply_attention(attention, reasoner_states, world_states, mask=None):
    mask = torch.ones(world_states.shape[:2], dtype=torch.bool) if mask is None else mask
    keys, values, weights = attention.integrate_world_models(reasoner_states, world_states, mask)
    starts = torch.tensor([0])
    lengths = torch.tensor([len(reasoner_states)])
    return attention.align_with_reasoner(reasoner_states[None], keys[None], values[None], starts, lengths)[
        0
    ], weights


def compute_reference_output(attention, reasoner_states, world_states):
    parameters = {
        name.removesuffix(".weight"): value.numpy() for name, value in attention.state_dict().items()
    }

    def compute_rms(vector):
        return np.sqrt(np.mean(vector**2))

    keys = []
    values = []
    outputs = []
    for position, (state, model_states) in enumerate(
        zip(reasoner_states.numpy(), world_states.numpy(), strict=True)
    ):
        projected = np.array([parameters["projection"] @ (row / compute_rms(row)) for row in model_states])
        query = parameters["world_query"] @ state / compute_rms(state)
        weights = softmax([query @ parameters["world_key"] @ row / np.sqrt(HIDDEN_SIZE) for row in projected])
        keys.append(parameters["key"] @ projected.mean(0))
        values.append(parameters["value"] @ (weights @ projected))
        query = parameters["query"] @ state / compute_rms(state)
        head_outputs = []
        for head, columns in enumerate(np.split(np.arange(HIDDEN_SIZE), HEAD_COUNT)):
            recency = np.exp(parameters["log_recency"][head].item())
            logits = [
                query[columns] @ key[columns] / np.sqrt(len(columns)) - recency * (position - key_position)
                for key_position, key in enumerate(keys)
            ]
            head_outputs.append(softmax(logits) @ np.array(values)[:, columns])
        outputs.append(
            state
            + parameters["gain"] * compute_rms(state) * parameters["output"] @ np.concatenate(head_outputs)
        )
    return np.array(outputs)


@pytest.mark.parametrize("k", [1, 3, 6])
def test_attention_matches_equations(attention, k):
    reasoner_states, world_states = sample_states(7, k)
    expected = compute_reference_output(attention, reasoner_states, world_states)
    np.testing.assert_allclose(
        apply_attention(attention, reasoner_states, world_states)[0], expected, atol=1e-9
    )


def test_attention_is_causal(attention):
    reasoner_states, world_states = sample_states(7, 3)
    before, _ = apply_attention(attention, reasoner_states, world_states)
    reasoner_states[4:], world_states[4:] = sample_states(3, 3)
    after, _ = apply_attention(attention, reasoner_states, world_states)
    assert torch.equal(before[:4], after[:4]) and not torch.allclose(before[4], after[4])


def test_attention_is_invariant_to_world_model_order_and_padding(attention):
    reasoner_states, world_states = sample_states(5, 4)
    expected, weights = apply_attention(attention, reasoner_states, world_states[:, :3])
    mask = torch.tensor([True, False, True, True]).expand(5, 4)
    actual, padded_weights = apply_attention(attention, reasoner_states, world_states[:, [2, 3, 0, 1]], mask)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(padded_weights[:, [2, 3, 0]], weights)
    assert not padded_weights[:, 1].any()


def test_padded_batch_matches_single_episodes(attention):
    episodes = [sample_states(7, 2), sample_states(4, 2)]
    starts = [5, 1]
    new_states = torch.randn(2, 3, HIDDEN_SIZE).double()
    keys, values = torch.randn(2, 2, 7, HIDDEN_SIZE).double()
    for row, ((reasoner_states, world_states), start) in enumerate(zip(episodes, starts, strict=True)):
        length = len(reasoner_states)
        new_states[row, : length - start] = reasoner_states[start:]
        mask = torch.ones(length, 2, dtype=torch.bool)
        keys[row, :length], values[row, :length], _ = attention.integrate_world_models(
            reasoner_states, world_states, mask
        )
    actual = attention.align_with_reasoner(
        new_states, keys, values, torch.tensor(starts), torch.tensor([7, 4])
    )
    for row, (episode, start) in enumerate(zip(episodes, starts, strict=True)):
        expected = apply_attention(attention, *episode)[0][start:]
        torch.testing.assert_close(actual[row, : len(expected)], expected)
