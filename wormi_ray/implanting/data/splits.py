"""The split of a domain's episodes into training and validation sets."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wormi_envs import Transcript
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.data.failures import list_demonstrations
from wormi_ray.implanting.data.samples import FormattedEpisode


@dataclass(frozen=True)
class EpisodeSubset:
    """The episodes with `ids` in the dataset at `directory`."""

    directory: Path
    ids: Sequence[Any]

    def load_episodes(self, transcript: type[Transcript]) -> list[FormattedEpisode]:
        """Read the episodes, and format them with `transcript`."""
        episodes = EpisodeDataset(self.directory).read_episodes(self.ids)
        return [FormattedEpisode.from_episode(episode, transcript) for episode in episodes]


def split_episodes(directory: Path, max_held_out: int, seed: int) -> tuple[EpisodeSubset, EpisodeSubset]:
    """Return the training and the validation demonstrations of the dataset at `directory`.

    Validation gets at most `max_held_out` episodes and at most 1/16 of all. Episodes with the same task and
    initial state are in the same subset.
    """
    dataset = EpisodeDataset(directory)
    episode_ids = list_demonstrations(dataset)
    start_keys = dataset.get_start_keys()
    random.Random(seed).shuffle(episode_ids)
    groups = defaultdict(list)
    for episode_id in episode_ids:
        groups[start_keys.get(episode_id, episode_id)].append(episode_id)
    training_ids: list[Any] = []
    validation_ids: list[Any] = []
    for group in groups.values():
        has_capacity = len(validation_ids) + len(group) <= min(max_held_out, len(episode_ids) // 16)
        (validation_ids if has_capacity else training_ids).extend(group)
    return EpisodeSubset(directory, training_ids), EpisodeSubset(directory, validation_ids)


def sample_subsets(subsets: Sequence[EpisodeSubset], max_count: int, seed: int) -> list[EpisodeSubset]:
    """Reduce `subsets` to `max_count` random episodes in total, so that training loads only those it uses."""
    pairs = [(index, episode_id) for index, subset in enumerate(subsets) for episode_id in subset.ids]
    sampled = random.Random(seed).sample(pairs, min(max_count, len(pairs)))
    return [
        EpisodeSubset(
            subset.directory, [episode_id for subset_index, episode_id in sampled if subset_index == index]
        )
        for index, subset in enumerate(subsets)
    ]
