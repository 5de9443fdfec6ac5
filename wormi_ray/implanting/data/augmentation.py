"""Entity substitution, which trains a model to copy names from its context instead of memorizing them."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from wormi_ray.implanting.data.samples import FormattedEpisode

_WORD_PATTERN = r"[^\W\d]+"


class EntitySubstitution:
    """Permutes entity names within their type, and applies the transcript's analogies.

    The names come only from `episodes`. Each is included in the permutation with `probability`.
    """

    def __init__(self, episodes: Sequence[FormattedEpisode], probability: float, rng: random.Random) -> None:
        self._probability = probability
        self._rng = rng
        self._names_by_type: dict[str, list[str]] = defaultdict(list)
        types = {name: entity_type for episode in episodes for name, entity_type in episode.entities.items()}
        for name, entity_type in sorted(types.items()):
            self._names_by_type[entity_type].append(name)

    def __call__(self, episode: FormattedEpisode) -> FormattedEpisode:
        """Return `episode` with one random substitution applied to all its segments and affordances."""
        if not self._probability:
            return episode
        substitutions: dict[str, str] = {}
        for names in self._names_by_type.values():  # a permutation, so that two entities never share a name
            selected = [name for name in names if self._rng.random() < self._probability]
            substitutions.update(zip(selected, self._rng.sample(selected, len(selected)), strict=True))
        substitutions |= episode.transcript.analogy(episode.instruction, episode.entities, self._rng)
        phrase_patterns = [rf"{re.escape(name)}\b" for name in substitutions if " " in name]
        pattern = re.compile("|".join([*phrase_patterns, _WORD_PATTERN]))

        def substitute_names(text: str) -> str:
            return pattern.sub(lambda match: substitutions.get(match[0], match[0]), text)

        affordances = [
            {
                substitute_names(verb): sorted(map(substitute_names, arguments))
                for verb, arguments in step.items()
            }
            for step in episode.affordances
        ]
        return replace(
            episode, segments=list(map(substitute_names, episode.segments)), affordances=affordances
        )
