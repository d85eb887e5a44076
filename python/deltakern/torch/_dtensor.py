"""Runs an op on the shards of DTensors that are split over batch or heads. Nothing is gathered."""

import math
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from deltakern.torch._native_op import Flags, Options, Results, Tensors

if TYPE_CHECKING:
    from deltakern.torch._autograd import Choice
    from deltakern.torch._operation import Operation

# The leading axes of each op's inputs and results. An op is independent along an axis with a name.
# A lower-case one may be shorter, each of its items serving several of the upper-case one's.
_NAMES = {"B": "batch", "H": "heads", "C": "channels", "X": "rows", "Y": "rows"}
_RULE = {
    "B.h": "q k",
    "B.H": "v g beta erase write value_decay out",
    "H": "A_log dt_bias",
    "BH": "initial_state final_state transition offset",
    "B": "fresh",
}
_AXES = {
    "delta_rule": _RULE,
    "delta_rule_summary": _RULE,
    "causal_conv": {
        "B.C": "x residual out",
        "C": "weight bias",
        "BC": "initial_state final_state",
        "B": "seq_idx ring_positions fresh",
    },
    "gated_norm": {"BXY": "x z residual out sum"},
    "mixer": {"B": "qkv z a b fresh out"},
    "linear_attention": {
        "B.H": "q k g out history",
        "B.h": "v",
        "H": "decay",
        "BH": "initial_state final_state",
    },
    "block_centroids": {"B": "keys offsets initial_state out final_state"},
    "block_topk": {"B": "q centroids offsets out scores"},
    "superposition": {"BH": "local sparse compressed logits weights out"},
    "affine_matmul": {"B": "x out"},
}


def is_dtensor(value: object) -> bool:
    """Without importing the class, which is slow."""
    return isinstance(value, Tensor) and hasattr(value, "placements")


def call_on_shards(
    operation: "Operation",
    inputs: Tensors,
    options: Options,
    new: Flags,
    given: Tensors,
    choice: "Choice",
) -> Results:
    for name, target in zip(operation.outputs, given, strict=True):
        if target is not None and (name != "error_flag" or is_dtensor(target)):
            raise ValueError(
                f"{operation.name}: {name}: expected a new result beside DTensors, got a tensor to "
                "write. Pass each one's `to_local()`"
            )
    operation.check_kinds(inputs, given)
    tensors = {name: x for name, x in zip(operation.inputs, inputs, strict=True) if x is not None}
    split = _Split(operation.name, tensors, operation.find("head_order", inputs + options))
    shards = {name: split.take(name, tensor) for name, tensor in tensors.items()}
    results = operation.call(tuple(map(shards.get, operation.inputs)), options, new, given, *choice)
    return [
        result if result is None or name == "error_flag" else split.wrap(name, result)
        for name, result in zip(operation.outputs, results, strict=True)
    ]


class _Split:
    """Which axis of a call, if any, each dimension of the mesh divides."""

    def __init__(self, op: str, tensors: dict[str, Any], head_order: str | None) -> None:
        self._op = op
        self._mesh = next(filter(is_dtensor, tensors.values())).device_mesh
        self._divided: dict[int, str] = {}
        for name, tensor in tensors.items():
            self._read_placements(name, tensor)
        self._sizes = {
            axis: self._measure(axis, tensors, head_order) for axis in self._divided.values()
        }
        for name in tensors:
            if "B" in self._sizes and name.endswith(("cu_seqlens", "slots")):
                self._refuse(name, "none where the batch is sharded", "one")

    def take(self, name: str, tensor: Any) -> Tensor:
        """This rank's shard. A replica is cut here, and its gradient is a partial sum."""
        from torch.distributed.tensor import Partial

        whole = set(self._divided)
        shard: Tensor = tensor
        if is_dtensor(tensor):
            placements = list(tensor.placements)
            whole = {dim for dim in whole if placements[dim].is_replicate()}
            gradient = [Partial() if dim in whole else x for dim, x in enumerate(placements)]
            shard = tensor.to_local(grad_placements=gradient)
        for dim, axis in sorted(self._divided.items()):
            index = self._axes(name, tensor).upper().find(axis)
            if index < 0 or self._is_shared(name, tensor, index):
                continue
            if dim in whole:
                size = shard.shape[index]
                step = -(-size // self._mesh.size(dim))
                start = min(step * self._mesh.get_local_rank(dim), size)
                shard = shard.narrow(index, start, min(step, size - start))
            elif any(other < dim and self._divided[other] == axis for other in whole):
                self._refuse(name, f"{_NAMES[axis]} sharded as the others'", tensor.placements)
        return shard

    def wrap(self, name: str, shard: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

        shape = list(shard.shape)
        placements: list[Placement] = [Replicate()] * self._mesh.ndim
        for dim, axis in self._divided.items():
            index = self._axes(name, shard).index(axis)
            placements[dim], shape[index] = Shard(index), self._sizes[axis]
        stride = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
        return DTensor.from_local(
            shard.contiguous(), self._mesh, placements, shape=torch.Size(shape), stride=stride
        )

    def _axes(self, name: str, tensor: Tensor) -> str:
        if self._op == "linear_attention" and name == "g" and tensor.ndim == 1:
            return "H"
        if self._op == "superposition" and tensor.ndim == 3:
            return "B"
        axes = next((axes for axes, names in _AXES[self._op].items() if name in names.split()), "")
        return axes[: max(tensor.ndim - (self._op == "gated_norm"), 0)]

    def _is_shared(self, name: str, tensor: Tensor, index: int) -> bool:
        return self._axes(name, tensor)[index].islower() and tensor.shape[index] == 1

    def _read_placements(self, name: str, tensor: Any) -> None:
        if not is_dtensor(tensor):
            # It counts as a replica, but its gradient could not be marked as partial.
            if tensor.requires_grad and torch.is_grad_enabled():
                self._refuse(name, "a DTensor, as it needs a gradient", "a plain tensor")
            return
        if tensor.device_mesh != self._mesh:
            self._refuse(name, f"the mesh of the others, {self._mesh}", tensor.device_mesh)
        axes = self._axes(name, tensor).upper()
        allowed = [index for index, axis in enumerate(axes) if axis != "."]
        for dim, placement in enumerate(tensor.placements):
            if placement.is_replicate():
                continue
            index = placement.dim % tensor.ndim if type(placement).__name__ == "Shard" else None
            if index not in allowed or self._is_shared(name, tensor, index):
                choices = "".join(f" or shards of axis {index}" for index in allowed)
                self._refuse(name, f"a replica{choices}", repr(placement))
            if (axis := self._divided.setdefault(dim, axes[index])) != axes[index]:
                expected = f"mesh dimension {dim} to shard the {_NAMES[axis]}, as in the others"
                self._refuse(name, expected, repr(placement))

    def _measure(self, axis: str, tensors: dict[str, Any], head_order: str | None) -> int:
        """The size of a divided axis. Each rank checks the whole, so that all refuse alike."""
        parts = math.prod([self._mesh.size(dim) for dim, x in self._divided.items() if x == axis])
        found = []
        for name, tensor in tensors.items():
            axes = self._axes(name, tensor)
            index = axes.upper().find(axis)
            if index >= 0 and not self._is_shared(name, tensor, index):
                found.append((name, tensor.shape[index], axes[index].islower()))
        size: int = next((size for _, size, shorter in found if not shorter), found[0][1])
        for name, own, shorter in found:
            # Tiled value heads use key heads of other shards.
            if own != size and not (shorter and head_order == "grouped"):
                self._refuse(name, f"{size} {_NAMES[axis]} to shard, as in the others", own)
            if axis in "HC" and own % parts:
                self._refuse(name, f"{_NAMES[axis]} that divide into {parts} shards", own)
        return size

    def _refuse(self, name: str, expected: str, found: object) -> NoReturn:
        raise ValueError(f"{self._op}: {name}: expected {expected}, got {found}")
