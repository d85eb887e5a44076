"""Strided views of resident buffers."""

import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deltakern import _native
from deltakern.webgpu._adapters import adapter as chosen_adapter

# Each dtype's DLPack code, and the NumPy dtype that holds its bits.
_DTYPES = {
    "float32": (2, "float32"),
    "float16": (2, "float16"),
    "bfloat16": (4, "uint16"),
    "int32": (0, "int32"),
    "int64": (0, "int64"),
    "uint32": (1, "uint32"),
    "bool": (6, "bool"),
}


def _storage_of(dtype: str) -> np.dtype[Any]:
    if dtype not in _DTYPES:
        raise TypeError(f"dtype: expected one of {', '.join(_DTYPES)}, got {dtype!r}")
    return np.dtype(_DTYPES[dtype][1])


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _encode(values: ArrayLike, dtype: str) -> NDArray[Any]:
    if dtype != "bfloat16":
        return np.asarray(values, _storage_of(dtype), order="C")
    floats = np.asarray(values, np.float32, order="C")
    bits = floats.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(floats), 0x7FFF, rounded).astype(np.uint16)


class _Buffer:
    def __init__(self, size: int, index: int) -> None:
        self.adapter = index
        self.address = _native.webgpu_allocate(index, size)
        weakref.finalize(self, _native.webgpu_free, self.address)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WebGPU array cannot be pickled or deep-copied: use numpy() or assign()")


class Array:
    """Made by `array` and `zeros`. Indexing and `transpose` give views. Strides count elements."""

    def __init__(
        self,
        buffer: _Buffer,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int = 0,
    ) -> None:
        self._buffer, self._offset, self._storage = buffer, offset, _storage_of(dtype)
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self.adapter = buffer.adapter
        self._address = buffer.address + offset * self._storage.itemsize
        code, bits = _DTYPES[dtype][0], 8 * self._storage.itemsize
        self._view = _native.webgpu_view(self._address, self.adapter, code, bits, shape, strides)

    def __repr__(self) -> str:
        return f"Array({self.dtype}, {self.shape}, webgpu:{self.adapter})"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._storage.itemsize

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Array":
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > len(self.shape):
            raise IndexError(f"expected at most {len(self.shape)} indices, got {len(parts)}")
        offset, shape, strides = self._offset, [], []
        parts += (slice(None),) * (len(self.shape) - len(parts))
        for part, size, stride in zip(parts, self.shape, self.strides, strict=True):
            taken = range(size)[part]
            if isinstance(taken, range):
                shape.append(len(taken))
                strides.append(stride * taken.step)
                offset += stride * taken.start if taken else 0
            else:
                offset += stride * taken
        return Array(self._buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def transpose(self, *axes: int) -> "Array":
        if sorted(axes) != list(range(len(self.shape))):
            raise ValueError(f"axes: expected an order of {len(self.shape)} axes, got {axes}")
        shape, strides = (tuple(each[i] for i in axes) for each in (self.shape, self.strides))
        return Array(self._buffer, self.dtype, shape, strides, self._offset)

    def reshape(self, *shape: int) -> "Array":
        """A view of a dense array."""
        self._check_dense("reshape")
        if math.prod(shape) != math.prod(self.shape) or min(shape, default=0) < 0:
            raise ValueError(f"shape: expected {math.prod(self.shape)} elements, got {shape}")
        return Array(self._buffer, self.dtype, shape, _dense_strides(shape), self._offset)

    def assign(self, source: "Array | ArrayLike") -> None:
        """Overwrites a dense array with host values, or with a dense array of its dtype."""
        self._check_dense("assign")
        values = source if isinstance(source, Array) else _encode(source, self.dtype)
        if values.shape != self.shape:
            raise ValueError(f"source: expected shape {self.shape}, got {values.shape}")
        if not isinstance(values, Array):
            _native.webgpu_upload(self._address, values.ctypes.data, self.nbytes)
            return
        values._check_dense("source")
        if values.dtype != self.dtype:
            raise TypeError(f"source: expected {self.dtype}, got {values.dtype}")
        _native.webgpu_copy(self._address, values._address, self.nbytes)

    def numpy(self) -> NDArray[Any]:
        """Waits for the GPU, and returns a copy. bfloat16 comes as float32."""
        values = np.empty(self.shape, self._storage)
        if self.nbytes:
            item = self._storage.itemsize
            reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
            below = -sum(min(reach, 0) for reach in reaches)
            span = np.empty(sum(map(abs, reaches)) + 1, self._storage)
            _native.webgpu_download(span.ctypes.data, self._address - below * item, span.nbytes)
            strides = [stride * item for stride in self.strides]
            values[...] = np.ndarray(self.shape, self._storage, span, below * item, strides)
        if self.dtype == "bfloat16":
            return np.asarray(values.astype(np.uint32) << 16, np.uint32).view(np.float32)
        return values

    def _check_dense(self, name: str) -> None:
        axes = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        if self.nbytes and any(size > 1 and stride != dense for size, stride, dense in axes):
            raise ValueError(f"{name}: expected a dense array, got strides {self.strides}")


def zeros(shape: Sequence[int], dtype: str = "float32", *, adapter: int | None = None) -> Array:
    """`adapter` is an index, by default the chosen one's."""
    sizes = tuple(map(operator.index, shape))
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape: expected sizes of 0 or more, got {sizes}")
    size = math.prod(sizes) * _storage_of(dtype).itemsize
    buffer = _Buffer(size, chosen_adapter() if adapter is None else adapter)
    return Array(buffer, dtype, sizes, _dense_strides(sizes))


def array(values: ArrayLike, dtype: str | None = None, *, adapter: int | None = None) -> Array:
    """Uploads `values`, converted to `dtype` if one is given."""
    host = np.asarray(values)
    result = zeros(host.shape, dtype or host.dtype.name, adapter=adapter)
    result.assign(host)
    return result
