"""k-center prototypes, Wasserstein distances and retrieval."""

from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from wormi_envs import Transcript
from wormi_ray.config.retrieval import RetrievalConfig
from wormi_ray.implanting.embedder import get_embedder
from wormi_ray.library.prototypes import Prototypes, compute_relaxed_wasserstein, compute_wasserstein
from wormi_ray.library.retriever import PrototypeRetriever


def sample_prototypes(rng, size=40):
    return Prototypes(
        rng.normal(rng.normal(size=3), size=(size, 3)).astype(np.float32), rng.integers(1, 9, size) * 1.0
    )


def make_1d_prototypes(points, mass):
    return Prototypes(np.array(points, np.float32)[:, None], np.array(mass, float))


@pytest.mark.parametrize("seed", range(5))
def test_wasserstein_equals_optimal_assignment_of_unit_masses(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        Prototypes(sample_prototypes(rng, 6).points, rng.multinomial(24, [1 / 6] * 6) + 1.0) for _ in range(2)
    )
    cost = cdist(
        *(prototypes.points.repeat(prototypes.mass.astype(int), axis=0) for prototypes in (first, second))
    )
    assert compute_wasserstein(first, second) == pytest.approx(cost[linear_sum_assignment(cost)].mean())


@pytest.mark.parametrize("seed", range(5))
def test_k_center_radius_is_within_twice_the_optimum(seed):
    embeddings = sample_prototypes(np.random.default_rng(seed), 12)
    prototypes = embeddings.reduce_k_center(3)
    distances = cdist(embeddings.points, prototypes.points)
    optimal_radius = min(
        cdist(embeddings.points, centers).min(1).max() for centers in combinations(embeddings.points, 3)
    )
    assert (
        prototypes.radius == pytest.approx(distances.min(1).max()) and prototypes.radius <= 2 * optimal_radius
    )
    assert prototypes.mass.tolist() == np.bincount(distances.argmin(1), embeddings.mass).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_equation_4_holds_with_mass_weights_when_sharded(seed):
    rng = np.random.default_rng(seed)
    datasets = [[sample_prototypes(rng) for _ in range(3)] for _ in range(2)]
    merged = [Prototypes.merge(shards) for shards in datasets]
    reduced = [
        Prototypes.merge([shard.reduce_k_center(25) for shard in shards]).reduce_k_center(15)
        for shards in datasets
    ]
    assert all(
        compute_wasserstein(original, summary) <= summary.radius
        for original, summary in zip(merged, reduced, strict=True)
    )
    assert abs(compute_wasserstein(*reduced) - compute_wasserstein(*merged)) <= 2 * max(
        prototypes.radius for prototypes in reduced
    )


def test_equation_4_can_fail_with_uniform_weights():
    with_outlier = make_1d_prototypes([0, 0.1, 10], [500, 499, 1])
    without_outlier = make_1d_prototypes([0, 0.1, 0.2], [500, 499, 1])
    first = with_outlier.reduce_k_center(2)
    second = without_outlier.reduce_k_center(2)
    bound = compute_wasserstein(with_outlier, without_outlier) + 2 * max(first.radius, second.radius)
    assert (
        compute_wasserstein(first, second)
        <= bound
        < compute_wasserstein(first.with_uniform_mass(), second.with_uniform_mass())
    )


def test_k_center_creates_no_empty_cluster_when_points_are_duplicated():
    assert make_1d_prototypes([1, 1, 1, 2], [1, 1, 1, 1]).reduce_k_center(3).mass.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("weighting", "expected"), [("mass", {"a": 0.1, "b": 2}), ("uniform", {"b": 2, "c": 3})]
)
def test_retrieval_ranks_by_distance_under_either_weighting(weighting, expected):
    library = {
        "c": make_1d_prototypes([3], [1]),
        "b": make_1d_prototypes([2], [1]),
        "a": make_1d_prototypes([0, 10], [99, 1]),
    }
    nearest = PrototypeRetriever(library, RetrievalConfig(k=2, weighting=weighting)).find_nearest(
        make_1d_prototypes([0], [1])
    )
    assert list(nearest) == list(expected) and nearest == pytest.approx(expected)


@pytest.mark.parametrize("weighting", ["mass", "uniform", "free"])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1000, 1), (0, 1e-6)])
def test_pruned_retrieval_equals_brute_force(weighting, offset, scale):
    """World models share points, and some are duplicates. A large offset causes float32 cancellation."""
    rng = np.random.default_rng(0)
    points = (offset + scale * rng.normal(size=(30, 8))).astype(np.float32)

    def sample_subset(max_size):
        size = rng.integers(1, max_size)
        return Prototypes(rng.choice(points, size, replace=False), rng.integers(1, 9, size) * 1.0)

    library = {f"{index:02}": sample_subset(12) for index in range(60)}
    library |= {f"{name}-twin": library[name] for name in list(library)[::3]}
    retriever = PrototypeRetriever(library, RetrievalConfig(k=4, weighting=weighting))
    compute_distance = {
        "mass": compute_wasserstein,
        "uniform": lambda model_prototypes, query: compute_wasserstein(
            model_prototypes.with_uniform_mass(), query.with_uniform_mass()
        ),
        "free": compute_relaxed_wasserstein,
    }[weighting]
    for query in [sample_subset(6) for _ in range(8)] + [library["03"]]:
        exclude = list(rng.choice(list(library), 5))
        ranked = sorted(
            (compute_distance(model_prototypes, query), name)
            for name, model_prototypes in library.items()
            if name not in exclude
        )
        assert list(retriever.find_nearest(query, exclude).items()) == [
            (name, distance) for distance, name in ranked[:4]
        ]


def test_relaxed_wasserstein_is_the_minimum_over_weightings():
    library = make_1d_prototypes([0, 4, 9], [1, 1, 1])
    query = make_1d_prototypes([1, 3, 5], [2, 1, 1])
    assert compute_relaxed_wasserstein(library, query) == pytest.approx(
        compute_wasserstein(make_1d_prototypes([0, 4], [1, 1]), query)
    )
    assert compute_relaxed_wasserstein(library, query) < compute_wasserstein(library, query)


def test_embed_state_weights_instruction_independently_of_object_count(models):
    class InstructionTranscript(Transcript):
        instruction = staticmethod(lambda observation: "Heat it" if observation.startswith("box") else "")

    embedder = get_embedder(models["embedder"])
    state = embedder.embed_state(InstructionTranscript, "box, hay, egg", "rope, fish", instruction_share=0.6)
    assert sorted(state.weights) == pytest.approx([0.08] * 5 + [0.3] * 2)
