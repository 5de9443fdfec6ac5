"""The KV caches of recent episodes, bounded by their episodes and by their tokens."""

from collections import OrderedDict
from collections.abc import Collection, Hashable

from wormi_ray.lm.sequences import TokenSequence


class KVCache:
    """Holds a sequence for each episode and name, and evicts the least recently used."""

    def __init__(self, max_episodes: int) -> None:
        self._max_episodes = max_episodes
        self._episodes: OrderedDict[Hashable, dict[Hashable, TokenSequence]] = OrderedDict()
        self.token_count = 0

    def touch(self, episode: Hashable) -> None:
        """Mark `episode` as the most recently used, if it is cached."""
        if episode in self._episodes:
            self._episodes.move_to_end(episode)

    def get(self, episode: Hashable, name: Hashable = None) -> TokenSequence | None:
        """Return the cached sequence, if any, and mark its episode as the most recently used."""
        self.touch(episode)
        return self._episodes.get(episode, {}).get(name)

    def put(self, episode: Hashable, sequence: TokenSequence, name: Hashable = None) -> None:
        """Store `sequence` as the most recently used. Only `evict` enforces the limits."""
        sequences = self._episodes.setdefault(episode, {})
        if (replaced := sequences.pop(name, None)) is not None:
            self.token_count -= len(replaced.tokens)
        sequences[name] = sequence
        self.token_count += len(sequence.tokens)
        self.touch(episode)

    def evict(self, max_tokens: int, pinned: Collection[tuple[Hashable, Hashable]] = ()) -> None:
        """Evict sequences until the limits hold, except the `pinned` pairs of an episode and a name."""
        for episode, sequences in list(self._episodes.items()):
            for name in list(sequences):
                if self.token_count <= max_tokens and len(self._episodes) <= self._max_episodes:
                    return
                if (episode, name) not in pinned:
                    self.token_count -= len(sequences.pop(name).tokens)
            if not sequences:
                del self._episodes[episode]

    def clear(self) -> None:
        """Evict everything."""
        self._episodes.clear()
        self.token_count = 0
