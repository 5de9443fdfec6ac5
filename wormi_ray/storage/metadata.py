"""JSON metadata files, and the version that every stored format carries."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from wormi_ray.storage.atomic import write_text
from wormi_ray.utils.errors import BadInput

FORMAT_VERSION = 1


def check_version(version: int, path: Path | str) -> None:
    """Raise `BadInput` if the format `version` of the file `path` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise BadInput(f"{path} has format version {version}, newer than {FORMAT_VERSION}: upgrade wormi-ray")


class VersionedMetadata(BaseModel):
    """The base of JSON metadata files. `fingerprint` is a hash of the described artifact's inputs."""

    format_version: int = FORMAT_VERSION
    fingerprint: str = ""

    def save(self, path: Path) -> None:
        """Write the JSON file `path` atomically."""
        write_text(path, self.model_dump_json())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate the JSON file `path`."""
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, content: bytes, path: Path | str) -> Self:
        """Validate the JSON `content`. Error messages name it as `path`."""
        try:
            check_version(VersionedMetadata.model_validate_json(content).format_version, path)
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise BadInput(f"{path} is damaged: {error.errors()[0]['msg']}") from error


def is_current(metadata_file: Path, fingerprint: str) -> bool:
    """Return whether `metadata_file` exists and records `fingerprint`."""
    return metadata_file.exists() and VersionedMetadata.load(metadata_file).fingerprint == fingerprint
