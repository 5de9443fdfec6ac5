"""Prompts for a pretrained model: a preface, and the demonstrations with the nearest instructions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from wormi_ray.implanting.data.samples import FormattedEpisode, list_verbs
from wormi_ray.implanting.embedder import get_embedder
from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.utils.progress import ProgressGenerator

METADATA_FILE = "prompts.json"
_EMBEDDINGS_FILE = "instructions.safetensors"
_PREFACE = (
    "A player carries out tasks. After a task, each line has a command, a tab, and what is then seen. "
    "A command begins with one of: {}.\n\n"
)


class PromptsMetadata(VersionedMetadata):
    """The contents of `prompts.json`. Each demonstration is a list of segments."""

    embedder: str
    verbs: list[str]
    demonstrations: list[list[str]]


def write_prompts(
    episodes: Sequence[FormattedEpisode], embedder_source: str, directory: Path, fingerprint: str
) -> ProgressGenerator[None]:
    """Store one of `episodes` per instruction in `directory`, with the instruction's embedding.

    An episode without noise actions is preferred. Yields episode counts.
    """
    demonstrations: dict[str, list[str]] = {}
    for episode in sorted(episodes, key=lambda episode: not all(episode.is_expert_action)):
        demonstrations.setdefault(episode.instruction, episode.segments)
    embeddings = []
    for instruction in demonstrations:
        embeddings.append(_embed_text(embedder_source, instruction))
        yield 1
    metadata = PromptsMetadata(
        fingerprint=fingerprint,
        embedder=embedder_source,
        verbs=list_verbs(episodes),
        demonstrations=list(demonstrations.values()),
    )
    metadata.save(directory / METADATA_FILE)
    save_file({"instructions": np.stack(embeddings)}, directory / _EMBEDDINGS_FILE)
    yield len(episodes) - len(demonstrations)


class PromptBuilder:
    """Builds ZSP's prompt if `example_count` is 0, and LLM-Planner's otherwise."""

    def __init__(self, directory: Path, example_count: int) -> None:
        self._metadata = PromptsMetadata.load(directory / METADATA_FILE)
        self._example_count = example_count
        with wrap_read_errors(directory / _EMBEDDINGS_FILE):
            self._embeddings = load_file(directory / _EMBEDDINGS_FILE)["instructions"]

    def __call__(self, instruction: str) -> list[str]:
        """Return the prompt's segments, in which the demonstration nearest to `instruction` is last."""
        segments = [_PREFACE.format(", ".join(self._metadata.verbs))]
        if self._example_count:
            similarities = self._embeddings @ _embed_text(self._metadata.embedder, instruction)
            for row in np.argsort(-similarities, kind="stable")[: self._example_count][::-1]:
                segments += [*self._metadata.demonstrations[row], "\n"]
        return segments


def _embed_text(embedder_source: str, text: str) -> np.ndarray:
    return get_embedder(embedder_source).embed([text]).points[0]
