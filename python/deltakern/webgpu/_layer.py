"""A checkpoint's Gated DeltaNet layer, with its weights and states on an adapter."""

import os

from deltakern import _native
from deltakern.webgpu._adapters import adapter
from deltakern.webgpu._array import Array, zeros


class State:
    """The recurrent state and convolution history of `batch` sequences, at first all zeros."""

    def __init__(self, layer: "Layer", batch: int = 1) -> None:
        self._layer, self._batch = layer, batch
        self._handle = _native.webgpu_make_state(layer._handle, batch)

    @property
    def offset(self) -> int:
        """The tokens that each sequence has seen."""
        return _native.webgpu_state_offset(self._handle)

    def reset(self) -> None:
        _native.webgpu_reset_state(self._handle)

    def snapshot(self) -> "State":
        copy = State(self._layer, self._batch)
        copy.restore(self)
        return copy

    def restore(self, snapshot: "State") -> None:
        _native.webgpu_copy_state(self._handle, snapshot._handle)


class Layer:
    """Layer `index` of the model that transformers or MLX saved in `directory`."""

    def __init__(self, directory: str | os.PathLike[str], index: int) -> None:
        path = os.fsencode(directory)
        if b"\0" in path:
            raise ValueError("directory: expected a path, got one with a null byte")
        self._handle = _native.webgpu_load_layer(path, index, adapter())

    def __call__(self, x: Array, state: State, out: Array | None = None) -> Array:
        """Runs the tokens x [B, T, H], and advances `state`."""
        if not isinstance(x, Array) or not isinstance(out, Array | None):
            raise TypeError("x and out: expected webgpu.Array")
        out = zeros(x.shape, x.dtype, on=x.adapter) if out is None else out
        _native.webgpu_forward(self._handle, state._handle, x._view, out._view)
        return out
