"""The checks of `wormi doctor`: installed packages, hardware, and each environment's data."""

import os
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from wormi_ray.rollout.environment import EnvironmentFactory
from wormi_ray.utils.errors import BadInput


@dataclass(frozen=True)
class DiagnosticResult:
    """The result of one check. `wormi doctor` fails if a `required` one is not `ok`."""

    name: str
    ok: bool
    detail: str
    required: bool = False


def run_diagnostics() -> list[DiagnosticResult]:
    """Run every check, and return the results in display order."""
    return [
        *(_check_package(name) for name in ("torch", "ray", "transformers", "peft", "gymnasium")),
        _check_hardware(),
        DiagnosticResult("cluster", True, os.environ.get("RAY_ADDRESS") or "a local one starts when needed"),
        _check_environment("ALFWorld, generated games", "wormi/ALFWorld-v0"),
        _check_environment("ALFWorld, official games", "wormi/ALFWorld-v0", games="official"),
        _check_environment("ALFWorld, stock engine", "wormi/ALFWorld-v0", engine="stock"),
        _check_environment("VirtualHome, scenes", "wormi/VirtualHome-v0"),
        _check_environment("VirtualHome, stock engine", "wormi/VirtualHome-v0", engine="stock"),
        _check_environment("SuperTuxKart", "wormi/SuperTuxKart-v0"),
        _check_environment("Atari", "wormi/Atari-v0"),
        _check_environment("Crafter", "wormi/Crafter-v0"),
    ]


def _check_package(name: str) -> DiagnosticResult:
    try:
        return DiagnosticResult(name, True, version(name), required=True)
    except PackageNotFoundError:
        return DiagnosticResult(name, False, "not installed: run `make install`", required=True)


def _check_hardware() -> DiagnosticResult:
    try:
        import torch

        from wormi_ray.cluster.connection import count_usable_cpus
        from wormi_ray.torch_utils.device import DeviceConfig
    except ImportError as error:
        return DiagnosticResult("hardware", False, str(error), required=True)
    device_config = DeviceConfig()
    counts = f"{count_usable_cpus()} CPUs, {torch.cuda.device_count()} GPUs"
    return DiagnosticResult(
        "hardware",
        True,
        f"{counts}; models run on {device_config.device} in {device_config.dtype}",
        required=True,
    )


def _check_environment(name: str, env_id: str, **args: str) -> DiagnosticResult:
    try:
        EnvironmentFactory(env_id, args).list_task_ids()
    except BadInput as error:
        return DiagnosticResult(name, False, str(error).removeprefix(f"{env_id}: "))
    return DiagnosticResult(name, True, "starts a game")
