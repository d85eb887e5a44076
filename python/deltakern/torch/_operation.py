"""Takes a call to the extension: straight there, through autograd, or through the dispatcher."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from deltakern import _native
from deltakern._kernels import explain
from deltakern._native import INFERENCE
from deltakern.torch._autograd import Choice, Transformed, apply_eager
from deltakern.torch._dtensor import call_on_shards, is_dtensor
from deltakern.torch._library import Library, copies, snapshot
from deltakern.torch._native_op import Flags, Maker, NativeOp, Options, Results, Tensors
from deltakern.torch._refusals import attach_refusal, refuse_tangents

# The kernel and the back end.
BackwardChoice = tuple[str | None, str | None]
# Takes the inputs, the options, each result's gradient or None, and which inputs need one. Returns
# each input's gradient or None.
BackwardPass = Callable[[Tensors, Options, Tensors, Flags, BackwardChoice], Results]

_classify = _native.PlainTensors(Tensor, torch.nn.Parameter, torch.strided).classify


def is_eager() -> bool:
    """Whether nothing records or transforms torch's ops, which would miss a direct call."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
    )


def any_requires_grad(tensors: Tensors) -> bool:
    if is_grad_enabled():
        for tensor in tensors:  # A generator, or `isinstance` of None, would cost microseconds.
            if tensor is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


class Operation(NativeOp):
    """An op as torch's users expect it. Set `backward` to make it differentiable."""

    def __init__(
        self,
        name: str,
        inputs: str,
        options: str,
        results: Mapping[str, Maker | None],
        *,
        advances: Mapping[str, str] | None = None,
        autocast: str = "",
        writes_in_place: bool = True,
    ) -> None:
        """Registers the op with torch.

        `advances` gives, for an input, the result that may be the same tensor. `autocast` lists the
        inputs that autocast brings to its dtype.
        """
        super().__init__(name, inputs, options, results)
        self.backward: BackwardPass | None = None
        self.advances = tuple(
            (self.inputs.index(source), self.outputs.index(target))
            for source, target in (advances or {}).items()
        )
        self._autocast = tuple(self.inputs.index(name) for name in autocast.split())
        self._slots = tuple(i for i, name in enumerate(self.inputs) if name.endswith("_slots"))
        self.library = Library(self, writes_in_place)

    def call(
        self,
        inputs: Tensors,
        options: Options,
        new: Flags,
        given: Tensors,
        kernel: str | None,
        backward_kernel: str | None = None,
        backend: str | None = None,
    ) -> Results:
        """Runs the op, and returns `given` with the new results put in."""
        if is_eager() and forward_ad._current_level < 0:
            kind = _classify(inputs, given, is_grad_enabled())
            if kind and _is_any_autocast_enabled():
                inputs = self.cast(inputs, given)
            if kind == INFERENCE:
                return self.run(inputs, options, new, given, kernel, backend)
            if kind:
                call = (self, options, new, given, (kernel, backward_kernel, backend))
                return list(apply_eager(call, *inputs))
        choice = (kernel, backward_kernel, backend)
        if any(map(is_dtensor, inputs + given)):
            return call_on_shards(self, inputs, options, new, given, choice)
        self.check_kinds(inputs, given)
        return self._call_with_care(self.cast(inputs, given), options, new, given, choice)

    def check_kinds(self, inputs: Tensors, given: Tensors) -> None:
        """Refuses what the extension cannot see: all that is not a tensor, or not a usable one."""
        for name, tensor in zip(self.inputs + self.outputs, inputs + given, strict=True):
            if tensor is not None:
                self._check(name, tensor)

    def rehearse(
        self, inputs: Tensors, options: Options, new: Flags, given: Tensors, choice: Choice
    ) -> bool:
        """Raises what the call would, but runs nothing. False if the tensors are not plain."""
        if not is_eager() or not _classify(inputs, given, False):
            return False
        explain(self.run, inputs, options, new, given, choice[0], choice[2])
        return True

    def objection(self, inputs: Tensors, given: Tensors) -> str | None:
        """Why this call has no gradient."""
        if self.backward is None:
            return f"{self.name}: this op has no gradient. Detach its inputs"
        for slots in self._slots:
            if inputs[slots] is not None and any(given[i] is not None for _, i in self.advances):
                return (
                    f"{self.name}: a call that writes a pool through slots has no gradient. "
                    "Take a new final state, and store its rows with torch's indexing"
                )
        return None

    def cast(self, inputs: Tensors, given: Tensors) -> Tensors:
        """As torch's own ops do, this leaves float64 alone, and any call with `out`."""
        cast = list(inputs)
        for index in self._autocast if given[0] is None else ():
            tensor = inputs[index]
            if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
                continue
            device = "cuda" if tensor.is_cuda else "cpu"
            if not tensor.is_meta and torch.is_autocast_enabled(device):
                cast[index] = tensor.to(torch.get_autocast_dtype(device))
        return tuple(cast)

    def _check(self, name: str, tensor: object) -> None:
        prefix = f"{self.name}: {name}: expected"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{prefix} a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            kind = "a nested one" if tensor.is_nested else tensor.layout
            raise ValueError(f"{prefix} a strided tensor, got {kind}")
        if is_compiling() or _are_functorch_transforms_active():
            return
        if forward_ad.unpack_dual(tensor).tangent is not None:
            refuse_tangents(self.name)
        if name not in self.outputs:
            return
        if tensor.is_neg():
            raise ValueError(f"{prefix} plain memory to write, got a lazily negated view")
        base = tensor if tensor._base is None else tensor._base
        if is_grad_enabled() and base.requires_grad and base.is_leaf:
            raise RuntimeError(f"{prefix} memory to write, got a leaf that requires grad")

    def _call_with_care(
        self, inputs: Tensors, options: Options, new: Flags, given: Tensors, choice: Choice
    ) -> Results:
        transformed = _are_functorch_transforms_active()
        if not transformed and any(tensor is not None for tensor in given):
            if not any_requires_grad(inputs + given):
                return self._write(inputs, options, new, given, choice[0])
            if self.objection(inputs, given) is not None:
                return self._write_without_gradient(inputs, options, new, given, choice[0])

        # The op runs on copies, which autograd then sees being copied back. The backward pass needs
        # the inputs as they were, and a view of the same pool would count as changed too.
        kept = list(inputs)
        for source, target in self.advances:
            state = inputs[source]
            if state is not None and given[target] is not None:
                kept[source] = snapshot(state)
        if transformed:
            outputs = Transformed.apply((self, options, new, given, choice), *kept)
        elif self.rehearse(inputs, options, new, given, choice):  # Copies would hide an overlap.
            outputs = apply_eager((self, options, new, copies(given), choice), *kept)
        else:
            outputs = self.library.call_on_copies(tuple(kept), options, new, given, choice)
        return [
            output if target is None else target.copy_(output)
            for target, output in zip(given, outputs, strict=True)
        ]

    def _write(
        self, inputs: Tensors, options: Options, new: Flags, given: Tensors, kernel: str | None
    ) -> Results:
        if is_eager() and _classify(inputs, given, False):
            return self.run(inputs, options, new, given, kernel, None)
        outputs = self.make_results(inputs + options, new, given)
        self.library.call_in_place(inputs, options, outputs, kernel)
        return outputs

    def _write_without_gradient(
        self, inputs: Tensors, options: Options, new: Flags, given: Tensors, kernel: str | None
    ) -> Results:
        """Spares the copies, for a model that decodes with gradients left on."""
        objection = self.objection(inputs, given)
        assert objection is not None
        sources = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        with torch.no_grad():
            outputs = self._write(inputs, options, new, given, kernel)
        for result in outputs[:-1]:
            if result is not None and (sources or result.requires_grad):
                # A result is made from its own past too, where it has one.
                attach_refusal(objection, result, [t for t in sources if t is not result])
        return outputs
