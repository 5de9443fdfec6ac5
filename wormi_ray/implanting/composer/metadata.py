"""The metadata of a stored composer. Importing this needs no torch."""

from wormi_ray.implanting.config import Fusion
from wormi_ray.storage.metadata import VersionedMetadata
from wormi_ray.storage.model_revisions import pin_source

METADATA_FILE = "composer.json"


class ComposerMetadata(VersionedMetadata):
    """The contents of `composer.json`. `world_width` and `width` are the two models' hidden sizes."""

    base: str
    reasoner: str
    base_revision: str | None = None
    reasoner_revision: str | None = None
    """Each model's Hub commit or directory checksum, if it is known."""
    world_width: int
    width: int
    heads: int
    fusion: Fusion = "attention"
    slots: int = 0
    """The maximum number of world models with `concat` fusion, and 0 otherwise."""
    layers: list[tuple[int, int]]
    """Pairs of layer indices, (world model, reasoner), sorted by the reasoner's."""
    world_models: dict[str, str] = {}
    """The fingerprints of the world models that the composer was trained with, by name."""
    curve: list[float] = []
    """The mean inner-loop loss of each meta step."""

    @property
    def base_source(self) -> str:
        return pin_source(self.base, self.base_revision)

    @property
    def reasoner_source(self) -> str:
        return pin_source(self.reasoner, self.reasoner_revision)

    @property
    def world_layers(self) -> list[int]:
        return [layer for layer, _ in self.layers]

    @property
    def reasoner_layers(self) -> list[int]:
        return [layer for _, layer in self.layers]
