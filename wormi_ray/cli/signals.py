"""The exit status of a command that received SIGTERM or SIGINT."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_with_signal_status() -> Iterator[None]:
    """Exit with status 143 if SIGTERM arrives in the block, or 130 if SIGINT does, however the block ends.

    The exception cannot be trusted: Ray installs its own handler, and turns a `SystemExit` that is raised
    during `ray.get` or `ray.wait` into status 1. Clean-up code may also raise another while unwinding.
    Python writes each signal's number to the wakeup descriptor, whichever handler is installed.
    """
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    previous_descriptor = signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.register_at_fork(after_in_child=_reset_signal_handling)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        signal.set_wakeup_fd(previous_descriptor)
        os.write(write_descriptor, b"\0")  # so that the read never blocks
        received_signals = os.read(read_descriptor, 2**16)
        os.close(read_descriptor)
        os.close(write_descriptor)
        for number in (signal.SIGTERM, signal.SIGINT):
            if number in received_signals:
                sys.exit(128 + number)


def _reset_signal_handling() -> None:
    """Keep a signal sent to a forked child, such as a simulator's, from counting as the command's."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
