"""A language model with a KV cache per episode."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from wormi_ray.implanting.world_models.providers import LocalWorldModels
from wormi_ray.library.manifest import WorldModelDirectory
from wormi_ray.lm.kv_cache import KVCache
from wormi_ray.lm.limits import TokenLimits, split_padded
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.lm.prefill import Prefill, advance_prefills, recomputes_prefix
from wormi_ray.lm.scheduler import Call, RequestCoroutine
from wormi_ray.lm.sequences import TokenSequence, count_shared_prefix, select_last_states, split_states
from wormi_ray.lm.tokenizer import get_tokenizer
from wormi_ray.rollout.agent import DEFAULT_CACHED_EPISODE_COUNT
from wormi_ray.torch_utils.device import DeviceConfig


class CachedModelRunner:
    """Runs one model, with the adapter of `entry` if there is one, on the uncached tokens of episodes."""

    def __init__(
        self,
        runner: ModelRunner,
        max_cached_episodes: int = DEFAULT_CACHED_EPISODE_COUNT,
        entry: WorldModelDirectory | None = None,
    ) -> None:
        self.runner = runner
        self._adapter = entry.name if entry else None
        self.tokenizer = get_tokenizer(entry.manifest.base_source if entry else runner.source)
        self.cache = KVCache(max_cached_episodes)

    @classmethod
    def load_tuned(
        cls,
        entry: WorldModelDirectory,
        device_config: DeviceConfig,
        max_cached_episodes: int = DEFAULT_CACHED_EPISODE_COUNT,
    ) -> Self:
        """Load the fine-tuned model that is stored in `entry`."""
        runner = LocalWorldModels({entry.name: entry}, device_config).models[entry.name]
        return cls(runner, max_cached_episodes, entry)

    def run_prefill(
        self,
        cache_key: Hashable,
        tokens: Sequence[int],
        limits: TokenLimits,
        cached: TokenSequence | None = None,
    ) -> RequestCoroutine[tuple[TokenSequence, Tensor]]:
        """Return the sequence of `tokens`, and its last state [hidden_size] on the CPU.

        The sequence continues `cached`, or by default the one that is cached under `cache_key`.
        """
        self.runner.check_context_length(len(tokens))
        cached = self.cache.get(cache_key) if cached is None else cached
        start = 0 if cached is None else min(count_shared_prefix(cached.tokens, tokens), len(tokens) - 1)
        prefill = Prefill(tokens, cached, start, self._adapter, inputs=limits)
        sequence = yield from prefill.run(self._run_chunks)
        self.cache.put(cache_key, sequence)
        self.cache.evict(limits.cache_tokens)
        return sequence, prefill.output

    def run_branches(
        self, parent: TokenSequence, suffixes: Sequence[Sequence[int]], limits: TokenLimits
    ) -> RequestCoroutine[list[Tensor]]:
        """Return CPU states [tokens, hidden_size] for each of `suffixes` after `parent`. Caches nothing."""
        start = len(parent.tokens)
        leaves = [
            TokenSequence([*parent.tokens, *suffix], parent, start, self._adapter, is_leaf=True)
            for suffix in suffixes
        ]
        self.runner.check_context_length(max(len(leaf.tokens) for leaf in leaves))
        states: dict[TokenSequence, Tensor] = {}
        while pending := [leaf for leaf in leaves if leaf not in states]:
            outputs = yield Call(self._run_leaves, (pending, limits))
            states |= {
                leaf: output for leaf, output in zip(pending, outputs, strict=True) if output is not None
            }
        return [states[leaf] for leaf in leaves]

    def _run_chunks(self, prefills: list[Prefill]) -> list[Prefill]:
        def forward(sequences: list[TokenSequence], _: list[Prefill]) -> Sequence[Tensor]:
            return select_last_states(self.runner.run(sequences), sequences).cpu().unbind()

        return advance_prefills(self.runner, forward, prefills, prefills[0].inputs)

    def _run_leaves(
        self, requests: list[tuple[list[TokenSequence], TokenLimits]]
    ) -> list[list[Tensor | None]]:
        """Run the leaves that fit the limits, without chunking. The states of the others are None."""
        limits = requests[0][1]
        is_recomputed = recomputes_prefix(self.runner)
        leaves = [leaf for group, _ in requests for leaf in group]
        counts = limits.allocate_tokens([len(leaf.tokens) if is_recomputed else len(leaf) for leaf in leaves])
        # Copies, since a forward pass detaches sequences from their parents, and a failed batch is retried.
        pairs = [(leaf, replace(leaf)) for leaf, count in zip(leaves, counts, strict=True) if count]
        states: dict[TokenSequence, Tensor] = {}
        for batch in split_padded(
            pairs, lambda pair: (is_recomputed, len(pair[0].tokens)), limits.padded_tokens
        ):
            sequences = [copy for _, copy in batch]
            outputs = split_states(self.runner.run(sequences).cpu(), sequences)
            states.update(zip([leaf for leaf, _ in batch], outputs, strict=True))
        return [[states.get(leaf) for leaf in group] for group, _ in requests]
