"""`Memory`: Rollout, Replay-L2 and Replay-KL against a float64 brute-force search."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from wormi_ray import BadInput
from wormi_ray.knn import index
from wormi_ray.knn.faiss_backends import FlatBackend, QuantizedBackend
from wormi_ray.search import Memory

ROW_COUNT = 1200
LATENT_DIM = 16
EPISODE_LENGTH = 100


def make_arrays(seed=0, sigma=0.5, offset=0.0, spread=1.0):
    rng = np.random.default_rng(seed)
    return {
        "mean": (offset + spread * rng.normal(size=(ROW_COUNT, LATENT_DIM))).astype(np.float32),
        "std": (sigma * rng.lognormal(size=(ROW_COUNT, LATENT_DIM))).astype(np.float32),
        "action": rng.integers(4, size=ROW_COUNT),
        "episode": np.arange(ROW_COUNT) // EPISODE_LENGTH,
    }


def search_brute_force(stored, mean, std, k, method, allowed=True):
    to_float64 = lambda values: torch.tensor(values, dtype=torch.float64)  # noqa: E731
    if method == "kl":
        distributions = Normal(to_float64(stored["mean"]), to_float64(stored["std"]))
        distances = kl_divergence(distributions, Normal(to_float64(mean), to_float64(std))).sum(1).numpy()
    else:
        distances = (to_float64(stored["mean"]) - to_float64(mean)).square().sum(1).numpy()
    episode = stored["episode"]
    usable = np.append(episode[1:] == episode[:-1], False) & allowed
    nearest = [row for row in np.argsort(distances, kind="stable") if usable[row]]
    if method == "rollout":
        nearest = sorted({episode[row]: row for row in reversed(nearest)}.values(), key=nearest.index)
    return (nearest + [-1] * k)[:k]


@pytest.mark.parametrize("conditioned", [False, True])
@pytest.mark.parametrize("method", ["l2", "kl", "rollout"])
@pytest.mark.parametrize("scale", [{}, {"sigma": 1e-7}, {"sigma": 1e-4, "offset": 300, "spread": 1e-2}])
def test_search_matches_brute_force_in_any_batch(method, conditioned, scale):
    stored = make_arrays(**scale)
    query_arrays = {name: array[:25] for name, array in make_arrays(1, **scale).items()}
    memory = Memory.from_arrays(**stored)
    actions = query_arrays["action"] if conditioned else [None] * 25
    rows = memory.nearest(
        query_arrays["mean"], query_arrays["std"], 5, method, actions if conditioned else None
    )
    for actual_rows, mean, std, action in zip(
        rows.tolist(), query_arrays["mean"], query_arrays["std"], actions, strict=True
    ):
        assert actual_rows == search_brute_force(
            stored, mean, std, 5, method, action is None or stored["action"] == action
        )
        assert [actual_rows] == memory.nearest(mean, std, 5, method, action).tolist()


@pytest.mark.parametrize("method", ["l2", "kl"])
def test_search_is_exact_when_float32_cannot_rank(method):
    stored = make_arrays(sigma=1e-5, spread=1e-3)
    stored["mean"] += (
        np.random.default_rng(2).normal(scale=50, size=(8, LATENT_DIM)).repeat(150, 0).astype(np.float32)
    )
    mean = stored["mean"][::97] + np.float32(1e-3)
    std = stored["std"][::97]
    expected = [search_brute_force(stored, *query, 4, method) for query in zip(mean, std, strict=True)]
    assert Memory.from_arrays(**stored).nearest(mean, std, 4, method).tolist() == expected


@pytest.mark.parametrize("method", ["l2", "kl", "rollout"])
@pytest.mark.parametrize("scale", [{}, {"sigma": 1e-7}, {"sigma": 1e-4, "offset": 300, "spread": 1e-2}])
def test_single_query_search_is_exact_when_quantized(method, scale, monkeypatch):
    monkeypatch.setattr(index, "MAX_CACHE_RESIDENT_ELEMENTS", 0)
    calls = []
    original_search = QuantizedBackend.search
    monkeypatch.setattr(QuantizedBackend, "search", lambda *args: calls.append(1) or original_search(*args))
    stored = make_arrays(**scale)
    query_arrays = make_arrays(1, **scale)
    stored["mean"][7, 3] += 200 * stored["mean"].std()  # so that the quantization step is coarse
    first_part, second_part = (
        {name: array[part] for name, array in stored.items()} for part in np.s_[:600, 600:]
    )
    memory = Memory.from_arrays(**first_part)
    for contents in (first_part, stored):
        for query in zip(query_arrays["mean"][:30], query_arrays["std"][:30], strict=True):
            assert memory.nearest(*query, 5, method).tolist() == [
                search_brute_force(contents, *query, 5, method)
            ]
        memory.extend(Memory.from_arrays(**second_part))
    assert len(calls) == 2 * 14


def test_quantized_backend_respects_error_bound():
    rng = np.random.default_rng(0)
    stored = rng.standard_t(3, (2000, 37)) * rng.lognormal(0, 3, 37) + 5
    queries = rng.normal(size=(50, 37))
    stored[:, 4] = 2
    flat = FlatBackend(37, False)
    flat.add(stored, None)
    quantized = QuantizedBackend(flat)
    scores, rows = quantized.search(queries, 2000)
    errors = np.abs(scores - np.take_along_axis(queries @ stored.T, rows, 1)).max(1)
    error_bound = quantized.compute_error_bound(queries)
    assert (2 * errors <= error_bound).all() and (20 * errors > error_bound).all()


@pytest.mark.parametrize("method", ["l2", "kl"])
@pytest.mark.parametrize("dimensions", [3, LATENT_DIM])
def test_search_is_approximate_above_limit_unless_exact_is_set(method, dimensions, monkeypatch):
    monkeypatch.setattr(index, "MAX_EXACT_ELEMENTS", 1000)
    rng = np.random.default_rng(0)
    mean = rng.normal(size=(20_500, dimensions)) @ rng.normal(size=(dimensions, LATENT_DIM))
    std = rng.lognormal(-3, 0.2, mean.shape)
    memory = Memory.from_arrays(mean[:15_000], std[:15_000])
    queries = (mean[20_000:], std[20_000:], 10, method)
    memory.nearest(*queries)
    memory.extend(Memory.from_arrays(mean[15_000:20_000], std[15_000:20_000]))
    large_k_queries = (mean[20_000:20_050], std[20_000:20_050], 300, method)
    actual_rows = memory.nearest(*queries)
    large_k_rows = memory.nearest(*large_k_queries)
    memory.exact = True
    assert (large_k_rows[:, :, None] == memory.nearest(*large_k_queries)[:, None]).any(2).mean() > 0.95
    stored = {"mean": mean[:20_000], "std": std[:20_000], "episode": np.arange(20_000) // 15_000}
    exact_rows = memory.nearest(*queries)
    assert exact_rows[0].tolist() == search_brute_force(stored, mean[20_000], std[20_000], 10, method)
    assert 0.95 < (actual_rows[:, :, None] == exact_rows[:, None]).any(2).mean() < 1


def test_search_returns_earliest_duplicates_with_successors():
    memory = Memory.from_arrays(np.ones((300, 2)), episode=np.arange(300) // 3)
    assert memory.nearest([1, 1], k=5).tolist() == [[0, 1, 3, 4, 6]]


def test_search_pads_rows_when_matches_are_too_few():
    memory = Memory.from_arrays([[0], [1], [2], [3]], action=[0, 1, 0, 7], episode=["a"] * 4)
    assert memory.nearest([[3]] * 3, k=3, action=[0, 1, 7]).tolist() == [[2, 0, -1], [1, -1, -1], [-1] * 3]
    assert memory.nearest([3], k=2, method="rollout").tolist() == [[2, -1]]
    assert memory.nearest(np.empty((0, 1))).shape == (0, 5)


def test_search_filters_by_discrete_and_continuous_action_components():
    stored = make_arrays()
    rng = np.random.default_rng(3)
    action = {"place": rng.choice(["none", "dirt"], ROW_COUNT), "camera": rng.normal(size=(ROW_COUNT, 2))}
    memory = Memory.from_arrays(**stored | {"action": action})
    allowed = (action["place"] == "dirt") & (np.arange(ROW_COUNT) % EPISODE_LENGTH < EPISODE_LENGTH - 1)
    distances = np.linalg.norm(action["camera"] - [1, 0], axis=1)
    allowed &= distances <= np.sort(distances[allowed])[int(np.ceil((allowed.sum() - 1) / 10))]
    actual_rows = memory.nearest(stored["mean"][5], action={"place": "dirt", "camera": [1, 0]})
    assert actual_rows.tolist() == [search_brute_force(stored, stored["mean"][5], None, 5, "l2", allowed)]


def test_memory_extends_when_memory_mapped(tmp_path):
    stored = make_arrays()
    query_arrays = make_arrays(1)
    first_part, second_part = (
        Memory.from_arrays(**{name: array[part] for name, array in stored.items()})
        for part in np.s_[:500, 500:]
    )
    first_part.save(tmp_path / "memory")
    memory = Memory.open(tmp_path / "memory")
    assert isinstance(memory.latents.mean.base, np.memmap)
    query = (query_arrays["mean"][:9], query_arrays["std"][:9], 5, "kl", query_arrays["action"][:9])
    assert memory.nearest(*query).max() < 500
    memory.extend(second_part)
    assert memory.nearest(*query).tolist() == Memory.from_arrays(**stored).nearest(*query).tolist()


def test_returns_stop_at_episode_end():
    memory = Memory.from_arrays(np.eye(5), episode=[4, 4, 4, 2, 2], reward=[1, 0, 4, 8, 2])
    assert memory.compute_returns(0.5).tolist() == [2, 2, 4, 9, 2]


@pytest.mark.parametrize(
    ("stored", "query", "pattern"),
    [
        ({"mean": [[0, 0], [0, np.nan]]}, {}, "NaN.*row 1"),
        ({"std": [[1, 1], [1, 0]]}, {}, "std must be at least"),
        ({"episode": [0]}, {}, "2 rows, but episode"),
        ({"mean": np.eye(3), "episode": [0, 1, 0]}, {}, "contiguous"),
        ({"action": [0.5, np.inf]}, {}, "action holds NaN"),
        ({}, {"mean": [np.nan, 0]}, "NaN"),
        ({}, {"mean": [0, 0, 0]}, "width 3, expected 2"),
        ({}, {"method": "kl", "std": [1, 1]}, "the memory has none"),
        ({}, {"method": "L1"}, "l2, kl, rollout"),
        ({}, {"k": 0}, "k must be"),
        ({}, {"action": 0.5}, "whole number"),
        ({}, {"action": [0, 1]}, "expected one action"),
        ({"action": {"jump": [0, 1]}}, {"action": 1}, "dict of jump"),
    ],
)
def test_memory_rejects_invalid_input(stored, query, pattern):
    with pytest.raises(BadInput, match=pattern):
        Memory.from_arrays(**{"mean": np.eye(2)} | stored).nearest(**{"mean": [0, 0]} | query)
