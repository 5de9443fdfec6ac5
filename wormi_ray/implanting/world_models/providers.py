"""The hidden states of language world models, computed in this process or by an executor."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from wormi_ray.implanting.composer.token_alignment import AlignedPosition
from wormi_ray.library.executor import ModelExecutor
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.lm.kv_cache import KVCache
from wormi_ray.lm.limits import TokenLimits, split_padded
from wormi_ray.lm.lora import attach_adapters
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.prefill import recomputes_prefix
from wormi_ray.lm.sequences import TokenSequence, count_shared_prefix, split_states
from wormi_ray.lm.shared_layers import run_shared_layers
from wormi_ray.rollout.agent import DEFAULT_CACHED_EPISODE_COUNT
from wormi_ray.torch_utils.device import DeviceConfig
from wormi_ray.utils.errors import prefix_errors

_SHARED_LAYERS = object()
"""The name under which an episode's shared layers are cached."""


@dataclass(frozen=True)
class HiddenStateRequest:
    """A request for one world model's states at `positions` of one episode."""

    name: str | None
    """The world model, or None for the adapters' base model without an adapter."""
    tokens: Sequence[int]
    positions: Sequence[AlignedPosition]
    cache_key: Hashable = None
    """The episode's key in the KV cache. A wrong key costs time, and changes no result."""


class HiddenStateProvider(Protocol):
    """World models that process whole episodes."""

    def compute_hidden_states(
        self, requests: Sequence[HiddenStateRequest], layers: Sequence[int]
    ) -> list[Tensor]:
        """Return the output of `layers` for each of `requests`, [positions, layers, world_dim]."""
        ...


class ChunkedStateProvider(Protocol):
    """World models, local or remote, that process episodes in chunks of bounded size."""

    def compute_chunk(
        self,
        requests: Sequence[HiddenStateRequest],
        layers: Sequence[int],
        limits: TokenLimits,
        k: int,
        active_episodes: Collection[Hashable],
    ) -> list[Tensor]:
        """Advance `requests` within `limits`, and return states for zero or more leading positions of each.

        States are [positions, layers, world_dim]. A request needs a `cache_key`, and positions sorted by
        `prefix_length`. Repeated calls with the remaining positions complete every request. The caches are
        sized for `k` world models per episode, and `active_episodes` are the last to be evicted.
        """
        ...


class _ForwardPlan(NamedTuple):
    """The tokens of a request that one pass computes, and a side branch for each position with a suffix."""

    request: HiddenStateRequest
    positions: Sequence[AlignedPosition]
    sequence: TokenSequence
    branches: dict[AlignedPosition, TokenSequence]


class LocalWorldModels:
    """World models in this process. Adapters share a base model and a batch; full models run sequentially."""

    def __init__(
        self,
        entries: Mapping[str, WorldModelDirectory],
        device_config: DeviceConfig,
        max_cached_episodes: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> None:
        self.entries = entries
        self.models: dict[str | None, ModelRunner] = {}
        self.base: ModelRunner | None = None
        adapters = {
            name: entry.directory for name, entry in entries.items() if entry.manifest.kind == "adapter"
        }
        if adapters:
            self.base = ModelRunner(entries[next(iter(adapters))].manifest.base_source, device_config)
            self.models[None] = self.base
            self._shared_layer_count = attach_adapters(self.base, adapters)
        for name, entry in entries.items():
            self.models[name] = (
                self.base
                if self.base and name in adapters
                else ModelRunner(str(entry.directory), device_config)
            )
        self._cache = KVCache(max_cached_episodes)
        self._layers: Sequence[int] = ()

    @torch.inference_mode()
    def compute_hidden_states(
        self, requests: Sequence[HiddenStateRequest], layers: Sequence[int]
    ) -> list[Tensor]:
        """Implement `HiddenStateProvider.compute_hidden_states`, in one forward pass with no cache."""
        plans = [
            _build_plan(
                request,
                request.positions,
                None,
                0,
                max(position.prefix_length for position in request.positions),
            )
            for request in requests
        ]
        return self._run_plans(plans, layers, {})

    @torch.inference_mode()
    def compute_chunk(
        self,
        requests: Sequence[HiddenStateRequest],
        layers: Sequence[int],
        limits: TokenLimits,
        k: int,
        active_episodes: Collection[Hashable],
    ) -> list[Tensor]:
        """Implement `ChunkedStateProvider.compute_chunk`."""
        if layers != self._layers:  # the cache holds only the layers that the previous `layers` needed
            self._layers = layers
            self._cache.clear()
        for cache_key in active_episodes:
            self._cache.touch(cache_key)
        plans = self._plan_chunk(requests, limits)
        results = [torch.empty(0)] * len(requests)
        for indices in split_padded(
            list(plans), lambda index: self._get_padded_shape(plans[index]), limits.padded_tokens
        ):
            batch = [plans.pop(index) for index in indices]
            for index, states in zip(indices, self._run_with_cache(batch), strict=True):
                results[index] = states
        # An unfinished request is never evicted, so it completes with a cache of any size.
        pinned = {
            (request.cache_key, name)
            for request, states in zip(requests, results, strict=True)
            if len(states) < len(request.positions)
            for name in (request.name, _SHARED_LAYERS)
        }
        # An episode has one sequence per world model, one for the shared layers, and one for the base model.
        self._cache.evict(limits.cache_tokens * (k + 2), pinned)
        return results

    def _plan_chunk(
        self, requests: Sequence[HiddenStateRequest], limits: TokenLimits
    ) -> dict[int, _ForwardPlan]:
        """Return a plan for each of `requests` that fits in the next forward pass, by index."""
        starts = []
        pending_counts = []
        for request in requests:
            runner = self.models[request.name]
            end = request.positions[-1].prefix_length
            with prefix_errors("observations"):
                runner.check_context_length(end)
            starts.append(self._find_start(request))
            # A side branch copies the KV cache of all the tokens before it.
            copied_count = end * sum(bool(position.suffix) for position in request.positions)
            new_count = end if recomputes_prefix(runner) else end - starts[-1]
            pending_counts.append(new_count + copied_count * limits.chunk_tokens // limits.padded_tokens)
        plans = {}
        for index, count in enumerate(limits.allocate_tokens(pending_counts)):
            if count:
                request = requests[index]
                start = starts[index]
                end = request.positions[-1].prefix_length
                if not recomputes_prefix(self.models[request.name]):
                    end = min(end, start + count)
                positions, end = _take_positions(request.positions, end, max(limits.padded_tokens // end, 1))
                cached = self._cache.get(request.cache_key, request.name)
                plans[index] = _build_plan(request, positions, cached, start, max(end, start + 1))
        return plans

    def _find_start(self, request: HiddenStateRequest) -> int:
        """Return the index of the first token that is not cached, or whose state is requested."""
        shared_layer_count = self._count_shared_layers(self.models[request.name], self._layers)
        first_position = next(
            (position for position in request.positions if not position.suffix), request.positions[-1]
        )
        start = first_position.prefix_length - 1
        for name in (request.name, _SHARED_LAYERS) if shared_layer_count else (request.name,):
            cached = self._cache.get(request.cache_key, name)
            start = 0 if cached is None else min(start, count_shared_prefix(cached.tokens, request.tokens))
        return start

    def _count_shared_layers(self, runner: ModelRunner, layers: Sequence[int]) -> int:
        return min(self._shared_layer_count, min(layers) + 1) if runner is self.base else 0

    def _get_padded_shape(self, plan: _ForwardPlan) -> tuple[int, int]:
        """Return the number and the length of the whole sequences that `plan` pads or copies."""
        row_count = len(plan.branches)
        if recomputes_prefix(self.models[plan.request.name]):
            row_count += 1
        return row_count, len(plan.sequence.tokens)

    def _run_with_cache(self, plans: Sequence[_ForwardPlan]) -> list[Tensor]:
        """Run `plans` from the cached shared layers, and cache what they compute."""
        cached = {
            plan.request.cache_key: self._cache.get(plan.request.cache_key, _SHARED_LAYERS) for plan in plans
        }
        prefix_cache = {key: sequence for key, sequence in cached.items() if sequence is not None}
        results = self._run_plans(plans, self._layers, prefix_cache)
        for plan in plans:
            self._cache.put(plan.request.cache_key, plan.sequence, plan.request.name)
        for key, sequence in prefix_cache.items():
            self._cache.put(key, sequence, _SHARED_LAYERS)
        return results

    def _run_plans(
        self,
        plans: Sequence[_ForwardPlan],
        layers: Sequence[int],
        prefix_cache: dict[Hashable, TokenSequence],
    ) -> list[Tensor]:
        """Return the states at each plan's positions, and update the shared layers in `prefix_cache`."""
        batches: dict[ModelRunner, dict[TokenSequence, Hashable]] = defaultdict(dict)
        for request, _, parent, branches in plans:
            batches[self.models[request.name]] |= dict.fromkeys(
                [parent, *branches.values()], request.cache_key
            )
        states: dict[TokenSequence, Tensor] = {}
        for runner, key_by_sequence in batches.items():
            # Sorted, so that the rows of each adapter are contiguous.
            sequences = sorted(key_by_sequence, key=lambda sequence: sequence.adapter or "")
            cache_keys = [key_by_sequence[sequence] for sequence in sequences]
            layer_count = self._count_shared_layers(runner, layers)
            shared_output = run_shared_layers(runner, layer_count, sequences, cache_keys, prefix_cache)
            packed = runner.compute_hidden_states(sequences, layers, shared_output)
            states.update(zip(sequences, split_states(packed, sequences), strict=True))
        results = []
        for _, positions, parent, branches in plans:
            rows = [
                states[branches[position]][-1]
                if position.suffix
                else states[parent][position.prefix_length - 1 - parent.start]
                for position in positions
            ]
            results.append(torch.stack(rows) if rows else torch.empty(0))
        return results


def _take_positions(
    positions: Sequence[AlignedPosition], end: int, max_branches: int
) -> tuple[Sequence[AlignedPosition], int]:
    """Return the leading `positions` within `end` tokens and `max_branches`, and the adjusted `end`."""
    branch_count = 0
    for index, position in enumerate(positions):
        if position.suffix:
            branch_count += 1
        if position.prefix_length > end or branch_count > max_branches:
            return positions[:index], min(position.prefix_length, end)
    return positions, end


def _build_plan(
    request: HiddenStateRequest,
    positions: Sequence[AlignedPosition],
    cached: TokenSequence | None,
    start: int,
    end: int,
) -> _ForwardPlan:
    """Plan the tokens of `request` from `start` to `end`. `cached` holds those before `start`."""
    tokens = list(request.tokens[:end])
    parent = TokenSequence(tokens, cached, start, request.name)
    branches = {
        position: TokenSequence(
            [*tokens[: position.prefix_length], *position.suffix],
            parent,
            position.prefix_length,
            request.name,
        )
        for position in positions
        if position.suffix
    }
    return _ForwardPlan(request, positions, parent, branches)


class RemoteWorldModels:
    """World models behind an `executor`, which holds each as a separate `LocalWorldModels`."""

    def __init__(self, executor: ModelExecutor) -> None:
        self._executor = executor

    def compute_chunk(
        self,
        requests: Sequence[HiddenStateRequest],
        layers: Sequence[int],
        limits: TokenLimits,
        k: int,
        active_episodes: Collection[Hashable],
    ) -> list[Tensor]:
        """Implement `ChunkedStateProvider.compute_chunk`. `limits` apply to each world model separately."""
        requests_by_name: dict[Any, list[HiddenStateRequest]] = defaultdict(list)
        for request in requests:
            requests_by_name[request.name].append(request)
        results = self._executor.call_models(
            [
                (name, partial(_compute_chunk_as_numpy, group, layers, limits, active_episodes))
                for name, group in requests_by_name.items()
            ]
        )
        results_by_name = dict(zip(requests_by_name, map(iter, results), strict=True))
        return [torch.tensor(next(results_by_name[request.name])) for request in requests]


def _compute_chunk_as_numpy(
    requests: Sequence[HiddenStateRequest],
    layers: Sequence[int],
    limits: TokenLimits,
    active_episodes: Collection[Hashable],
    world_models: LocalWorldModels,
) -> list[Any]:
    results = world_models.compute_chunk(requests, layers, limits, 1, active_episodes)
    return [states.float().cpu().numpy() for states in results]
