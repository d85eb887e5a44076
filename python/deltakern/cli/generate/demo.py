"""A model that needs no download: Qwen3.5-0.8B's layers, with seeded random weights."""

import math
from typing import Any

import tokenizers
import torch
import transformers

PROMPT = "Linear attention keeps a state of fixed size, however long the text grows. "

_LAYER_SIZES: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
}


def byte_tokenizer() -> Any:
    """One token for each byte of UTF-8."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: i for i, symbol in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def build_demo(layers: int, dtype: torch.dtype) -> tuple[Any, Any]:
    """Returns (model, tokenizer). Every fourth layer has full attention, as in the real model."""
    tokenizer = byte_tokenizer()
    config = transformers.Qwen3_5TextConfig(
        **_LAYER_SIZES,
        num_hidden_layers=layers,
        vocab_size=len(tokenizer),
        # With tied random weights, every token would only predict itself.
        tie_word_embeddings=False,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        _make_the_state_matter(model)
    letters = set(tokenizer.encode("abcdefghijklmnopqrstuvwxyz "))
    model.generation_config.suppress_tokens = sorted(set(range(len(tokenizer))) - letters)
    return model.eval(), tokenizer


def _make_the_state_matter(model: torch.nn.Module) -> None:
    """The default weights forget within a token or two, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            parameter.uniform_(math.log(1e-3), math.log(1e-1))
        elif name.endswith("conv1d.weight"):
            parameter.normal_(std=0.5)
