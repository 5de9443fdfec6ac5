"""Revisions of pretrained models: a commit on the Hugging Face Hub, or the checksum of a directory.

A source is a model's name or directory. A pinned source is `name@revision`.
"""

import re
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from wormi_ray.storage.checksums import compute_checksum
from wormi_ray.utils.errors import BadInput

MODEL_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "model*.safetensors"]
"""The files that loading a model and its tokenizer may read."""
_HASHED_PATTERNS = ["config.json", "*token*.json", "vocab*", "merges.txt", "*.model", "model*.safetensors*"]
"""Those of them that decide a model's output. Notes and scores that lie beside them do not."""
_MAX_ERROR_LENGTH = 600


def pin_source(name: str, revision: str | None) -> str:
    """Return `name@revision`, or `name` if `revision` is None."""
    return f"{name}@{revision}" if revision else name


def split_source(source: str) -> tuple[str, str | None]:
    """Return the name in `source`, and its revision or None."""
    match = re.fullmatch(r"(.+)@([0-9a-f]{40}|xxh3-[0-9a-f]{32})", source)
    return (match[1], match[2]) if match else (source, None)


def is_same_model(first_source: str, second_source: str) -> bool:
    """Return whether two sources have the same name, and the same revision where both have one."""
    names, revisions = zip(split_source(first_source), split_source(second_source), strict=True)
    return names[0] == names[1] and (None in revisions or revisions[0] == revisions[1])


def compute_directory_revision(directory: Path) -> str:
    """Return a checksum of the configuration, tokenizer and weights in a model's `directory`."""
    files = sorted({file for pattern in _HASHED_PATTERNS for file in directory.glob(pattern)})
    listing = "".join(f"{file.name} {compute_checksum(file)}\n" for file in files if file.name[0] != ".")
    return f"xxh3-{xxh3_128_hexdigest(listing.encode())}"


def resolve_source(source: str) -> tuple[str, str | None]:
    """Return the name and the Hub revision to load `source` with. Reject a directory that has changed."""
    name, revision = split_source(source)
    if not (revision and revision.startswith("xxh3-")):
        return name, revision
    if not Path(name).is_dir():
        raise BadInput(f"the model directory {name}, which the run was built on, does not exist")
    if (actual_revision := compute_directory_revision(Path(name))) != revision:
        raise BadInput(
            f"the model in {name} has changed since the run was built (checksum {actual_revision}, "
            f"expected {revision}): restore its files, or `wormi run` the recipe to rebuild on them"
        )
    return name, None


def describe_error(error: Exception) -> str:
    """Return the message of `error` on one line. The Hub puts the advice to log in on a later line."""
    return " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
