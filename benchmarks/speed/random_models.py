"""Randomly initialized models with a locally trained tokenizer, so that nothing is downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast


def _make_llama_config(
    hidden_size: int, layer_count: int, head_count: int, intermediate_size: int, vocabulary_size: int
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "num_key_value_heads": min(head_count // 2, 8),
        "intermediate_size": intermediate_size,
        "vocab_size": vocabulary_size,
        "tie_word_embeddings": True,
    }


MODEL_CONFIGS = {
    "small": _make_llama_config(64, 4, 4, 128, 1024),
    "1B": _make_llama_config(2048, 16, 32, 8192, 128_256),
    "3B": _make_llama_config(3072, 28, 24, 8192, 128_256),
    "embedder": {"model_type": "bert", "hidden_size": 48, "num_hidden_layers": 1, "vocab_size": 1024},
}


def write_model(directory: Path, config_name: str, texts: Sequence[str], device: str) -> str:
    """Save a model of `MODEL_CONFIGS[config_name]` and a tokenizer trained on `texts`. Return the path."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 1000, special_tokens=["<s>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, bos_token="<s>").save_pretrained(directory)
    torch.manual_seed(0)
    with torch.device(device):
        auto_class = AutoModel if config_name == "embedder" else AutoModelForCausalLM
        auto_class.from_config(
            AutoConfig.for_model(**MODEL_CONFIGS[config_name]), dtype=torch.bfloat16
        ).save_pretrained(directory)
    return str(directory)
