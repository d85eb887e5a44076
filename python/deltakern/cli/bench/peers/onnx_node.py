"""Runs one of ONNX Runtime's fused ops on torch's memory, with no copy in or out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state

from deltakern.cli.bench.threads import CORES, threads_pinned
from deltakern.cli.contender import DeclinedError

_DOMAIN = "com.microsoft"
_PROVIDER = "CPUExecutionProvider"


@functools.cache
def _attributes_of(op: str) -> frozenset[str]:
    """The op's attributes in the installed version."""
    kernels = {(kernel.op_name, kernel.provider) for kernel in _pybind_state.get_all_opkernel_def()}
    for schema in _pybind_state.get_all_operator_schema():
        if (schema.name, schema.domain) == (op, _DOMAIN) and (op, _PROVIDER) in kernels:
            return frozenset(schema.attributes)
    raise DeclinedError(f"this version has no {op} for CPUs")


def bind_node(
    op: str,
    inputs: Sequence[torch.Tensor | None],
    outputs: Sequence[torch.Tensor],
    **attributes: Any,
) -> Callable[[], object]:
    """A call of `op` on contiguous fp32 tensors. An output may be an input, updated in place."""
    if unknown := attributes.keys() - _attributes_of(op):
        raise DeclinedError(f"this version's {op} has no {', '.join(sorted(unknown))}")
    input_names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    fed = {name: x for name, x in zip(input_names, inputs, strict=True) if x is not None}
    fetched = {f"out{i}": x for i, x in enumerate(outputs)}
    if any(x.dtype != torch.float32 or not x.is_contiguous() for x in fed.values()):
        raise DeclinedError("its CPU kernels take contiguous fp32 only")

    def ports(tensors: dict[str, torch.Tensor]) -> list[Any]:
        describe = helper.make_tensor_value_info
        return [describe(name, TensorProto.FLOAT, x.shape) for name, x in tensors.items()]

    node = helper.make_node(op, input_names, list(fetched), domain=_DOMAIN, **attributes)
    model = helper.make_model(
        helper.make_graph([node], op, ports(fed), ports(fetched)),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)],
    )
    session = _session(model.SerializeToString(), torch.get_num_threads())
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, fed), (binding.bind_output, fetched)):
        for name, x in tensors.items():
            bind(name, "cpu", 0, np.float32, tuple(x.shape), x.data_ptr())

    def run() -> object:
        session.run_with_iobinding(binding)
        return fed, fetched  # The binding holds bare pointers; this keeps their memory alive.

    return run


@functools.lru_cache(maxsize=2)  # The calls of a rotation share one session, and so one pool.
def _session(model: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if threads_pinned() and 1 < threads <= len(CORES):
        # Left alone, its workers would inherit the one core that OpenMP pinned this thread to.
        workers = ";".join(str(core + 1) for core in CORES[1:threads])
        options.add_session_config_entry("session.intra_op_thread_affinities", workers)
    return onnxruntime.InferenceSession(model, options, providers=[_PROVIDER])
