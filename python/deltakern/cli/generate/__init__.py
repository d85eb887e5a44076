"""`deltakern generate`: a transformers model, with its linear-attention layers on our kernels."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

import deltakern
import deltakern.transformers
from deltakern.cli import devices
from deltakern.cli.errors import UsageError, one_line
from deltakern.cli.generate import demo, loading
from deltakern.cli.generate.decoding import Generation, describe_difference, generate
from deltakern.cli.tables import Table


def run(options: argparse.Namespace) -> int:
    """Prints the text, the speeds and the kernels that ran."""
    prompt = _prompt(options)
    device = devices.choose(options.device)
    dtype = options.dtype or ("bfloat16" if device == "cuda" else "float32")
    if options.threads:
        torch.set_num_threads(options.threads)
    if device == "cuda":
        # cuDNN's attention builds a plan for each new length, and decoding has one for each token.
        torch.backends.cuda.enable_cudnn_sdp(False)
    # Its warnings here are advice to install other kernel libraries.
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with loading.gpu_libraries_hidden(device == "cpu"):
        model, tokenizer = _model(options, getattr(torch, dtype))
        tokens = loading.encode(tokenizer, prompt, options.raw, options.prompt_tokens)
        _check_fit(model, tokens, options.max_new_tokens)
        where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
        threads = f" (threads: {torch.get_num_threads()})" * (device == "cpu")
        print(f"{type(model).__name__} in {dtype} on {where}{threads}.\n", flush=True)
        try:
            _generate_and_report(model.to(device), tokenizer, tokens.to(device), options)
        except torch.OutOfMemoryError as error:
            raise UsageError(one_line(error, 200)) from None
    return 0


def _prompt(options: argparse.Namespace) -> str:
    if options.demo:
        if options.prompt is not None:
            raise UsageError("--demo takes the place of MODEL: give it a PROMPT at most")
        if options.layers and options.layers < 4:  # transformers' cache needs an attention layer.
            raise UsageError("--layers must be 4 or more, to include a full-attention layer")
        return demo.PROMPT if options.model is None else str(options.model)
    if options.layers:
        raise UsageError("--layers goes with --demo only")
    if options.model is None or (options.prompt is None and not options.prompt_tokens):
        raise UsageError("give a MODEL and a PROMPT, or --demo")
    return demo.PROMPT if options.prompt is None else str(options.prompt)


def _model(options: argparse.Namespace, dtype: torch.dtype) -> tuple[Any, Any]:
    if not options.demo:
        return loading.load(options.model, dtype)
    layers = options.layers or 4
    print(
        f"Demo: {layers} layers at Qwen3.5-0.8B's sizes (it has 24), with a vocabulary of bytes.\n"
        "The weights are RANDOM, so the text is gibberish.",
        flush=True,
    )
    return demo.build_demo(layers, dtype)


def _check_fit(model: Any, tokens: torch.Tensor, new_tokens: int) -> None:
    """A token or position past an embedding table is an IndexError, or a fault on a GPU."""
    config = model.config.get_text_config()
    if (highest := int(tokens.max())) >= config.vocab_size:
        raise UsageError(f"the tokenizer gave token {highest}; the model has {config.vocab_size}")
    length = tokens.shape[1] + new_tokens
    limit = getattr(config, "max_position_embeddings", None)
    if limit and length > limit:
        raise UsageError(f"the prompt and the new tokens come to {length}; the model takes {limit}")


@contextlib.contextmanager
def _patched(patch: bool) -> Iterator[None]:
    if not patch:
        yield
        return
    deltakern.reset_counters()
    deltakern.transformers.patch()
    try:
        with deltakern.set_profiling(True):
            yield
    finally:
        deltakern.transformers.unpatch()


def _generate_and_report(
    model: Any, tokenizer: Any, tokens: torch.Tensor, options: argparse.Namespace
) -> None:
    ours: list[Generation] = []
    theirs: list[Generation] = []
    sides = {True: ours, False: theirs} if options.compare else {True: ours}
    if options.compare or tokens.is_cuda:
        for patch in sides:
            with _patched(patch):
                generate(model, tokens, min(3, options.max_new_tokens), keep_logits=False)
    for _ in range(options.repeat):
        for patch, generations in sides.items():
            with _patched(patch):
                generations.append(generate(model, tokens, options.max_new_tokens, options.compare))

    print(tokenizer.decode(ours[0].tokens, skip_special_tokens=True), end="\n\n")
    prefill = f"Prefill, {tokens.shape[1]} tokens>"
    decode = f"Decode, {len(ours[0].tokens) - 1} tokens>"
    speeds = Table(["Tokens per second", prefill, decode])
    speeds.add("deltakern", *(f"{rate:.1f}" for rate in _rates(ours)))
    if theirs:
        speeds.add(loading.unpatched_name(), *(f"{rate:.1f}" for rate in _rates(theirs)))
        ratios = zip(_rates(ours), _rates(theirs), strict=False)
        speeds.add("speed-up", *(f"{a / b:.2f}x" for a, b in ratios))
    print(speeds.text(), end="\n\n")
    if theirs:
        print(describe_difference(ours[0], theirs[0]), end="\n\n")
    print(_kernels_that_ran(model))


def _rates(generations: Sequence[Generation]) -> list[float]:
    """The median rate of prefill and, if there was any, of decode."""
    prefill = [generation.prefill_rate for generation in generations]
    decode = [generation.decode_rate for generation in generations if generation.decode_rate]
    return [statistics.median(rates) for rates in (prefill, decode) if rates]


def _kernels_that_ran(model: Any) -> str:
    table = Table(["Op", "Kernel", "Calls>"])
    for kernel in deltakern.kernels():
        if kernel.launches:
            table.add(kernel.op, kernel.name, str(kernel.launches))
    if table.lines:
        return table.text()
    return f"No kernel of deltakern ran: this {type(model).__name__} has no layer that it computes."
