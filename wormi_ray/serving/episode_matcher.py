"""Infers which episode a request continues, so clients send no ID. A wrong match only causes a cache miss."""

import uuid
from itertools import accumulate

from cachetools import LRUCache

from wormi_ray.rollout.agent import DecisionRequest


class EpisodeMatcher:
    """Maps the hashes of the last `capacity` histories to episode IDs."""

    def __init__(self, capacity: int) -> None:
        # One hash can have several IDs, because several clients may be at the same step of the same game.
        self._episode_ids: LRUCache[int, list[str]] = LRUCache(capacity)

    def match_episode(self, request: DecisionRequest) -> str:
        """Return the ID of the episode whose history is the longest prefix of `request`'s, or a new ID."""
        steps = zip(["", *request.actions], request.observations, strict=True)
        _, *prefix_hashes, history_hash = accumulate(
            steps, lambda *pair: hash(pair), initial=hash(tuple(request.exclude))
        )
        match = next((prefix for prefix in reversed(prefix_hashes) if prefix in self._episode_ids), None)
        episode_id = uuid.uuid4().hex if match is None else self._episode_ids[match].pop()
        if match is not None and not self._episode_ids[match]:
            del self._episode_ids[match]
        other_ids = self._episode_ids.get(history_hash, [])[1 - int(self._episode_ids.maxsize) :]
        self._episode_ids[history_hash] = [*other_ids, episode_id]
        return episode_id
