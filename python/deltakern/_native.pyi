from collections.abc import Callable
from typing import Any

BAD_LENGTHS: int
BAD_SLOT: int
INFERENCE: int
TRAINING: int

class Framework:
    """What a call borrows from the framework that owns its tensors.

    `exchange_api` is the tensor type's `__dlpack_c_exchange_api__`. Where there is none,
    `to_capsule(tensor)` and `current_stream(cuda_index)` do its work. `allocate(like, bytes)` makes
    a workspace on the device of `like`. `thread_library` names the loaded library that exports
    `torch_parallel_for`.
    """

    def __init__(
        self,
        exchange_api: object,
        to_capsule: Callable[[Any], object],
        current_stream: Callable[[int], int],
        allocate: Callable[[Any, int], object],
        thread_library: str,
    ) -> None: ...

class PlainTensors:
    """Tests that each item is None or a strided, unnested, unnegated tensor of an exact type."""

    def __init__(self, tensor_type: type, parameter_type: type, strided: object, /) -> None: ...
    def classify(
        self, inputs: tuple[object, ...], outputs: tuple[object, ...], wants_gradients: bool, /
    ) -> int:
        """For plain tensors, INFERENCE if none needs a gradient, or TRAINING if there is no output.

        Anything else gives 0.
        """

# Each op by name: it takes its arguments and a back end, or None for the process's request.
OPS: dict[str, Callable[[Framework, tuple[object, ...], str | None], None]]

# XLA's FFI handler for "cpu" and for "cuda". Empty if the build had no jaxlib.
XLA_HANDLERS: dict[str, object]
DTYPES: dict[str, int]
WORKSPACE_ALIGNMENT: int

def rehearse(
    arguments: dict[str, object], aliases: dict[str, str], cuda_device: int, /
) -> tuple[str, int, str]:
    """Plans the call that bindings/xla would make of `arguments`, on the CPU if the device is -1.

    An array is a tuple of its entry in DTYPES and its sizes. `aliases` gives further names for
    some. Returns the kernel, its workspace's bytes, and why the kernels above it declined.
    """

def advise_huge_pages(address: int, size: int, /) -> None: ...
def journal_width(
    key_heads: int, value_heads: int, key_dim: int, value_dim: int, decay_per_channel: bool, /
) -> int: ...
def read_layer(directory: bytes, index: int, /) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's layer: the arguments of GatedDeltaLayer, and (dtype, shape, bytes) by name."""

def version() -> str: ...
def backends() -> list[tuple[str, bool, bool, str]]: ...
def get_backend() -> str: ...
def set_backend(name: str, /) -> None: ...
def reset_backend() -> None: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int, /) -> None: ...
def get_strict() -> bool: ...
def set_strict(strict: int, /) -> None: ...
def get_invariant() -> bool: ...
def set_invariant(invariant: bool, /) -> None: ...
def get_profiling() -> bool: ...
def set_profiling(enabled: bool, /) -> None: ...
def get_explaining() -> bool: ...
def set_explaining(explaining: bool, /) -> bool: ...
def reset_counters() -> None: ...
def reset_fallbacks() -> None: ...
def kernels() -> list[tuple[str, str, str, str | None, int, int]]: ...
def register_kernel(
    op: str,
    name: str,
    backend: str,
    supports: Callable[[dict[str, Any]], str | None],
    run: Callable[[dict[str, Any]], str | None],
    /,
) -> None: ...
def unregister_kernel(op: str, name: str, /) -> None: ...
