"""What a call becomes once its device is known: custom calls, or the form written in JAX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from deltakern._errors import FallbackError, UnsupportedError, warn_fallback
from deltakern._settings import get_strict
from deltakern.jax._call import GRAD, OLD, PLAIN, Arrays, Call, Options, Outlines, outline
from deltakern.jax._custom_call import custom_call, settings, why_unavailable


def lowering(platform: str) -> Callable[..., Any]:
    def lower(context: Any, *operands: Any, call: Call) -> Any:
        def compute(*values: Array) -> list[Array]:
            arrays = call.named(values)
            if is_plain(call, platform):
                made = _plain_backward(call, arrays) if call.backward else _plain(call, arrays)
            else:
                made = _native(call, arrays, platform)
            return [made[name].astype(like.dtype) for name, like in call.results]

        # How the arrays are sharded, and over which axes of a `shard_map` they vary, is settled.
        bare = context.replace(
            avals_in=[jax.core.ShapedArray(*outline(aval)) for aval in context.avals_in],
            avals_out=[jax.core.ShapedArray(*outline(aval)) for aval in context.avals_out],
        )
        return mlir.lower_fun(compute, multiple_results=True)(bare, *operands)

    return lower


def is_plain(call: Call, platform: str) -> bool:
    """Raises or warns if the plain form has to stand in for what was asked."""
    kernel, _, backend, invariant = call.choice
    reason = "it was asked for" if kernel == PLAIN else why_unavailable(platform)
    if reason is None:
        return False
    prefix = f"{call!r}: the plain JAX form"
    if invariant:
        raise UnsupportedError(f"{prefix} has no invariant mode, and must run as {reason}")
    if kernel == PLAIN:
        return True
    if kernel is not None or backend != "auto":
        raise UnsupportedError(f"{prefix} must run in place of {kernel or backend!r}, as {reason}")
    if platform in ("cpu", "cuda"):
        message = f"{prefix} stands in on {platform}, and is much slower: {reason}"
        if get_strict():
            raise FallbackError(message)
        warn_fallback(message)
    return True


def _native(call: Call, arrays: Arrays, platform: str) -> Arrays:
    operation = call.operation

    def run(op: str, inputs: Arrays, options: Options, results: Outlines) -> Arrays:
        options = {**options, **settings(op, call.choice)}
        replaces = dict(call.replaces)
        return custom_call(platform, inputs, options, results, replaces, operation.spellings)

    if call.backward:
        return operation.gradients(run, arrays, call.options, dict(call.results))
    return run(operation.name, arrays, call.options, dict(call.results))


def _plain(call: Call, arrays: Arrays) -> Arrays:
    old = {OLD + result: arrays[source] for result, source in call.replaces}
    return call.operation.plain(arrays | old, call.options, dict(call.results))


def _plain_backward(call: Call, arrays: Arrays) -> Arrays:
    """Recomputes the forward pass, as the library's kernels do."""
    incoming = {name.removeprefix(GRAD): x for name, x in arrays.items() if name.startswith(GRAD)}
    inputs = {name: x for name, x in arrays.items() if not name.startswith(GRAD)}
    results = {name: outline(x) for name, x in incoming.items()}

    def forward(varied: Mapping[str, Array]) -> Arrays:
        made = call.operation.plain({**inputs, **varied}, call.options, results)
        return {name: made[name].astype(like.dtype) for name, like in results.items()}

    wanted = [name.removeprefix(GRAD) for name, _ in call.results]
    (gradients,) = jax.vjp(forward, {name: inputs[name] for name in wanted})[1](incoming)
    return {GRAD + name: gradient for name, gradient in gradients.items()}
