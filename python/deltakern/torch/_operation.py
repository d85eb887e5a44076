"""Takes an op's arguments to the extension: straight there, or through torch's dispatcher.

Arguments travel as three tuples, in the order that bindings/python/ops.cpp reads them: inputs
(tensors, ending with any initial state), options, and outputs (two results, then error_flag).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _increment_version, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from deltakern import _native
from deltakern._errors import REFUSALS, respell
from deltakern.torch import _framework
from deltakern.torch._gradients import attach, refuse_gradient

Tensors = tuple[Tensor | None, ...]
Options = tuple[object, ...]
Runner = Callable[[Tensors, Options, Tensors, str | None], None]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_are_plain = _native.PlainTensors(*_PLAIN_TYPES, torch.strided).holds_for

# The C ABI's names, where ours differ.
_SPELLINGS = {
    "a_log": "A_log",
    "o": "out",
    "y": "out",
    "slots.read": "read_slots",
    "slots.write": "write_slots",
    "slots.fresh": "fresh",
    "slots.first_valid": "first_valid_slot",
    "DK_DECAY_LOG": "decay_form='log'",
    "DK_DECAY_BOUNDED": "'bounded'",
    "DK_GATE_ACTIVATED": "'activated'",
}


def _is_recorded() -> bool:
    """Whether something records torch's ops, and would miss a direct call."""
    return bool(is_compiling() or _len_torch_dispatch_stack() or _is_tracing())


class Operation:
    def __init__(
        self,
        name: str,
        native: Callable[[_native.Framework, tuple[object, ...]], None],
        inputs: str,
        options: str,
        results: tuple[str, str] = ("out", "final_state"),
    ) -> None:
        """`inputs` lists names, and `options` is a part of a torch.library schema."""
        self.name = name
        self._native = native
        self._inputs = tuple(inputs.split())
        self._outputs = (*results, "error_flag")
        tensors = ", ".join(f"Tensor? {name}" for name in self._inputs)
        outputs = "Tensor(a!)? {}, Tensor(b!)? {}, Tensor(c!)? {}".format(*self._outputs)
        op = f"deltakern::{name}"
        torch.library.define(
            op, f"({tensors}, {options}, {outputs}, str? kernel, bool in_place) -> ()"
        )
        torch.library.impl(op, "CompositeExplicitAutograd", self._run_from_dispatcher)
        torch.library.register_fake(op, lambda *_: None)
        self._op = getattr(torch.ops.deltakern, name).default

    def choose_runner(self, inputs: Tensors, outputs: Tensors) -> Runner:
        """How to run on these tensors. Outputs that have yet to be made are None."""
        if (
            not _is_recorded()
            and forward_ad._current_level < 0
            and _are_plain(inputs + outputs, is_grad_enabled())
        ):
            return self._run_directly
        for name, tensor in zip(self._inputs + self._outputs, inputs + outputs, strict=True):
            if tensor is not None:
                self._check(name, tensor)
        return self._run_with_care

    def _check(self, name: str, tensor: object) -> None:
        prefix = f"{self.name}: {name}: expected"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{prefix} a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "a nested one" if tensor.is_nested else tensor.layout
            raise ValueError(f"{prefix} a strided tensor, got {kind}")
        if is_compiling():
            return
        if forward_ad.unpack_dual(tensor).tangent is not None:
            refuse_gradient(self.name)
        if name not in self._outputs:
            return
        if tensor.is_neg():
            raise ValueError(f"{prefix} plain memory to write, got a lazily negated view")
        base = tensor if tensor._base is None else tensor._base
        if is_grad_enabled() and base.requires_grad and base.is_leaf:
            raise RuntimeError(f"{prefix} memory to write, got a leaf that requires grad")

    def _run_directly(
        self, inputs: Tensors, options: Options, outputs: Tensors, kernel: str | None
    ) -> None:
        try:
            self._native(_framework.TORCH, inputs + options + outputs + (kernel,))
        except REFUSALS as error:
            if str(error).startswith(self.name):
                # The library says "slots" where one tensor gives both kinds.
                slots = "write_slots" if inputs[-4] is None else "read_slots"
                respell(error, {**_SPELLINGS, "slots:": f"{slots}:"})
            raise
        _increment_version([tensor for tensor in outputs if tensor is not None])

    def _run_from_dispatcher(self, *arguments: Any) -> None:
        count = len(self._inputs)
        *inputs, initial_state = arguments[:count]
        *options, out, final_state, error_flag, kernel, in_place = arguments[count:]
        inputs.append(final_state if in_place else initial_state)
        self._run_directly(tuple(inputs), tuple(options), (out, final_state, error_flag), kernel)

    def _run_with_care(
        self, inputs: Tensors, options: Options, outputs: Tensors, kernel: str | None
    ) -> None:
        given = [tensor for tensor in inputs if tensor is not None]
        results = [tensor for tensor in outputs[:2] if tensor is not None]
        sources = [tensor for tensor in given if tensor.requires_grad]
        with torch.no_grad():
            if _is_recorded() or any(type(t) not in _PLAIN_TYPES for t in given + results):
                # Passed twice, a state that is advanced in place would be copied by the compiler.
                in_place = inputs[-1] is not None and inputs[-1] is outputs[1]
                initial_state = None if in_place else inputs[-1]
                self._op(*inputs[:-1], initial_state, *options, *outputs, kernel, in_place)
            else:
                resolved = tuple(None if t is None else t.resolve_neg() for t in inputs)
                self._run_directly(resolved, options, outputs, kernel)
        if is_grad_enabled():
            for result in results:
                if sources or result.requires_grad:
                    # A result is made from its own past too, where it has one.
                    attach(self.name, result, [t for t in sources if t is not result])


def prepare_output(out: Tensor) -> Tensor:
    """Asks for huge pages under a large new CPU tensor: page faults outcost a convolution."""
    if out.is_cpu and not _is_recorded() and type(out) is Tensor and out.nbytes >= 4 << 20:
        _native.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def count_sequences(op: str, tokens: Tensor, cu_seqlens: Tensor | None, has_slots: bool) -> int:
    """The rows of a new final state."""
    if has_slots:
        raise ValueError(
            f"{op}: final_state: expected the pool to write or False beside slots, got True"
        )
    return tokens.shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
