"""Gradient steps and weight files, shared by all training loops."""

import math
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.utils.errors import BadInput

WEIGHTS_FILE = "weights.safetensors"


def check_finite(loss: Tensor) -> None:
    """Raise `BadInput` if the scalar `loss` is NaN or infinite."""
    if not math.isfinite(loss.item()):
        raise BadInput(f"the training loss became {loss.item()}: lower the learning rate")


def step_optimizer(optimizer: Optimizer, loss: Tensor) -> None:
    """Backpropagate the scalar `loss`, which must be finite, and run one step of `optimizer`."""
    check_finite(loss)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def save_weights(module: nn.Module, directory: Path) -> None:
    """Write the state dict of `module` to `WEIGHTS_FILE` in `directory`."""
    # Clone, since safetensors rejects tensors that share a storage.
    weights = {name: tensor.contiguous().clone() for name, tensor in module.state_dict().items()}
    save_file(weights, directory / WEIGHTS_FILE)


def load_weights(module: nn.Module, directory: Path) -> None:
    """Load the state dict of `module` from `WEIGHTS_FILE` in `directory`."""
    with wrap_read_errors(directory / WEIGHTS_FILE):
        module.load_state_dict(load_file(directory / WEIGHTS_FILE))
