"""The latent memory: encoded steps in time order, searched by Rollout, Replay-L2 or Replay-KL."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from pydantic import Field

from wormi_ray.data.actions import (
    Actions,
    conform_actions,
    get_action_columns,
    get_discrete_keys,
    stack_actions,
)
from wormi_ray.knn.faiss_backends import Float64Array
from wormi_ray.knn.index import KL, L2, IndexArray, KnnIndex, exceeds_exact_limit
from wormi_ray.knn.latents import FloatArray, Latents, compute_squared_l2
from wormi_ray.search.action_encoding import ActionEncoder
from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.storage.checksums import publish_artifact, verify_checksums
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.utils.errors import BadInput

METHODS = ("l2", "kl", "rollout")
METADATA_FILE = "memory.json"
_SIMILAR_ACTION_FRACTION = 0.1
"""A continuous action never recurs exactly, so it matches this fraction of rows: those of nearest action."""


class MemoryMetadata(VersionedMetadata):
    """The names of a saved memory's `.npy` files."""

    arrays: list[Annotated[str, Field(pattern=r"^[a-z]+$")]]


@dataclass(frozen=True)
class SearchResult:
    """The nearest rows of each query, nearest first."""

    rows: IndexArray  # [queries, k], padded with -1
    distances: Float64Array  # [queries, k], L2 or KL, padded with infinity


class Memory:
    """Encoded steps, one a row, with nearest-neighbor search.

    Row r + 1 is the successor of row r, unless r ends its episode. A search never returns such a row.
    """

    def __init__(self, arrays: dict[str, NDArray[Any]], on_gpu: bool = False) -> None:
        self.exact = False
        """Whether to search exhaustively even above 2^27 elements."""
        self._on_gpu = on_gpu
        self._indexes: LRUCache[tuple[bool, bool, Hashable], KnnIndex] = LRUCache(64)
        self._set_arrays(arrays)

    @classmethod
    def from_arrays(
        cls,
        mean: Any,
        std: Any = None,
        action: Any = None,
        episode: Any = None,
        reward: Any = None,
        intended: Any = None,
    ) -> Self:
        """Create a memory from arrays with one row for each step, in time order.

        `mean` and `std` are [rows, latent_dim], and `episode` and `reward` are [rows]. `action` is the
        executed action, and `intended` is the expert's action before noise, by default the same.
        """
        latents = Latents.from_arrays(mean, std)
        row_count = len(latents)
        episode_ids = np.zeros(row_count) if episode is None else np.asarray(episode)
        arrays: dict[str, Any] = {
            # Copied, so that the caller may change its arrays, unless they are memory-mapped.
            **{
                name: array if array is None or isinstance(array, np.memmap) else array.copy()
                for name, array in vars(latents).items()
            },
            "episode": episode_ids,
            "action": np.zeros(row_count, np.int64) if action is None else np.array(stack_actions(action)),
            "reward": np.zeros(row_count, np.float32) if reward is None else np.array(reward, np.float32),
        }
        arrays["intended"] = arrays["action"] if intended is None else np.array(stack_actions(intended))
        if not row_count:
            raise BadInput("mean has 0 rows, expected at least one row")
        for name, array in arrays.items():
            if array is not None and (
                array.shape[:1] != (row_count,) or (name in ("episode", "reward") and array.ndim > 1)
            ):
                raise BadInput(f"mean has {row_count} rows, but {name} has shape {array.shape}")
        for name in ("action", "intended", "reward"):
            if not all(
                np.isfinite(column).all() for column in get_action_columns(arrays[name], continuous=True)
            ):
                raise BadInput(f"{name} holds NaN or infinity, expected finite numbers")
        arrays["episode"] = np.concatenate([[0], np.cumsum(episode_ids[1:] != episode_ids[:-1])])
        if arrays["episode"][-1] + 1 != len(np.unique(episode_ids)):
            raise BadInput(
                "episode has interleaved ids: each episode's rows must be contiguous, in time order"
            )
        return cls({name: array for name, array in arrays.items() if array is not None})

    @classmethod
    def open(cls, directory: Path | str, on_gpu: bool = False) -> Self:
        """Memory-map the memory saved in `directory`. Only the indexes that searches need are held in RAM."""
        directory = Path(directory)
        with wrap_read_errors(directory):
            names = MemoryMetadata.load(directory / METADATA_FILE).arrays
            verify_checksums(directory)
            arrays = {name: np.asarray(np.load(directory / f"{name}.npy", mmap_mode="r")) for name in names}
            return cls(arrays, on_gpu)

    def save(self, directory: Path | str) -> None:
        """Write the arrays atomically to `directory`, which must be new, empty or a saved memory."""
        directory = Path(directory)
        if (
            directory.exists()
            and not (directory / METADATA_FILE).exists()
            and (directory.is_file() or any(directory.iterdir()))
        ):
            raise BadInput(f"{directory} holds something other than a memory: it has no {METADATA_FILE}")
        with publish_artifact(directory) as staging_path:
            MemoryMetadata(arrays=list(self.arrays)).save(staging_path / METADATA_FILE)
            for name, array in self.arrays.items():
                np.save(staging_path / f"{name}.npy", array)

    def extend(self, other: Memory) -> None:
        """Append the episodes of `other`. Existing rows keep their numbers, and indexes are updated."""
        if other.arrays.keys() != self.arrays.keys() or other.latent_dim != self.latent_dim:
            raise BadInput(
                f"the new rows have width {other.latent_dim} and arrays {sorted(other.arrays)}, "
                f"expected width {self.latent_dim} and arrays {sorted(self.arrays)}"
            )
        added = other.arrays | {"episode": other.episode + self.episode[-1] + 1}
        for name in ("action", "intended"):
            added[name] = conform_actions(added[name], self.action, len(other))
        first_new_row = len(self)
        self._set_arrays({name: np.concatenate([array, added[name]]) for name, array in self.arrays.items()})
        for (*_, action_key), index in self._indexes.items():
            rows = self._find_searchable_rows(action_key)
            index.add(self.latents, rows[rows >= first_new_row])

    def __len__(self) -> int:
        return len(self.latents)

    def nearest(
        self, mean: Any, std: Any = None, k: int = 5, method: str = "l2", action: Any = None
    ) -> IndexArray:
        """Return the `k` rows nearest to each query, `mean` and `std` [queries, latent_dim].

        The result is [queries, k], nearest first, padded with -1. `method` is "l2" (Replay-L2), "kl"
        (Replay-KL, by KL(stored ‖ query)) or "rollout" (Rollout: each episode's nearest row by L2).
        `action`, one for all queries or one for each, restricts the search to rows where it was executed.
        Above 2^27 elements the search is approximate, unless `exact` is set.
        """
        return self.search(Latents.from_arrays(mean, std), k, method, action).rows

    def search(self, queries: Latents, k: int, method: str = "l2", action: Any = None) -> SearchResult:
        """Search for `queries` by Rollout, Replay-L2 or Replay-KL as `nearest` does, with distances."""
        self._validate_query(queries, k, method)
        groups = self.episode if method == "rollout" else None
        count = min(k, len(self) if groups is None else int(groups[-1]) + 1)
        rows = np.full((len(queries), k), -1)
        distances = np.full((len(queries), k), np.inf)
        for index, batch in self._iter_indexes(len(queries), method, action):
            rows[batch, :count], distances[batch, :count] = index.search(
                self.latents, queries[batch], count, groups
            )
        return SearchResult(rows, distances if method == "kl" else np.sqrt(distances))

    def get_previous_rows(self, rows: IndexArray, lags: IndexArray) -> IndexArray:
        """Return the row `lags` steps before each of `rows`, [rows, lags], clipped at its episode's start."""
        return rows[:, None] - np.minimum(lags, self.steps_before[rows, None])

    def find_row_neighbors(self, rows: IndexArray, k: int) -> SearchResult:
        """Return the `k` nearest rows by L2 to each of the stored `rows`. Each row's result is cached."""
        if k not in self._neighbor_graphs:
            self._neighbor_graphs[k] = (
                SearchResult(np.zeros((len(self), k), np.int64), np.zeros((len(self), k))),
                np.zeros(len(self), bool),
            )
        graph, is_cached = self._neighbor_graphs[k]
        if len(uncached_rows := rows[~is_cached[rows]]):
            result = self.search(self.latents[uncached_rows], k)
            graph.rows[uncached_rows] = result.rows
            graph.distances[uncached_rows] = result.distances
            is_cached[uncached_rows] = True
        return SearchResult(graph.rows[rows], graph.distances[rows])

    def compute_returns(self, discount: float) -> FloatArray:
        """Compute each row's return to the end of its episode, with the factor `discount` a step."""
        from scipy.signal import lfilter

        if discount not in self._returns:
            episodes = np.split(self.arrays["reward"], np.flatnonzero(self.steps_left == 0)[:-1] + 1)
            returns = [lfilter([1], [1, -discount], rewards[::-1])[::-1] for rewards in episodes]
            self._returns[discount] = np.concatenate(returns)
        return self._returns[discount]

    @cached_property
    def mean_step_distance(self) -> float:
        """The mean L2 distance from a row to its successor: the unit of novelty and of motion thresholds."""
        rows = self._sample_rows()
        distances = np.sqrt(compute_squared_l2(self.latents[rows], self.latents[rows + 1]))
        return float(distances.mean()) if distances.any() else 1.0

    @cached_property
    def whitening_scales(self) -> FloatArray:
        """Factors [latent_dim] of std^-0.5, so that fine detail counts, scaled to a step distance near 1."""
        rows = self._sample_rows()
        mean = self.latents.mean
        std = mean[rows].std(0)
        scales = (std + std.max() / 1000 + 1e-30) ** -0.5
        rms_step_distance = np.linalg.norm((mean[rows + 1] - mean[rows]) * scales) / len(rows) ** 0.5
        return scales / (rms_step_distance or scales.max())

    @cached_property
    def action_encoder(self) -> ActionEncoder:
        return ActionEncoder(self.action)

    def _sample_rows(self) -> IndexArray:
        rows = self._find_searchable_rows(None)
        return rows[:: len(rows) // 2048 + 1]

    def _set_arrays(self, arrays: dict[str, NDArray[Any]]) -> None:
        self.arrays = arrays
        self.latents = Latents(arrays["mean"], arrays.get("std"))
        self.latent_dim = self.latents.mean.shape[1]
        self.action: Actions = arrays["action"]
        self.intended: Actions = arrays["intended"]
        self.episode: IndexArray = arrays["episode"]
        rows = np.arange(len(self))
        self.steps_left: IndexArray = np.searchsorted(self.episode, self.episode, side="right") - 1 - rows
        self.steps_before: IndexArray = rows - np.searchsorted(self.episode, self.episode)
        self._returns: dict[float, FloatArray] = {}
        self._neighbor_graphs: dict[int, tuple[SearchResult, NDArray[np.bool_]]] = {}
        for property_name in ("mean_step_distance", "whitening_scales", "action_encoder"):
            vars(self).pop(property_name, None)

    def _validate_query(self, queries: Latents, k: int, method: str) -> None:
        if method not in METHODS:
            raise BadInput(f"method is {method!r}, expected one of {', '.join(METHODS)}")
        if not isinstance(k, int | np.integer) or k < 1:
            raise BadInput(f"k must be a positive integer, not {k!r}")
        if queries.mean.shape[1] != self.latent_dim:
            raise BadInput(f"the query's mean has width {queries.mean.shape[1]}, expected {self.latent_dim}")
        if method == "kl" and (queries.std is None or self.latents.std is None):
            raise BadInput(
                f"method 'kl' needs a std, and the {'query' if queries.std is None else 'memory'} has none"
            )

    def _iter_indexes(
        self, query_count: int, method: str, action: Any
    ) -> Iterator[tuple[KnnIndex, IndexArray]]:
        """Yield each index to search, with the positions of the queries that use it."""
        if action is None:
            yield self._get_index(method, None), np.arange(query_count)
            return
        actions = conform_actions(action, self.action, query_count)
        queries_by_key = defaultdict(list)
        for query, action_key in enumerate(get_discrete_keys(actions)):
            queries_by_key[action_key].append(query)
        for action_key, queries in queries_by_key.items():
            if not get_action_columns(actions, continuous=True):
                yield self._get_index(method, action_key), np.array(queries)
                continue
            rows = self._find_searchable_rows(action_key)
            for query in queries:
                similar_rows = self._filter_by_continuous_action(rows, actions[[query]])
                yield self._build_index(method, similar_rows, exact=True), np.array([query])

    def _get_index(self, method: str, action_key: Hashable) -> KnnIndex:
        # Rollout needs a row from each of k episodes, which a few clusters may not contain.
        exact = self.exact or method == "rollout" or not exceeds_exact_limit(len(self), self.latent_dim)
        if (key := (method == "kl", exact, action_key)) not in self._indexes:
            self._indexes[key] = self._build_index(method, self._find_searchable_rows(action_key), exact)
        return self._indexes[key]

    def _build_index(self, method: str, rows: IndexArray, exact: bool) -> KnnIndex:
        return KnnIndex(KL if method == "kl" else L2, self.latents, rows, self._on_gpu, exact)

    def _find_searchable_rows(self, action_key: Any) -> IndexArray:
        """Return the rows with a successor and the discrete components `action_key`. None matches any."""
        is_match = self.steps_left > 0
        discrete_columns = get_action_columns(self.action, continuous=False)
        for column, value in zip(discrete_columns, action_key or (), strict=False):
            is_match &= column == value
        return np.flatnonzero(is_match)

    def _filter_by_continuous_action(self, rows: IndexArray, action: Actions) -> IndexArray:
        if not len(rows):
            return rows
        stored = np.stack(get_action_columns(self.action[rows], continuous=True), axis=1)
        query = np.stack(get_action_columns(action, continuous=True), axis=1)
        distances = compute_squared_l2(Latents(stored), Latents(query))
        return rows[distances <= np.quantile(distances, _SIMILAR_ACTION_FRACTION, method="higher")]
