"""The command line's exit status after a signal, and its standard output, tested in a subprocess."""

import json
import signal
import subprocess
import sys

import pytest

from processes import get_subprocess_environment

PROGRAM = """
import atexit, ctypes, multiprocessing, os, signal, sys, time
from wormi_ray import cli
from wormi_ray.cli.stdout import print_result

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one

@cli._add_command()
def probe():
    exec(sys.stdin.read())
    print_result({"ok": True}, True, print)

cli.main()
"""


def run_command(body):
    command = [sys.executable, "-c", PROGRAM, "probe"]
    return subprocess.run(
        command, input=body, env=get_subprocess_environment(), capture_output=True, text=True
    )


def test_stdout_contains_only_the_result():
    result = run_command("""
print("python")
print("original", file=sys.__stdout__)
os.write(1, b"descriptor\\n")
ctypes.CDLL(None).puts(b"native")
os.system("echo child")
atexit.register(print, "exit")
""")
    assert json.loads(result.stdout) == {"ok": True}
    assert set(result.stderr.split()) == {"python", "original", "descriptor", "native", "child", "exit"}


@pytest.mark.parametrize(
    ("signal_number", "cleanup_code", "status"),
    [
        (signal.SIGTERM, "sys.exit(1)", 143),  # as ray.get and ray.wait do
        (signal.SIGINT, "raise RuntimeError", 130),
    ],
)
def test_exit_status_reflects_signal_when_cleanup_raises(signal_number, cleanup_code, status):
    result = run_command(f"""
signal.signal(signal.SIGTERM, lambda number, _: sys.exit(number))  # as ray.init does
try:
    signal.raise_signal({signal_number})
finally:
    {cleanup_code}
""")
    assert (result.returncode, result.stdout, result.stderr) == (status, "", "")


def test_exit_status_is_0_when_only_a_forked_child_is_terminated():
    result = run_command("""
child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
child.start()
child.join()
""")
    assert (result.returncode, json.loads(result.stdout)) == (0, {"ok": True})
