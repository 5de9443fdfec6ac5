"""Randomly initialized models with their tokenizers, small enough to train in a test."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from errands import CORPUS

VOCABULARY_SIZE = 400
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 4},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4},
    "gemma3_text": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4},
    "phi3": {"num_key_value_heads": 2},
    "gpt2": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": {},
    "falcon": {},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention", "conv"]},
    "mamba": {"state_size": 4},
}


def write_tokenizer(directory, style):
    """Train and save a BPE tokenizer of the given `style`.

    `words` has whole words, `bytes` has subwords, and `metaspace` marks spaces like SentencePiece.
    """
    tokenizer = Tokenizer(models.BPE())
    if style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        alphabet = [chr(code) for code in (9, 10, *range(33, 127))]
        vocabulary_size = 140
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        vocabulary_size = VOCABULARY_SIZE if style == "words" else 290
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(directory)


def write_model(
    directory,
    architecture="llama",
    style="words",
    hidden_size=32,
    layer_count=3,
    auto_class=AutoModelForCausalLM,
    context_length=512,
    **config_overrides,
):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        architecture,
        vocab_size=VOCABULARY_SIZE,
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=layer_count,
        num_attention_heads=4,
        max_position_embeddings=context_length,
        initializer_range=0.1,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        **ARCHITECTURES.get(architecture, {}) | config_overrides,
    )
    auto_class.from_config(config).save_pretrained(directory)
    write_tokenizer(directory, style)
    return str(directory)


def write_embedder(directory):
    return write_model(directory, "bert", layer_count=1, auto_class=AutoModel)


def write_vision_language_model(directory):
    """Save a model with SmolVLM's architecture and 4 tokens per image."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "initializer_range": 0.1}
    config = AutoConfig.for_model(
        "idefics3",
        text_config=sizes
        | {"model_type": "llama", "vocab_size": VOCABULARY_SIZE, "num_hidden_layers": 2, "pad_token_id": 0},
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 512, "patch_size": 32},
        scale_factor=4,
        image_token_id=VOCABULARY_SIZE - 1,
        pad_token_id=0,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    write_tokenizer(directory, "words")
    return str(directory)
