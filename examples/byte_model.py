"""What dragon.py and hybrid.py share: train on bytes, then decode and compare with prefill.

The text is the Python language reference that ships with Python as `pydoc_data.topics`
(copyright Python Software Foundation, under the PSF License).
"""

import argparse
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

VOCABULARY = 256

# A model maps tokens, [B, T], and a cache to logits. It keeps in the cache, which starts empty,
# whatever its next call needs.
Cache = dict[Any, Any]


def train(model: nn.Module, windows: Tensor, steps: int, batch: int) -> list[float]:
    """Returns each step's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for step in range(steps):
        tokens = windows[torch.randint(len(windows), (batch,))]
        logits = model(tokens[:, :-1], {})
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % 20 == 0 or step == steps - 1:
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


@torch.no_grad()
def generate(model: nn.Module, prompt: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Prefills the prompt, then samples token by token. Returns all tokens and their logits."""
    cache: Cache = {}
    tokens, logits = [prompt], [model(prompt, cache)]
    for _ in range(count):
        tokens.append(torch.multinomial((logits[-1][:, -1] / 0.7).softmax(-1), 1))
        logits.append(model(tokens[-1], cache))
    return torch.cat(tokens, 1), torch.cat(logits, 1)


def run(
    make_model: Callable[[], nn.Module], description: str | None, argv: Sequence[str] | None
) -> tuple[list[float], float]:
    """Returns the losses, and the largest difference between decode's logits and prefill's."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=200)
    add("--batch", type=int, default=8)
    add("--length", type=int, default=128, help="tokens in a sequence")
    options = parser.parse_args(argv)
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=options.device)
    if options.steps < 1 or options.batch < 1 or not 1 <= options.length < len(text):
        parser.error(f"expected counts above 0, and a length below {len(text)}")

    torch.manual_seed(0)
    model = make_model().to(options.device)
    losses = train(model, text.unfold(0, options.length + 1, 1), options.steps, options.batch)
    prompt = torch.tensor([list(b"The value of ")], device=options.device)
    tokens, decoded = generate(model, prompt, options.length)
    with torch.no_grad():
        difference = float((decoded - model(tokens, {})).abs().max())
    print(repr(bytes(tokens[0].tolist()).decode(errors="replace")))
    print(f"largest difference between the logits of decode and prefill: {difference:.1e}")
    return losses, difference
