"""A mixed-precision optimizer, and the worker threads that compute its gradients."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import get_scheduler

from wormi_ray.torch_utils.training import check_finite

BETAS = (0.8, 0.98)


class MixedPrecisionAdamW:
    """AdamW on fp32 master weights, since bf16 would round small updates to zero.

    The learning rate of LoRA's B matrices is multiplied by `lora_b_ratio` (LoRA+). `decay` names a
    learning rate schedule of transformers.
    """

    def __init__(
        self, model: torch.nn.Module, step_count: int, learning_rate: float, lora_b_ratio: float, decay: str
    ) -> None:
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._weights: list[Tensor] = list(trainable.values())
        self._master_weights = [weight.detach().float() for weight in self._weights]
        weights_by_rate = defaultdict(list)
        for name, master_weight in zip(trainable, self._master_weights, strict=True):
            weights_by_rate[learning_rate * (lora_b_ratio if ".lora_B." in name else 1)].append(master_weight)
        groups = [{"params": master_weights, "lr": rate} for rate, master_weights in weights_by_rate.items()]
        self._optimizer = torch.optim.AdamW(groups, betas=BETAS, weight_decay=0, fused=True)
        self._scheduler = get_scheduler(decay, self._optimizer, min(10, step_count // 10), step_count)

    def compute_gradients(self, loss: Tensor) -> Sequence[Tensor]:
        """Return the gradient of the scalar `loss` for each trainable weight, without accumulating it."""
        check_finite(loss)
        return torch.autograd.grad(loss, self._weights, allow_unused=True, materialize_grads=True)

    def step(self, micro_batch_gradients: Sequence[Sequence[Tensor]]) -> None:
        """Sum `micro_batch_gradients`, clip the sum to norm 1, and update the weights."""
        for master_weight, first_gradient, *other_gradients in zip(
            self._master_weights, *micro_batch_gradients, strict=True
        ):
            master_weight.grad = sum(other_gradients, first_gradient.float()).contiguous()
        torch.nn.utils.clip_grad_norm_(self._master_weights, 1.0, foreach=True)
        self._optimizer.step()
        self._scheduler.step()
        with torch.no_grad():
            torch._foreach_copy_(self._weights, self._master_weights)


@contextmanager
def open_worker_threads(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `worker_count` threads, among which torch's intra-op threads are divided.

    Small matrices gain little from intra-op parallelism, which synchronizes at every operation. Running
    whole episodes in parallel scales better.
    """
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(max(original_thread_count // worker_count, 1))
    try:
        with ThreadPoolExecutor(worker_count, initializer=torch.get_num_threads) as pool:
            yield pool
    finally:
        torch.set_num_threads(original_thread_count)
