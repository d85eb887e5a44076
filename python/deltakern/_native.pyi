from collections.abc import Callable, Sequence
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

class Runner:
    """An op on torch's plain tensors. deltakern/torch/_native_op.py describes a call's parts.

    A maker is a result's index, a function, and the positions of that function's arguments among
    the inputs and options. `mark_written` gets the given outputs after a call that ran.
    """

    def __init__(
        self,
        op: str,
        makers: tuple[tuple[int, Callable[..., object], tuple[int, ...]], ...],
        mark_written: Callable[[list[Any]], object],
        /,
    ) -> None: ...
    def run(
        self,
        framework: Framework,
        inputs: tuple[object, ...],
        options: tuple[object, ...],
        new: Sequence[bool],
        given: tuple[object, ...],
        kernel: str | None,
        backend: str | None,
        /,
    ) -> list[Any]:
        """Returns `given` with the new results put in."""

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
def signatures() -> dict[str, dict[str, object]]:
    """Each op's arguments in order, with their defaults in the C ABI."""

# deltakern/webgpu.h, with addresses as integers. Views, layers and states are capsules.
def webgpu_set_library(path: bytes, /) -> None: ...
def webgpu_adapters() -> list[tuple[Any, ...]]: ...
def webgpu_set_adapter(choice: str, /) -> None: ...
def webgpu_reset_adapter() -> None: ...
def webgpu_get_adapter() -> int: ...
def webgpu_allocate(adapter: int, size: int, /) -> int: ...
def webgpu_free(address: int, /) -> None: ...
def webgpu_upload(target: int, host: int, size: int, /) -> None: ...
def webgpu_download(host: int, source: int, size: int, /) -> None: ...
def webgpu_copy(target: int, source: int, size: int, /) -> None: ...
def webgpu_flush(adapter: int, wait: bool, /) -> None: ...
def webgpu_view(
    address: int,
    adapter: int,
    code: int,
    bits: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    /,
) -> object: ...
def webgpu_load_layer(directory: bytes, index: int, adapter: int, /) -> object: ...
def webgpu_make_state(layer: object, batch: int, /) -> object: ...
def webgpu_forward(layer: object, state: object, x: object, y: object, /) -> None: ...
def webgpu_reset_state(state: object, /) -> None: ...
def webgpu_copy_state(target: object, source: object, /) -> None: ...
def webgpu_state_offset(state: object, /) -> int: ...
