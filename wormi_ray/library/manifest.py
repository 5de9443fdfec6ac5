"""The on-disk layout of a library: one directory per world model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from wormi_ray.storage.atomic import REPLACED_PREFIX
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.storage.model_revisions import pin_source

MANIFEST_FILE = "world_model.json"


class ObjectiveMetrics(BaseModel):
    """The metrics of one training objective on validation episodes."""

    questions: int
    exact_match: float
    commonest_answer: float
    """The majority baseline: the exact match rate of always predicting the most frequent answer."""
    loss: float


class Manifest(VersionedMetadata):
    """The metadata of a world model, stored as `MANIFEST_FILE`."""

    kind: Literal["adapter", "whole", "memory"]
    base: str
    """A language model, or the fingerprint of a memory's encoder."""
    base_revision: str | None = None
    """The language model's Hub commit or directory checksum, if it is known."""
    implanted: bool = False
    episodes: int
    """The number of episodes that it was built from."""
    steps: int | None = None
    """The number of transitions in a memory."""
    verbs: list[str] = []
    scores: dict[str, ObjectiveMetrics] = {}
    curve: list[dict[str, float]] = []
    """The loss history: each objective's loss per token at each gradient step."""

    @property
    def base_source(self) -> str:
        return pin_source(self.base, self.base_revision)


@dataclass(frozen=True)
class WorldModelDirectory:
    """The paths of one world model's files."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def manifest_file(self) -> Path:
        return self.directory / MANIFEST_FILE

    @property
    def prototypes_file(self) -> Path:
        return self.directory / "prototypes.safetensors"

    @property
    def memory_directory(self) -> Path:
        return self.directory / "memory"

    @property
    def mean_residual_file(self) -> Path:
        return self.directory / "backdrop.npy"

    @property
    def episodes_directory(self) -> Path:
        """The episodes of an implanted world model, stored so that it can be rebuilt on another base."""
        return self.directory / "episodes"

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.load(self.manifest_file)


def read_library(directory: Path) -> dict[str, WorldModelDirectory]:
    """Return the world models in `directory`, sorted by name, including any that is being replaced."""
    entries = [
        WorldModelDirectory(child)
        for child in [*directory.glob(f"{REPLACED_PREFIX}*/*"), *directory.glob("[!.]*")]
    ]
    return dict(sorted({entry.name: entry for entry in entries if entry.manifest_file.exists()}.items()))
