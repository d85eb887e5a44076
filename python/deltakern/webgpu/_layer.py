"""A checkpoint's Gated DeltaNet layer, with its weights and states on an adapter."""

import os

from deltakern import _native
from deltakern.webgpu._adapters import adapter
from deltakern.webgpu._array import Array, zeros


class State:
    """The recurrent state and convolution history of some sequences. `make_state` makes one."""

    def __init__(self, layer: "GatedDeltaLayer", batch: int) -> None:
        self._layer, self._batch = layer, batch
        self._handle = _native.webgpu_make_state(layer._handle, batch)

    @property
    def offset(self) -> int:
        """The tokens that each sequence has seen."""
        return _native.webgpu_state_offset(self._handle)

    def reset(self) -> None:
        _native.webgpu_reset_state(self._handle)

    def copy(self) -> "State":
        snapshot = State(self._layer, self._batch)
        snapshot.restore(self)
        return snapshot

    def restore(self, snapshot: "State") -> None:
        _native.webgpu_copy_state(self._handle, snapshot._handle)


class GatedDeltaLayer:
    """As in `deltakern.torch`, for inference. `load` makes one."""

    def __init__(self, handle: object) -> None:
        self._handle = handle

    @classmethod
    def load(cls, directory: str | os.PathLike[str], index: int) -> "GatedDeltaLayer":
        """Layer `index` of the model that transformers or MLX saved in `directory`."""
        path = os.fsencode(directory)
        if b"\0" in path:
            raise ValueError("directory: expected a path, got one with a null byte")
        return cls(_native.webgpu_load_layer(path, index, adapter()))

    def make_state(self, batch: int = 1) -> State:
        """A state that has seen nothing."""
        return State(self, batch)

    def __call__(self, x: Array, state: State, *, out: Array | None = None) -> Array:
        """Runs the tokens x [B, T, H], and advances `state`."""
        if not isinstance(x, Array) or not isinstance(out, Array | None):
            raise TypeError("x and out: expected webgpu.Array")
        if not isinstance(state, State):
            raise TypeError(f"state: expected a webgpu.State, got {type(state).__name__}")
        out = zeros(x.shape, x.dtype, adapter=x.adapter) if out is None else out
        _native.webgpu_forward(self._handle, state._handle, x._view, out._view)
        return out
