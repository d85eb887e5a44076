"""Timed greedy generation, and how two generations differ."""

import time
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Generation:
    """The new tokens, the logits that chose them, and tokens per second."""

    tokens: list[int]
    logits: tuple[torch.Tensor, ...]
    prefill_rate: float
    decode_rate: float | None  # None: the first token was the last.


class _Clock:
    """A streamer. `generate` hands it the prompt and then each token, once copied to the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: torch.Tensor, new_tokens: int, keep_logits: bool) -> Generation:
    """Prefill lasts until the first new token; decode is the rest."""
    clock = _Clock()
    with torch.no_grad():
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=clock,
            output_logits=keep_logits,
            return_dict_in_generate=True,
        )
    length = prompt.shape[1]
    tokens = result.sequences[0, length:].tolist()
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    decode_rate = (len(tokens) - 1) / (last - first) if len(tokens) > 1 else None
    return Generation(tokens, result.logits or (), length / (first - start), decode_rate)


def describe_difference(ours: Generation, theirs: Generation) -> str:
    """Compares logits only while both had read the same tokens."""
    pairs = list(zip(ours.tokens, theirs.tokens, strict=False))
    same = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
    steps = min(same + 1, len(pairs))
    a, b = (torch.cat(run.logits[:steps]).double() for run in (ours, theirs))
    agreement = f"all {same} agree" if same == len(pairs) else f"the first {same} agree, then part"
    return (
        f"Logits differ by {(a - b).norm() / b.norm():.1e} in relative norm and by at most "
        f"{(a - b).abs().max():.1e}, over {steps} steps.\nGreedy tokens: {agreement}."
    )
