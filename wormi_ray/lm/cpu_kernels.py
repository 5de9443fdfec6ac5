"""Matrix products with few rows, in the shapes for which MKL and oneDNN are fast."""

import torch
from torch import Tensor, nn

_MAX_TRANSPOSED_ROWS = 96


def count_padding_rows(row_count: int, device: torch.device, dtype: torch.dtype) -> int:
    """Return the number of padding rows to append to a batch of `row_count` rows."""
    if device.type != "cpu":
        return 0
    if dtype == torch.float32:
        # MKL multiplies a single row on one thread.
        return int(row_count == 1 and torch.get_num_threads() > 1)
    # oneDNN compiles a kernel per shape. Without rounding up, training slows to half speed in minutes.
    return -row_count % min(2 ** max(row_count.bit_length() - 4, 0), 64)


def apply_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Apply `layer` to fp32 `inputs` [..., in_features] on a CPU.

    MKL divides the rows of the left operand among its threads, so for few rows the weight is that operand.
    """
    row_count = inputs.numel() // inputs.shape[-1]
    if row_count > _MAX_TRANSPOSED_ROWS or torch.get_num_threads() == 1:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (
        torch.mm(layer.weight, inputs.reshape(row_count, -1).T).T.contiguous().view(*inputs.shape[:-1], -1)
    )
    return outputs if layer.bias is None else outputs + layer.bias
