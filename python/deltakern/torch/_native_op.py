"""One op of the extension: the names of its arguments, how to make its results, and how to run it.

A call travels as four tuples, in the order that bindings/common/ops.cpp reads them:

    inputs    tensors or None
    options   everything else that the op reads
    new       for each result, whether to make it
    given     for each result, the tensor to write or None; then error_flag
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.compiler import is_dynamo_compiling

from deltakern import _native
from deltakern._errors import REFUSALS, respell
from deltakern._spellings import SPELLINGS
from deltakern.torch import _framework

Tensors = tuple[Tensor | None, ...]
Options = tuple[Any, ...]
Flags = Sequence[bool]
Results = list[Tensor | None]

# A function that makes a result, and the names of the inputs and options that it takes. It returns
# None where they are missing or have the wrong rank: the library says so before it needs a result.
Maker = tuple[Callable[..., Tensor | None], str]


class NativeOp:
    spellings: Mapping[str, str] = SPELLINGS

    def __init__(
        self, name: str, inputs: str, options: str, results: Mapping[str, Maker | None]
    ) -> None:
        """`inputs` lists names, and `options` is a part of a torch.library schema.

        A result with no maker is never new.
        """
        self.name = name
        self.inputs = tuple(inputs.split())
        self.option_schema = options
        self.options = tuple(option.split()[-1] for option in options.split(",") if option)
        self.outputs = (*results, "error_flag")
        self._positions = {name: i for i, name in enumerate(self.inputs + self.options)}
        self._makers = tuple(
            (index, maker[0], tuple(self._positions[name] for name in maker[1].split()))
            for index, maker in enumerate(results.values())
            if maker is not None
        )
        self._run = _native.Runner(name, self._makers, _increment_version).run

    def find(self, name: str, arguments: Sequence[Any]) -> Any:
        """The value of an input or option, or None if the op has no such argument."""
        return arguments[self._positions[name]] if name in self._positions else None

    def make_results(self, arguments: tuple[Any, ...], new: Flags, given: Tensors) -> Results:
        """What `run` would return, unwritten. `arguments` is the inputs and the options."""
        outputs = list(given)
        for index, make, positions in self._makers:
            if new[index]:
                outputs[index] = make(*[arguments[position] for position in positions])
        return outputs

    def run(
        self,
        inputs: Tensors,
        options: Options,
        new: Flags,
        given: Tensors,
        kernel: str | None,
        backend: str | None,
    ) -> Results:
        """Runs on plain tensors, unseen by autograd, and returns the outputs."""
        try:
            return self._run(_framework.TORCH, inputs, options, new, given, kernel, backend)
        except REFUSALS as error:
            if str(error).startswith(self.name):
                # The library says "slots" where one tensor gives both kinds.
                slots = "write_slots" if self.find("read_slots", inputs) is None else "read_slots"
                respell(error, {**self.spellings, "slots:": f"{slots}:"})
            raise


def new_dense(like: Tensor | None) -> Tensor | None:
    if like is None:
        return None
    return with_huge_pages(torch.empty_like(like, memory_format=torch.contiguous_format))


def new_in_same_order(like: Tensor | None) -> Tensor | None:
    return None if like is None else with_huge_pages(torch.empty_like(like))


def with_huge_pages(out: Tensor) -> Tensor:
    """Asks for huge pages under a large new CPU tensor: page faults outcost a convolution."""
    if out.is_cpu and not is_dynamo_compiling() and type(out) is Tensor and out.nbytes >= 4 << 20:
        _native.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def wide_dtype(tokens: Tensor) -> torch.dtype:
    """That of the states and sums that go with such inputs."""
    return torch.float64 if tokens.dtype == torch.float64 else torch.float32


def count_sequences(tokens: Tensor, cu_seqlens: Tensor | None) -> int:
    return tokens.shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
