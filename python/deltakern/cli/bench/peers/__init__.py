"""Other libraries, each behind an adapter module with `bind(case, inputs) -> Call`.

An adapter is imported only when its peer runs, so it imports its library at the top. In a case
that trains, the call must be differentiable, and on a GPU make even its views as it runs: autograd
returns to the stream that a view was made on, which breaks a graph's capture.
"""

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from deltakern._extras import installed
from deltakern.cli.errors import UsageError

if TYPE_CHECKING:
    from deltakern.cli.cases import Case
    from deltakern.cli.contender import Call
    from deltakern.cli.inputs import Tensors


@dataclass(frozen=True)
class Peer:
    """Where a peer runs and how to get it."""

    name: str
    device: str
    ops: tuple[str, ...]
    modules: dict[str, str]  # Top-level module to distribution; the library itself comes first.

    @property
    def missing(self) -> list[str]:
        """The distributions that are not installed."""
        return [package for module, package in self.modules.items() if not installed(module)]

    def version(self) -> dict[str, str]:
        """The library's distribution and version."""
        module, package = next(iter(self.modules.items()))
        try:
            return {package: importlib.metadata.version(package)}
        except importlib.metadata.PackageNotFoundError:
            return {package: str(getattr(sys.modules.get(module), "__version__", "unknown"))}

    def bind(self, case: "Case", inputs: "Tensors") -> "Call":
        """Raises DeclinedError for a case that the library has no kernel for."""
        from deltakern.cli.training import bind_passes

        adapter = importlib.import_module(f"{__name__}.{self.name.replace('-', '_')}")
        return bind_passes(adapter.bind, case, inputs)


def _training(*ops: str) -> tuple[str, ...]:
    return (*ops, *(f"{op}_backward" for op in ops))


_RULE = ("delta_rule",)
_BOTH = ("delta_rule", "causal_conv")
_ALL = _training(*_BOTH, "gated_norm")
_ATTENTION = _training("linear_attention")
_INDEX = ("block_topk", *_training("block_centroids", "superposition"))
_PLAIN = {
    "torch-masked": _ATTENTION,
    "torch-chunked": _ATTENTION,
    "torch-tuned": _ATTENTION,
    "torch-index": _INDEX,
}
_ONNX = {"onnxruntime": "onnxruntime", "onnx": "onnx"}

PEERS = (
    Peer("fla", "cuda", (*_ALL, "mixer", *_ATTENTION), {"fla": "fla-core"}),
    Peer("flashinfer", "cuda", _RULE, {"flashinfer": "flashinfer-python"}),
    Peer("flash-qla", "cuda", _training(*_RULE), {"flash_qla": "flash-qla"}),
    Peer("cudnn", "cuda", _RULE, {"cudnn": "nvidia-cudnn-frontend"}),
    Peer("causal-conv1d", "cuda", _training("causal_conv"), {"causal_conv1d": "causal-conv1d"}),
    Peer("transformers", "cpu", _ALL, {"transformers": "transformers"}),
    Peer("onnxruntime", "cpu", _BOTH, _ONNX),
    Peer("onnxruntime-gdn", "cpu", _RULE, _ONNX),
    *(
        Peer(name, device, ops, {"torch": "torch"})
        for device in ("cuda", "cpu")
        for name, ops in _PLAIN.items()
    ),
)


def select_peers(device: str, names: Sequence[str] | None) -> list[Peer]:
    """The named peers, which must be installed; without names, all that are."""
    peers = {peer.name: peer for peer in PEERS if peer.device == device}
    if names is None:
        return [peer for peer in peers.values() if not peer.missing]
    names = [name for name in dict.fromkeys(names) if name != "none"]
    for name in names:
        if name not in peers:
            raise UsageError(f"no peer '{name}' on {device}; choose from {', '.join(peers)}, none")
        if peers[name].missing:
            raise UsageError(f"{name} is missing: pip install {' '.join(peers[name].missing)}")
    return [peers[name] for name in names]
