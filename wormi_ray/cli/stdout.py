"""Standard output carries a command's result, and nothing else."""

import io
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, TextIO

from wormi_ray.utils.uris import redact_uris

_result_stream: TextIO = sys.stdout


def reserve_stdout() -> None:
    """Point `sys.stdout` and file descriptor 1 at standard error, and keep the original for `print_result`.

    This is never undone, because native code flushes its buffers, and exit handlers print, after the command.
    """
    global _result_stream
    _result_stream = sys.stdout
    if (original := sys.__stdout__) and original is sys.stdout:
        raw_stream = io.FileIO(os.dup(1), "w")
        _result_stream = io.TextIOWrapper(raw_stream, original.encoding, original.errors, write_through=True)
        os.dup2(2, 1)
    sys.stdout = sys.stderr


def print_result(result: dict[str, Any], as_json: bool, print_text: Callable[[Any], object]) -> None:
    """Print `result` as one JSON object if `as_json`, and otherwise by calling `print_text` on it."""
    result = redact_uris(result)
    if as_json:
        print(json.dumps(result), file=_result_stream)
    else:
        with redirect_stdout(_result_stream):
            print_text(result)
