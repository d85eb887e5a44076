"""Loads a checkpoint and turns a prompt into its tokens."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from deltakern.cli.errors import UsageError, one_line

_GPU_LIBRARIES = ("fla", "causal_conv1d")


@contextlib.contextmanager
def gpu_libraries_hidden(hide: bool) -> Iterator[None]:
    """A model file takes any installed GPU library as it is imported, and then fails on a CPU."""
    names = [name for name in _GPU_LIBRARIES if hide and name not in sys.modules]
    sys.modules.update(dict.fromkeys(names, None))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def unpatched_name() -> str:
    """What a loaded model runs on when it is not patched."""
    libraries = [name for name in _GPU_LIBRARIES if sys.modules.get(name)]
    return f"unpatched ({' and '.join(libraries) or 'torch code'})"


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """Returns (model, tokenizer). Of a multimodal checkpoint, only the language model is loaded."""
    path = Path(name)
    if path.exists() and not (path / "config.json").is_file():
        raise UsageError(f"{name} is not a model's folder: it has no config.json")
    if not path.exists() and (path.is_absolute() or name.startswith(".")):
        raise UsageError(f"there is no folder {name}")
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, safetensors and tokenizers each raise their own kinds.
        message = f"cannot load {name} ({one_line(error, 250)}); --demo needs no download"
        raise UsageError(message) from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise.
        raise UsageError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.eval(), tokenizer


def encode(tokenizer: Any, prompt: str, raw: bool, length: int | None) -> torch.Tensor:
    """The prompt as [1, T]. With `length`, its tokens are repeated or cut to that many."""
    if tokenizer.chat_template and not raw and length is None:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
    else:
        encoded = tokenizer(prompt)
    tokens = list(encoded["input_ids"])
    if not tokens:
        raise UsageError("the prompt has no tokens: it is empty, or the model has no tokenizer")
    if length is not None:
        tokens = (tokens * -(-length // len(tokens)))[:length]
    return torch.tensor([tokens])
