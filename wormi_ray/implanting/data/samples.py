"""The three objectives of a world model (section 3.2), as targets in one episode's text.

Commands are the targets of behavior cloning, and observations those of dynamics. Affordance is a query on a
side branch, which attends to the episode so far and is hidden from the episode's later steps.
"""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wormi_envs import Transcript
from wormi_ray.data.dataset import Episode
from wormi_ray.implanting.data.formatting import (
    EpisodeFormatter,
    format_affordance_answer,
    format_affordance_query,
)
from wormi_ray.lm.sequences import TokenSequence
from wormi_ray.lm.tokenizer import SegmentTokenizer


@dataclass(frozen=True)
class TargetSpan:
    """Consecutive tokens that the model must predict for one objective."""

    objective: str
    tokens: tuple[int, ...]
    row: int
    """The row of the packed batch whose state predicts the first token."""


@dataclass
class FormattedEpisode:
    """An episode as text segments (see `EpisodeFormatter`), with labels for each step."""

    segments: list[str]
    is_expert_action: list[bool]
    affordances: list[dict[str, list[str]]]
    """For each step, the feasible arguments of each verb."""
    entities: dict[str, str] = field(default_factory=dict)
    """The type of each observed entity by name, including those that the segments omit."""
    instruction: str = ""
    transcript: type[Transcript] = Transcript

    @classmethod
    def from_episode(cls, episode: Episode, transcript: type[Transcript]) -> FormattedEpisode:
        """Format the stored `episode` with the environment's `transcript`."""
        formatter = EpisodeFormatter(transcript, episode[0].observation)
        affordances = []
        for step in episode:
            affordances.append(formatter.group_by_verb(step.admissible_commands or [step.action]))
            formatter.append_step(step.action, step.next_observation)
        entities = {
            name: entity_type
            for step in episode
            for name, entity_type in transcript.things(step.observation).items()
        }
        is_expert_action = [step.is_expert_action for step in episode]
        return cls(
            formatter.segments, is_expert_action, affordances, entities, formatter.instruction, transcript
        )

    def count_characters(self) -> int:
        return sum(map(len, self.segments))


def list_verbs(episodes: Sequence[FormattedEpisode]) -> list[str]:
    """Return the sorted verbs that are feasible at any step of `episodes`."""
    return sorted({verb for episode in episodes for step in episode.affordances for verb in step})


@dataclass
class TokenBatch:
    """Tokenized episodes and their side branches, with the targets of the loss."""

    tokenizer: SegmentTokenizer
    sequences: list[TokenSequence] = field(default_factory=list)
    target_spans: list[TargetSpan] = field(default_factory=list)
    cache_keys: list[Hashable] = field(default_factory=list)
    """For each sequence, a key that identifies its episode."""

    def add_episode(self, episode: FormattedEpisode, queries: Sequence[tuple[int, str]] = ()) -> None:
        """Add `episode`, and a side branch for each (step, verb) in the affordance `queries`."""
        first_row = self.count_rows()
        tokens = [self.tokenizer.start_token]
        segment_ends = []
        for index, segment in enumerate(episode.segments):
            step, is_command = divmod(index, 2)
            encoded = self.tokenizer.encode(segment)
            if episode.is_expert_action[step] if is_command else step > 0:
                objective = "behaviour" if is_command else "dynamics"
                self.target_spans.append(TargetSpan(objective, encoded, first_row + len(tokens) - 1))
            tokens += encoded
            segment_ends.append(len(tokens))
        parent = TokenSequence(tokens)
        self.sequences.append(parent)
        for step, verb in queries:
            query = self.tokenizer.encode(format_affordance_query(verb))
            answer = self.tokenizer.encode(format_affordance_answer(episode.affordances[step].get(verb, ())))
            self.target_spans.append(TargetSpan("affordance", answer, self.count_rows() + len(query) - 1))
            branch_start = segment_ends[2 * step]
            self.sequences.append(
                TokenSequence([*tokens[:branch_start], *query, *answer[:-1]], parent, branch_start)
            )
        self.cache_keys += [tuple(tokens)] * (1 + len(queries))

    def collect_token_ids(self) -> set[int]:
        """Return the ids of all input and target tokens."""
        return set().union(
            *(sequence.tokens for sequence in self.sequences), *(span.tokens for span in self.target_spans)
        )

    def count_rows(self) -> int:
        """Return the number of positions that a forward pass computes."""
        return sum(map(len, self.sequences))


def sample_affordance_query(
    episode: FormattedEpisode, verbs: Sequence[str], rng: random.Random
) -> tuple[int, str]:
    """Return a random (step, verb). Half are feasible pairs, or nearly every answer would be empty."""
    feasible_pairs = [(step, verb) for step, by_verb in enumerate(episode.affordances) for verb in by_verb]
    if feasible_pairs and rng.random() < 0.5:
        verb = rng.choice(sorted({verb for _, verb in feasible_pairs}))
        return rng.choice([pair for pair in feasible_pairs if pair[1] == verb])
    return rng.randrange(len(episode.affordances)), rng.choice(verbs)


def flatten_targets(spans: Sequence[TargetSpan], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return, for each token of `spans`, the row that predicts it [tokens] and its id [tokens]."""
    rows = [span.row + offset for span in spans for offset in range(len(span.tokens))]
    targets = [token for span in spans for token in span.tokens]
    return torch.tensor(rows, device=device, dtype=torch.long), torch.tensor(
        targets, device=device, dtype=torch.long
    )
