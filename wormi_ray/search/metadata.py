"""The metadata stored with the weights of an encoder or a PlaNet. Reading it needs no torch."""

from wormi_ray.search.config import EncoderConfig, PlaNetConfig
from wormi_ray.storage.metadata import VersionedMetadata

ENCODER_FILE = "encoder.json"
PLANET_FILE = "planet.json"


class EncoderMetadata(VersionedMetadata):
    """An encoder's configuration, its number of training frames, and its losses by epoch."""

    settings: EncoderConfig
    frames: int
    curve: list[dict[str, float]]


class PlaNetMetadata(VersionedMetadata):
    """A PlaNet's configuration, and its losses by step."""

    settings: PlaNetConfig
    curve: list[dict[str, float]]
