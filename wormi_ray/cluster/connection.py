"""Connects to Ray: the caller's instance, the user's cluster, or a private local cluster on loopback.

By default a local Ray probes the network and writes to the home directory. Preventing that requires
Ray's private API, so its minor version is pinned.
"""

import logging
import os
import secrets
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, utils, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from wormi_ray.cluster.local_node import configure_node, create_directories, reserve_agent_ports
from wormi_ray.cluster.timeouts import RAY_TIMEOUTS, apply_user_overrides, report_wait
from wormi_ray.storage.paths import is_in_ray_job

OBJECT_STORE_BYTES = 512 * 2**20  # Ray's default is 30% of memory. Overflow spills to disk.
_REAPER_MARKER_VARIABLE = "WORMI_PRIVATE_RAY"
_REAPER_SCRIPT = str(Path(__file__).with_name("reaper.py"))


def count_usable_cpus() -> int:
    """Return the CPU count within both the affinity mask, which Ray ignores, and the container's quota."""
    quota = int(utils.get_num_cpus(override_docker_cpu_warning=True))
    return max(min(len(os.sched_getaffinity(0)), quota), 1)


@contextmanager
def connect(**local_resources: Any) -> Iterator[None]:
    """Connect to Ray for the duration of the block, and restore the process's state on exit.

    `local_resources` are `ray.init` arguments, such as `num_gpus=1`. They apply only to a local cluster.
    Set `RAY_LOG_TO_DRIVER=1` to forward the workers' output to stderr.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as exit_stack:
        exit_stack.enter_context(patch.dict(os.environ))  # Ray also sets environment variables.
        _bypass_proxy_for_loopback()
        _redirect_worker_logs(exit_stack)
        exit_stack.callback(_restore_sigterm_handler, signal.getsignal(signal.SIGTERM))
        # Ray's failure handler prints a native stack trace on SIGTERM.
        exit_stack.enter_context(patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        if uses_local_cluster():
            _start_local_cluster(exit_stack, local_resources)
        else:
            exit_stack.callback(ray.shutdown)
            _init_ray(_get_address())
        yield


def uses_local_cluster() -> bool:
    """Return whether `connect` would start a local cluster."""
    return not ray.is_initialized() and _get_address() == "local"


def _get_address() -> str:
    return os.environ.get("RAY_ADDRESS") or ("auto" if is_in_ray_job() else "local")


def silence_ray_data() -> None:
    """Disable Ray Data's progress bars and logging. Call this before creating a dataset."""
    from ray.data import DataContext  # Importing it takes seconds, and most commands don't need it.

    context = DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.execution_no_progress_timeout_s = -1  # A busy cluster or a large encoder can exceed the default.
    warnings.filterwarnings("ignore", "The maximum number of concurrent tasks", module="ray.data")
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # Failures reach the caller as exceptions.


def _init_ray(address: str, **options: Any) -> None:
    log_to_driver = ray_constants.env_bool("RAY_LOG_TO_DRIVER", False)
    # The monitor polls every worker's log, which costs 2% of a core even with no subscriber.
    log_monitor = nullcontext() if log_to_driver else patch.object(node.Node, "start_log_monitor")
    with log_monitor, report_wait("Ray"):
        ray.init(address, logging_level=logging.ERROR, log_to_driver=log_to_driver, **options)


def _start_local_cluster(exit_stack: ExitStack, resources: dict[str, Any]) -> None:
    state_directory, socket_directory = create_directories()
    reaper_command = [
        sys.executable,
        "-P",
        _REAPER_SCRIPT,
        _REAPER_MARKER_VARIABLE,
        state_directory,
        socket_directory,
    ]
    exit_stack.enter_context(subprocess.Popen(reaper_command, stdin=subprocess.PIPE, start_new_session=True))
    token_file = Path(state_directory, "token")  # Otherwise Ray creates ~/.ray/auth_token.
    token_file.touch(mode=0o600)
    token_file.write_text(secrets.token_hex())
    AuthenticationTokenLoader.instance().reset_cache()
    exit_stack.callback(AuthenticationTokenLoader.instance().reset_cache)

    os.environ.update(
        RAY_AUTH_TOKEN_PATH=str(token_file),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this gives the node a loopback address.
        RAY_USAGE_STATS_ENABLED="0",
    )
    os.environ.update(apply_user_overrides(RAY_TIMEOUTS))
    # At Ray's default niceness of 15, a worker gets 3% of a core that it shares with one other process.
    os.environ.setdefault("RAY_worker_niceness", "0")
    options = {"object_store_memory": OBJECT_STORE_BYTES, **resources}
    if options.get("num_cpus") is None:
        options["num_cpus"] = count_usable_cpus()
    # Keep `num_cpus` idle workers alive. By default Ray terminates them when one task reserves every CPU,
    # and each replacement worker has to import torch.
    os.environ.setdefault("RAY_num_workers_soft_limit", str(int(options["num_cpus"])))
    exit_stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # Read at import.
    # Under `uv run`, workers would otherwise upload the working directory and reinstall its packages.
    exit_stack.enter_context(patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))

    exit_stack.callback(ray.shutdown)
    # SPT_NOENV stops a worker's process title from overwriting the variables that the reaper reads.
    os.environ.update({_REAPER_MARKER_VARIABLE: state_directory, "SPT_NOENV": "1"})
    with configure_node(socket_directory, exit_stack.enter_context(reserve_agent_ports())):
        _init_ray("local", include_dashboard=False, _temp_dir=state_directory, **options)
    del os.environ[
        _REAPER_MARKER_VARIABLE
    ]  # The reaper must not kill processes that the caller starts later.


def _bypass_proxy_for_loopback() -> None:
    """Exempt loopback from gRPC's proxy, which Ray's metrics exporters would use. HTTP clients keep it."""
    exempt_hosts = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [exempt_hosts, "127.0.0.1,::1,localhost"]))  # noqa: SIM112


def _redirect_worker_logs(exit_stack: ExitStack) -> None:
    """Redirect Ray's notices, such as a worker's death, from stdout, which is reserved for `--json`."""
    print_logs = worker.print_worker_logs

    def print_to_stderr(logs: dict[str, Any], _file: Any, ignore_prefix: bool = False) -> None:
        # Ray reports this task as failed on every clean shutdown of Serve.
        if "ServeController.graceful_shutdown" not in str(logs.get("lines")):
            print_logs(logs, sys.stderr, ignore_prefix)

    exit_stack.enter_context(patch.object(worker, "print_worker_logs", print_to_stderr))


def _restore_sigterm_handler(handler: Any) -> None:
    """Reinstall `handler`. Ray's handler raises SystemExit, which should only unwind `connect`."""
    if handler is not None and signal.getsignal(signal.SIGTERM) != handler:
        signal.signal(signal.SIGTERM, handler)
