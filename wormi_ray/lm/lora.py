"""Many LoRA adapters on one copy of their base model, selected per sequence of a batch."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftConfig
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from wormi_ray.lm.batch_layout import forward_context
from wormi_ray.lm.model_runner import ModelRunner
from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.utils.errors import BadInput

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (_CONFIG_FILE, _WEIGHTS_FILE)
_KEY_PREFIX = "base_model.model."
_DOWN_SUFFIX = ".lora_A.weight"
_UP_SUFFIX = ".lora_B.weight"
_VARIANTS = ("use_dora", "alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora")
_BASE_PRESERVING_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")

Adapter = dict[str, tuple[Tensor, Tensor]]
"""For each adapted module, A [rank, in_features] and the scaled B [out_features, rank]."""


def check_adapter(directory: Path, base: str) -> None:
    """Raise `BadInput` unless `directory` holds a plain LoRA adapter for the model `base`.

    Only the last path components are compared: a model may be a directory on one machine and a Hub name on
    another.
    """
    adapter_base = _load_config(directory).base_model_name_or_path
    if adapter_base and Path(adapter_base).name != Path(base).name:
        raise BadInput(
            f"the adapter in {directory} is built on {adapter_base}, but the library on {base}. "
            f"If they are the same weights, change base_model_name_or_path in its {_CONFIG_FILE}"
        )
    read_adapter(directory)


def read_adapter(directory: Path) -> Adapter:
    """Load and validate the PEFT adapter in `directory`, with its scale folded into the B matrices."""
    config = _load_config(directory)
    with wrap_read_errors(directory / _WEIGHTS_FILE):
        weights = load_file(directory / _WEIGHTS_FILE)
    module_names = [
        key.removeprefix(_KEY_PREFIX).removesuffix(_DOWN_SUFFIX)
        for key in weights
        if key.endswith(_DOWN_SUFFIX)
    ]
    expected_keys = {
        _KEY_PREFIX + name + suffix for name in module_names for suffix in (_DOWN_SUFFIX, _UP_SUFFIX)
    }
    if mismatched_keys := weights.keys() ^ expected_keys:
        raise BadInput(
            f"the adapter in {directory} is not a plain LoRA: "
            f"the weight {min(mismatched_keys)} is unexpected or missing"
        )
    if not (weights and all(weight.isfinite().all() for weight in weights.values())):
        raise BadInput(f"the adapter in {directory} has no weights, or weights that are NaN or infinite")
    adapter = {}
    for name in module_names:
        down = weights[_KEY_PREFIX + name + _DOWN_SUFFIX]
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)
        scale = alpha / len(down) ** (0.5 if config.use_rslora else 1)
        adapter[name] = (down, weights[_KEY_PREFIX + name + _UP_SUFFIX] * scale)
    return adapter


def _load_config(directory: Path) -> Any:
    for name in ADAPTER_FILES:
        if not (directory / name).is_file():
            raise BadInput(f"{directory} has no {name}: PEFT's save_pretrained writes it")
    with wrap_read_errors(directory / _CONFIG_FILE):
        config: Any = PeftConfig.from_pretrained(str(directory))
    if config.peft_type != "LORA":
        raise BadInput(
            f"the adapter in {directory} is not a LoRA: peft_type is {config.peft_type}, expected LORA"
        )
    unsupported_options = [name for name in _VARIANTS if getattr(config, name, None)]
    if config.init_lora_weights not in _BASE_PRESERVING_INITIALIZATIONS:
        unsupported_options.append("init_lora_weights")
    if unsupported_options:
        option = unsupported_options[0]
        raise BadInput(
            f"the adapter in {directory} is not a plain LoRA: "
            f"{option}={getattr(config, option)!r} is not supported"
        )
    return config


def attach_adapters(runner: ModelRunner, directories: Mapping[str, Path]) -> int:
    """Load the adapters in `directories` by name, so that `runner` applies each sequence's `adapter`.

    Returns the number of layers below the lowest adapted module.
    """
    adapters_by_module: dict[nn.Module, dict[str | None, tuple[Tensor, Tensor]]] = defaultdict(dict)
    layer_modules = set(runner.layers.modules())
    linear_modules = {
        module_name: module
        for module_name, module in runner.model.named_modules()
        if module in layer_modules and isinstance(module, nn.Linear | Conv1D)
    }
    for name, directory in directories.items():
        for module_name, (down, up) in read_adapter(directory).items():
            linear_module = linear_modules.get(module_name)
            if linear_module is None or _get_feature_counts(linear_module) != (down.shape[-1], len(up)):
                raise BadInput(
                    f"the adapter in {directory} changes {module_name} with {down.shape[-1]} inputs and "
                    f"{len(up)} outputs, which fits no layer of {runner.source}"
                )
            # Copy the weights, since their file is memory-mapped and may be replaced.
            adapters_by_module[linear_module][name] = (
                down.T.to(runner.device, runner.dtype, copy=True),
                up.T.contiguous().to(runner.device, runner.dtype, copy=True),
            )
    for module, adapters in adapters_by_module.items():
        module.register_forward_hook(partial(_apply_adapters, adapters))
    return runner.count_layers_below(adapters_by_module)


def _get_feature_counts(layer: Any) -> tuple[int, int]:
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def _apply_adapters(
    adapters: Mapping[str | None, tuple[Tensor, Tensor]], _: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> None:
    """Add each sequence's low-rank update to its rows of `output`, in place."""
    names, row_counts = forward_context.get().adapter_groups
    if any(names):
        input_groups = inputs[0].flatten(end_dim=-2).split_with_sizes(row_counts)
        output_groups = output.view(-1, output.shape[-1]).split_with_sizes(row_counts)
        for name, input_rows, output_rows in zip(names, input_groups, output_groups, strict=True):
            if name in adapters:
                down, up = adapters[name]
                output_rows.addmm_(input_rows.mm(down), up)
