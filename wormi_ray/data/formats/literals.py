"""Lists and objects that a table holds as text: JSON, or as Python and NumPy print them."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

_OPENING = re.compile(r"\s*(?:[\[({]|(?:array|tensor|np\.\w+)\()")
_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(?P<string_gap>\s++(?=['"]))?"""
    r"|(?P<gap>(?<=[\d.e\]}])\s++(?=[-\dTF\[{]))"
    r"|\b(?:array|tensor|list|np\.\w+)(?=\()"
    r"|,\s*+dtype=[^)]*"
)
_DELIMITERS = "\n|;,"


def parse_literal(cell: Any) -> Any:
    """Return the value that the string `cell` spells, or `cell` itself if it spells none. No code is run."""
    if not (isinstance(cell, str) and _OPENING.match(cell)):
        return cell
    with suppress(ValueError):
        return from_json(cell)
    with (
        suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError),
        warnings.catch_warnings(action="ignore"),
    ):
        value = ast.literal_eval(_TOKEN.sub(_convert_token, cell.strip()))
        return sorted(value) if isinstance(value, set) else list(value) if isinstance(value, tuple) else value
    return cell


def _convert_token(token: re.Match[str]) -> str:
    """Add the commas that NumPy omits, and drop its constructors. Python would join adjacent strings."""
    return (token["string"] or "") + ("," if token["string_gap"] or token["gap"] else "")


def parse_commands(cell: Any) -> Any:
    """Return `cell` as a list of commands, from a literal, a batch of one list, or delimited text."""
    value = parse_literal(cell)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list | tuple):
        return list(value[0])
    if not isinstance(value, str):
        return value
    if bracketed := re.fullmatch(r"\[(.*)\]", value.strip(), re.DOTALL):
        value = bracketed[1]
    if value.lstrip().startswith(("[", "'", '"', "array(")):
        raise ValueError('expected a complete list, such as ["look", "go east"]')
    delimiter = next((candidate for candidate in _DELIMITERS if candidate in value), "\n")
    return [command.strip() for command in value.split(delimiter) if command.strip()]
