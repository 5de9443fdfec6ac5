"""Validation of user input: JSON files, and arguments that select from a fixed set of choices."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

MAX_FILE_BYTES = 4 * 2**20
_MAX_ERROR_LENGTH = 300

# Without fail_fast, pydantic builds an error for every invalid item, of which there can be a million.
type FailFastList[Item] = Annotated[list[Item], Field(fail_fast=True)]
type ChoiceSelection = int | str | Iterable[int | str] | None


@contextmanager
def open_json[Schema: BaseModel](path: Path, schema: type[Schema], description: str) -> Iterator[Schema]:
    """Yield the content of the JSON file at `path`, validated against `schema`.

    A ValueError raised here or in the `with` block becomes the one line "`path` is not `description`: cause".
    """
    try:
        file_stat = path.stat()
        if not S_ISREG(file_stat.st_mode):  # Reading a pipe or a device can block indefinitely.
            raise ValueError("it is not a regular file")
        if file_stat.st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB ({file_stat.st_size} bytes)")
        content = path.read_bytes()
        yield schema.model_validate_json(content.decode(json.detect_encoding(content)), strict=True)
    except ValueError as error:
        raise ValueError(f"{path} is not {description}: {format_error(error)}") from error


def format_error(error: BaseException) -> str:
    """Format `error` as one line of bounded length, regardless of the input that it quotes."""
    message = str(error)
    if isinstance(error, ValidationError):
        first_error = error.errors(include_input=False)[0]
        field_path = ".".join(map(str, first_error["loc"]))
        message = ": ".join(filter(None, [field_path, first_error["msg"].removeprefix("Value error, ")]))
    return " ".join(message[:_MAX_ERROR_LENGTH].split())


def check_choice(label: str, value: object, choices: Sequence[str]) -> None:
    """Raise a ValueError that names `label` if `value` is not in `choices`."""
    if value not in choices:
        raise ValueError(f"unknown {label} {value!r}: choose from {', '.join(choices)}")


def select_choices(label: str, selection: ChoiceSelection, choices: Sequence[str]) -> tuple[str, ...]:
    """Return the `choices` that `selection` names, in the order of `choices`.

    `selection` is a number, an iterable, a string separated by commas or spaces, or None for all choices.
    `label` names a choice in error messages.
    """
    if selection is None:
        return tuple(choices)
    if isinstance(selection, str) or not isinstance(selection, Iterable):
        selection = str(selection).replace(",", " ").split()
    names = [str(item) for item in selection]
    if not names:
        raise ValueError(f"no {label} is selected: choose from {', '.join(choices)}")
    for name in names:
        check_choice(label, name, choices)
    return tuple(choice for choice in choices if choice in names)
