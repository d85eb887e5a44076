"""An op of the library as JAX's users call it. bindings/common/ops.cpp names its arguments."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deltakern import _native
from deltakern._errors import Planned, refuse_new_pool
from deltakern._spellings import SPELLINGS
from deltakern.jax._call import (
    GRAD,
    OLD,
    PLAIN,
    Arrays,
    Call,
    Choice,
    Options,
    Outline,
    Outlines,
    Runner,
    outline,
)
from deltakern.jax._custom_call import rehearse, settings
from deltakern.jax._lowering import is_plain
from deltakern.jax._primitives import bind

# Takes the inputs, the options and the results that are wanted. It may return more, and wider ones.
PlainForm = Callable[[Arrays, Options, Outlines], Arrays]
# A new result, the array that it replaces, or None for no result.
Target = Outline | Array | None


class Operation:
    def __init__(
        self,
        name: str,
        plain: PlainForm,
        *,
        weights: str = "",
        advances: Mapping[str, str] | None = None,
        required_gradients: str = "",
        has_backward: bool = True,
        spellings: Mapping[str, str] = SPELLINGS,
    ) -> None:
        """`weights` lists the inputs that have no batch axis.

        `advances` gives, for a result, the input that may be the array it replaces.
        `required_gradients` lists those that the library always writes. If the library has no
        backward pass, the plain form is differentiated.
        """
        self.name = name
        self.plain = plain
        self.weights = frozenset(weights.split())
        self.has_backward = has_backward
        self.spellings = spellings
        self._advances = advances or {}
        self._required_gradients = required_gradients.split()

    # ---- Calls ----

    def call(
        self,
        inputs: Mapping[str, Array | None],
        options: Options,
        targets: Mapping[str, Target],
        kernel: str | None,
        backward_kernel: str | None = None,
        error_flag: jax.Ref | None = None,
    ) -> Arrays:
        """Leaves out every argument that is None."""
        for name, value in (("kernel", kernel), ("backward_kernel", backward_kernel)):
            if value is not None and not isinstance(value, str):
                raise TypeError(f"{self.name}: {name}: expected a kernel's name, got {value!r}")
        choice = Choice(kernel, backward_kernel, _native.get_backend(), _native.get_invariant())
        if error_flag is None:
            return self.apply(inputs, options, targets, choice)
        if not isinstance(error_flag, jax.Ref) or error_flag.dtype != np.int32:
            raise TypeError(
                f"{self.name}: error_flag: expected an int32 jax.Ref, got {error_flag!r}"
            )
        no_faults = jnp.zeros((), np.int32)
        results = self.apply(inputs, options, {**targets, "error_flag": no_faults}, choice)
        error_flag[...] |= results.pop("error_flag")
        return results

    def apply(
        self,
        inputs: Mapping[str, Array | None],
        options: Options,
        targets: Mapping[str, Target],
        choice: Choice,
    ) -> Arrays:
        arrays = {name: array for name, array in inputs.items() if array is not None}
        results, replaces = {}, {}
        for name, target in targets.items():
            if target is None:
                continue
            results[name] = outline(target)
            if not isinstance(target, Outline):
                source = self._advances.get(name, "")
                replaces[name] = source if arrays.get(source) is target else OLD + name
                arrays[replaces[name]] = target
        plain = {name: self._option(name, x) for name, x in options.items() if x is not None}
        typed = tuple((name, value, type(value)) for name, value in plain.items())
        call = Call(self, (*arrays,), typed, (*results.items(),), (*replaces.items(),), choice)
        outlines = tuple(map(outline, arrays.values()))
        _validate(call, outlines)
        if _native.get_explaining():
            _explain(call, outlines, next(iter(arrays.values())))
        return dict(zip(results, bind(call, [*arrays.values()]), strict=True))

    def array(self, name: str, value: object) -> Array:
        if not isinstance(value, Array | np.ndarray):
            raise TypeError(f"{self.name}: {name}: expected an array, got {type(value).__name__}")
        return value if isinstance(value, Array) else jnp.asarray(value)

    def arrays(self, required: str, **values: object) -> Arrays:
        """Those that are given, which those that `required` lists must be."""
        needed = required.split()
        return {n: self.array(n, x) for n, x in values.items() if x is not None or n in needed}

    def target(self, name: str, given: object, new: Outline | None) -> Target:
        """For an argument that is True for a new result, False for none, or an array to replace.

        `new` is None where an input is at fault, which the library says before it needs a result.
        """
        if given is None or isinstance(given, bool):
            return new if given else None
        return self.array(name, given)

    def output(self, out: object, new: Outline | None) -> Target:
        return new if out is None else self.array("out", out)

    def final_state(self, given: object, inputs: Arrays, new: Outline | None) -> Target:
        if given is True and ("read_slots" in inputs or "write_slots" in inputs):
            refuse_new_pool(self.name)
        return self.target("final_state", given, new)

    def _option(self, name: str, value: object) -> object:
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise ValueError(f"{self.name}: {name}: expected 64 bits at most, got {value}")
        if type(value) not in (bool, int, float, str):
            raise TypeError(
                f"{self.name}: {name}: expected a Python number or string, which `jit` must hold "
                f"static, got {type(value).__name__}"
            )
        return value

    # ---- Gradients ----

    def objection(self, call: Call) -> str | None:
        """Why this call has no gradient."""
        if "final_state" in dict(call.replaces) and any(x.endswith("_slots") for x in call.inputs):
            return (
                "a call that writes a pool through slots has no gradient. "
                "Take a new final state, and store its rows with `.at`"
            )
        return None

    def parts(self, call: Call) -> Callable[[Arrays], list[Array]] | None:
        """The call in terms of other ops, if it is to be differentiated through those."""
        return None

    def gradients(self, run: Runner, arrays: Arrays, options: Options, wanted: Outlines) -> Arrays:
        """The results of a backward call, from the library's `<name>_backward`."""
        results = {GRAD + x: outline(arrays[x]) for x in self._required_gradients if x in arrays}
        results |= wanted
        state = wanted.get("grad_initial_state")
        if state is not None:
            rows = count_sequences(next(iter(arrays.values())), arrays)
            results["grad_initial_state"] = Outline((rows, *state.shape[1:]), state.dtype)
        gradients = run(f"{self.name}_backward", arrays, options, results)
        if state is not None:
            gradients["grad_initial_state"] = _into_pool(gradients["grad_initial_state"], arrays)
        return gradients


def count_sequences(tokens: Array, inputs: Arrays) -> int:
    return max(inputs["cu_seqlens"].size - 1, 0) if "cu_seqlens" in inputs else tokens.shape[0]


def _into_pool(rows: Array, arrays: Arrays) -> Array:
    """The library gives a row per sequence: zeros for padding, but not for a fresh start."""
    if "fresh" in arrays:
        rows = jnp.where(arrays["fresh"].reshape(-1, *[1] * (rows.ndim - 1)), 0, rows)
    slots = arrays.get("read_slots", arrays.get("write_slots"))
    if slots is None:
        return rows
    return jnp.zeros_like(arrays["initial_state"]).at[slots].add(rows, mode="drop")


def _rehearse(call: Call, inputs: tuple[Outline, ...], platform: str, choice: Choice) -> Any:
    operation = call.operation
    options = {**call.options, **settings(operation.name, choice)}
    results, replaces = dict(call.results), dict(call.replaces)
    return rehearse(platform, call.named(inputs), options, results, replaces, operation.spellings)


@functools.lru_cache(maxsize=1024)
def _validate(call: Call, inputs: tuple[Outline, ...]) -> None:
    """The library's own checks, for every device: the reference takes any valid call."""
    _rehearse(call, inputs, "cpu", Choice(None, None, "reference", False))


def _explain(call: Call, inputs: tuple[Outline, ...], first: Array) -> None:
    traced = isinstance(first, jax.core.Tracer)
    device = jax.local_devices()[0] if traced else next(iter(first.devices()))
    platform = "cuda" if "cuda" in device.client.platform_version else device.platform
    plan = (
        (PLAIN, 0, "")
        if is_plain(call, platform)
        else _rehearse(call, inputs, platform, call.choice)
    )
    raise Planned(call.operation.name, *plan)
