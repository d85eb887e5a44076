"""Two-layer models of each patched family, with seeded weights."""

import importlib
import inspect

import pytest
import torch
import transformers

from deltakern.transformers import MODELS

VOCABULARY = 97

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HYBRID = {
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
_GDN = {
    **_HYBRID,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_EXPERTS = {
    "experts_implementation": "eager",
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_QWEN4 = {
    **_GDN,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 256,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 1,
}
_LFM = _HYBRID | {"layer_types": ["conv", "full_attention"], "conv_bias": True}
_FAMILIES = {
    "qwen3_5": ("Qwen3_5", _GDN),
    "qwen3_5_moe": ("Qwen3_5Moe", _GDN | _EXPERTS),
    "qwen3_next": ("Qwen3Next", _GDN | _EXPERTS),
    "olmo_hybrid": ("OlmoHybrid", _GDN | {"linear_key_head_dim": 96, "linear_value_head_dim": 192}),
    "qwen4": ("Qwen4", _QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4_moe": ("Qwen4Moe", _QWEN4 | _EXPERTS | _NGRAMS),
    "qwen4_exp": ("Qwen4Exp", _QWEN4 | _EXPERTS | _NGRAMS),
    "kimi_linear": (
        "KimiLinear",
        {
            **_HYBRID,
            "mlp_layer_types": ["dense", "dense"],
            "kv_lora_rank": 16,
            "linear_num_heads": 2,
            "linear_head_dim": 64,
        },
    ),
    "mamba2": (
        "Mamba2",
        {"num_heads": 4, "head_dim": 32, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    ),
    "lfm2": ("Lfm2", _LFM),
    "lfm3": ("Lfm3", _LFM | {"head_dim": 32}),
}

CONV_ONLY = ("mamba2", "lfm2", "lfm3")
PRESENT = tuple(
    name for name in MODELS if hasattr(transformers, f"{_FAMILIES[name][0]}ForCausalLM")
)

_absent = pytest.mark.skip(reason=f"transformers {transformers.__version__} has no such model")
each_family = pytest.mark.parametrize(
    "family", [name if name in PRESENT else pytest.param(name, marks=_absent) for name in MODELS]
)


def model_file(family="qwen3_5"):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def prompt(device, batch, tokens):
    generator = torch.Generator().manual_seed(2)
    return torch.randint(3, VOCABULARY, (batch, tokens), generator=generator).to(device)


def logits_by_part(model, tokens, lengths):
    """Feeds `tokens` through one cache, in parts of these lengths."""
    accepted = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache", "cache_params", "past_key_values") if name in accepted)
    cache, logits = None, []
    for part in tokens.split(lengths, dim=1):
        output = model(part, use_cache=True, **{name: cache})
        cache = output[name]
        logits.append(output.logits)
    return logits


def build(family, device, dtype=torch.float32, **changes):
    prefix, sizes = _FAMILIES[family]
    model_class = getattr(transformers, f"{prefix}ForCausalLM")
    torch.manual_seed(1)
    model = model_class(model_class.config_class(**_COMMON | sizes | changes))
    for name, parameter in model.named_parameters():
        # The default rates forget within a token or two, which would hide a wrong state.
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -4, -1)
        elif "conv" in name and parameter.ndim == 3:
            torch.nn.init.normal_(parameter, std=0.5)
    model.generation_config.eos_token_id = None
    return model.to(device, dtype).eval()
