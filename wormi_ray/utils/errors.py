"""Errors that are reported to the user without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class BadInput(ValueError):
    """An error that the user can fix. The message says how, and the command line exits with status 2."""


class DirectoryLockedError(BadInput):
    """Another command holds the write lock of the directory given as the argument."""

    def __str__(self) -> str:
        return f"another wormi command is writing to {self.args[0]}"


@contextmanager
def prefix_errors(field: str) -> Iterator[None]:
    """Prefix the message of any `BadInput` raised in the block with the name `field`."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{field}: {error}") from error
