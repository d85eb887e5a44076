"""Trains a Qwen3.5-shaped model twice, with and without deltakern, and plots both losses.

    python examples/finetune.py --plot loss.png
    python examples/finetune.py --model Qwen/Qwen3.5-0.8B --device cuda --bfloat16 --rate 2e-5

The text is the Python language reference that ships with Python as `pydoc_data.topics`
(copyright Python Software Foundation, under the PSF License). Needs `deltakern[bench]`.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure

import deltakern.transformers

SMALL_QWEN: dict[str, Any] = {
    "vocab_size": 256,  # One token for each byte.
    "num_hidden_layers": 4,  # Three of linear attention, then one of full.
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def load_model(name: str | None) -> Any:
    """The checkpoint, or else the small model, whose random weights are the same every time."""
    torch.manual_seed(0)
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**SMALL_QWEN))
    for key, parameter in model.named_parameters():
        if key.endswith("dt_bias"):  # By default the state is forgotten within a token or two.
            torch.nn.init.uniform_(parameter, -7, -2)
    return model


def load_batches(options: argparse.Namespace) -> torch.Tensor:
    """[steps, batch, length] tokens, from seeded places in the text."""
    text = "\n".join(topics.values())
    if options.model is None:
        tokens = torch.tensor(list(text.encode()))
    else:
        tokens = torch.tensor(
            transformers.AutoTokenizer.from_pretrained(options.model).encode(text)
        )
    windows = tokens.unfold(0, options.length, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (options.steps, options.batch), generator=generator)]


def train(label: str, batches: torch.Tensor, options: argparse.Namespace) -> list[float]:
    """An ordinary training loop: nothing in it knows of deltakern. Returns each step's loss."""
    model = load_model(options.model).to(options.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.rate)
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, len(batches) // 10, len(batches)
    )
    losses, seconds = [], []
    for tokens in batches.to(options.device):
        start = time.perf_counter()
        with torch.autocast(options.device, torch.bfloat16, enabled=options.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    speed = batches[0].numel() / sorted(seconds)[len(seconds) // 2]
    print(f"{label}: loss {losses[0]:.4f} to {losses[-1]:.4f}, {speed:.0f} tokens/s")
    return losses


def plot(unpatched: list[float], patched: list[float], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4.2), dpi=90, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    top.plot(unpatched, color="#e08a1e", linewidth=3, label="transformers")
    top.plot(patched, color="#0b5cad", linewidth=1, label="with deltakern's patch()")
    top.set_ylabel("Loss")
    top.legend()
    bottom.plot([a - b for a, b in zip(patched, unpatched, strict=True)], "k", linewidth=1)
    bottom.set(xlabel="Step", ylabel="Difference")
    figure.savefig(path)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv: Sequence[str] | None = None) -> tuple[list[float], list[float]]:
    """Returns the unpatched and the patched losses."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", help="a hub name or a folder; default: a small model with random weights")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--bfloat16", action="store_true", help="train under autocast")
    add("--steps", type=positive, default=200)
    add("--batch", type=positive, default=4)
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--rate", type=float, default=2e-3, help="the highest learning rate")
    add("--plot", type=Path, default=Path("loss.png"))
    options = parser.parse_args(argv)
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    batches = load_batches(options)
    unpatched = train("unpatched", batches, options)
    deltakern.transformers.patch(*(["qwen3_5"] if options.model is None else []))
    try:
        patched = train("patched", batches, options)
    finally:
        deltakern.transformers.unpatch()
    largest = max(abs(a - b) for a, b in zip(patched, unpatched, strict=True))
    print(f"largest difference: {largest:.1e}")
    plot(unpatched, patched, options.plot)
    return unpatched, patched


if __name__ == "__main__":
    main()
