"""The device and floating-point precision of this process."""

from dataclasses import dataclass

import torch

from wormi_ray.utils.errors import BadInput


@dataclass(frozen=True)
class DeviceConfig:
    """A recipe's `device` and `precision`. `auto` is resolved on the machine that runs the computation."""

    device_name: str = "auto"
    precision: str = "auto"

    @property
    def device(self) -> torch.device:
        if self.device_name == "cuda" and not torch.cuda.is_available():
            raise BadInput("device is cuda, but torch finds no CUDA device here; set device=cpu")
        return torch.device("cuda" if self.device_name != "cpu" and torch.cuda.is_available() else "cpu")

    @property
    def dtype(self) -> torch.dtype:
        is_bf16 = self.precision == "bf16" or (self.precision == "auto" and has_native_bf16(self.device))
        return torch.bfloat16 if is_bf16 else torch.float32


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
