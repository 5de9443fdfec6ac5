"""A script that runs beside a local Ray. When its stdin closes, it deletes that Ray's processes and files.

Stdin closes however the command exits, even on SIGKILL. `ray.shutdown` misses busy workers and the daemons
of an interrupted startup, and Ray's agents outlive a killed driver by minutes.
"""

import os
import shutil
import sys
from contextlib import suppress

import psutil


def find_processes(variable: str, value: str) -> set[psutil.Process]:
    """Return the processes whose environment sets `variable` to `value`, and all their descendants."""
    matches = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value:
                matches |= {process, *process.children(recursive=True)}
    return matches


if __name__ == "__main__":
    variable, state_directory, socket_directory = sys.argv[1:]
    os.read(0, 1)
    while processes := find_processes(variable, state_directory):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    for directory in (state_directory, socket_directory):
        shutil.rmtree(directory, ignore_errors=True)
