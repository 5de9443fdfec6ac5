"""Models, tokenizers and image processors from transformers, at a pinned revision.

Nothing is unpickled, and no code from a model's files or from the Hub is run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, logging

from wormi_ray.storage.model_revisions import describe_error, resolve_source
from wormi_ray.utils.errors import BadInput

# By default transformers downloads and imports compiled kernels for some architectures.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
logging.disable_progress_bar()


def load_config(source: str) -> Any:
    """Load the configuration of `source`: a Hub name or a directory, optionally with `@revision`."""
    return _load_pretrained(AutoConfig, source)


def load_tokenizer(source: str) -> Any:
    """Load the tokenizer of `source`."""
    tokenizer = _load_pretrained(AutoTokenizer, source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers' result when the files are missing
        raise BadInput(f"the model {source} has no tokenizer")
    return tokenizer


def has_image_processor(source: str) -> bool:
    """Return whether `source` has the configuration of an image processor."""
    from transformers.models.auto.image_processing_auto import get_image_processor_config

    name, revision = resolve_source(source)
    with _wrap_load_errors(name):
        return bool(get_image_processor_config(name, revision=revision))


def load_image_processor(source: str) -> Any:
    """Load the image processor of `source`."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return _load_pretrained(AutoImageProcessor, source)


def load_model(auto_class: Any, source: str, dtype: torch.dtype, unused_module: str | None = None) -> Any:
    """Load `source` with the transformers class `auto_class`, in evaluation mode.

    Only the top-level module `unused_module` may lack weights: transformers initializes those at random.
    """
    model, loading_info = _load_pretrained(
        auto_class, source, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    if missing_keys := [
        key for key in loading_info["missing_keys"] if key.partition(".")[0] != unused_module
    ]:
        raise BadInput(f"the model {source} is damaged: it lacks the weights {min(missing_keys)}")
    return model.eval()


def _load_pretrained(auto_class: Any, source: str, **options: Any) -> Any:
    name, revision = resolve_source(source)
    with _wrap_load_errors(name):
        return auto_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


@contextmanager
def _wrap_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise BadInput(f"the model {name} is damaged: {describe_error(error)}") from error
    except (OSError, ValueError) as error:
        raise BadInput(f"can't load the model {name}: {describe_error(error)}") from error
