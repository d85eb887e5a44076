"""Lends the extension torch's memory, streams, allocator and threads."""

import sys

import torch

from deltakern import _native


def _to_capsule(tensor: torch.Tensor) -> object:
    # What `__dlpack__` returns, without its demand that the tensor's device be the current one.
    return torch._C._to_dlpack(tensor.detach())


def _current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _allocate(like: torch.Tensor, size: int) -> torch.Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def make_framework(exchange_api: object) -> _native.Framework:
    library = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    return _native.Framework(exchange_api, _to_capsule, _current_stream, _allocate, library)


TORCH = make_framework(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None))
