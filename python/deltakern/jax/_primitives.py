"""The primitive that every call binds, and its rules for `jit`, `grad`, `vmap` and `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from deltakern._kernels import kernels
from deltakern.jax._call import GRAD, OLD, PLAIN, Call, Outline, outline
from deltakern.jax._lowering import lowering

_CALL = Primitive("deltakern")
# Takes a call's inputs and some of their tangents. It is only ever transposed, never evaluated.
_TANGENT = Primitive("deltakern_tangent")


def bind(call: Call, arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, makes all inputs vary alike, so that a weight's gradient is summed."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    if axes := frozenset[Any]().union(*varying):
        arrays = [
            array if own == axes else jax.lax.pcast(array, tuple(sorted(axes - own)), to="varying")
            for array, own in zip(arrays, varying, strict=True)
        ]
    return list(_CALL.bind(*arrays, call=call))


@functools.lru_cache(maxsize=1024)
def _compiled(call: Call) -> Callable[..., Any]:
    return jax.jit(functools.partial(_CALL.bind, call=call))


def _run_eagerly(*arrays: Array, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(call)(*arrays)


def _result_types(*types: Any, call: Call, **_: object) -> list[Any]:
    """A result is sharded as the input that it stands for is, or else as one of its shape."""
    inputs = call.named(types[: len(call.inputs)])
    replaces = dict(call.replaces)
    results = []
    for name, (shape, dtype) in call.results:
        source = name.removeprefix(GRAD) if call.backward else replaces.get(name, "")
        like = inputs.get(source) or next((x for x in types if x.shape == shape), None)
        sharding = types[0].sharding.update(spec=PartitionSpec()) if like is None else like.sharding
        results.append(
            types[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
        )
    return results


# ---- Differentiation ----


def _is_floating(like: Outline) -> bool:
    return bool(jnp.issubdtype(like.dtype, jnp.floating))


def _linearize(
    arrays: Sequence[Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[Array], list[Any]]:
    operation = call.operation
    if call.backward:
        raise NotImplementedError(f"{operation.name}: a second derivative is not supported")
    if objection := operation.objection(call):
        raise NotImplementedError(f"{operation.name}: {objection}")
    varied = {
        name: tangent
        for name, tangent in call.named(tangents).items()
        if type(tangent) is not ad.Zero and _is_floating(outline(tangent))
    }
    if (parts := operation.parts(call)) is not None:
        known = call.named(arrays)
        return jax.jvp(lambda x: parts(known | x), ({x: known[x] for x in varied},), (varied,))

    results = bind(call, arrays)
    # A result overwrites all of an array that it replaces.
    inputs = {name: x for name, x in call.named(arrays).items() if not name.startswith(OLD)}
    varied = {name: x for name, x in varied.items() if name in inputs}
    floating = tuple(result for result in call.results if _is_floating(result[1]))
    linear = replace(call, inputs=tuple(inputs), results=floating, replaces=())
    made = {}
    if varied and floating:
        outputs = _TANGENT.bind(*inputs.values(), *varied.values(), call=linear, varied=(*varied,))
        made = dict(zip(dict(floating), outputs, strict=True))
    return results, [
        made[name] if name in made else ad.Zero(jax.typeof(result).to_tangent_aval())
        for (name, _), result in zip(call.results, results, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, call: Call, varied: tuple[str, ...]
) -> list[Array | None]:
    count = len(call.inputs)
    inputs = call.named(arguments[:count])
    given = dict(zip(dict(call.results), cotangents, strict=True))
    tangents = dict(zip(varied, arguments[count:], strict=True))
    wanted = [name for name, tangent in tangents.items() if ad.is_undefined_primal(tangent)]
    if all(type(x) is ad.Zero for x in cotangents):
        return [None] * len(arguments)
    incoming = {
        GRAD + name: ad.instantiate_zeros(x)
        for name, x in given.items()
        if name == "out" or type(x) is not ad.Zero
    }
    # Without a kernel of its own, the backward pass stays on the back end of the forward's.
    choice = call.choice._replace(kernel=call.choice.backward_kernel)
    if choice.kernel is None and call.choice.kernel == PLAIN:
        choice = choice._replace(kernel=PLAIN)
    for row in kernels(call.operation.name):
        if row.name == call.choice.kernel:
            choice = choice._replace(backend=row.backend)
    if not call.operation.has_backward:
        choice = choice._replace(kernel=PLAIN, invariant=False)
    backward = replace(
        call,
        inputs=(*inputs, *incoming),
        results=tuple((GRAD + name, outline(inputs[name])) for name in wanted),
        choice=choice,
        backward=True,
    )
    gradients = dict(
        zip(wanted, bind(backward, [*inputs.values(), *incoming.values()]), strict=True)
    )
    return [*[None] * count, *map(gradients.get, varied)]


def _refuse_forward_mode(*_: object, call: Call, varied: object) -> NoReturn:
    raise NotImplementedError(f"{call!r}: forward-mode differentiation is not supported")


# ---- vmap ----


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int]]:
    """One call on a larger batch where the items only add rows, and else one call for each."""
    inputs = call.named(arrays)
    mapped = {
        name: jnp.moveaxis(inputs[name], axis, 0)
        for name, axis in call.named(axes).items()
        if axis is not None
    }
    if _only_adds_rows(call, mapped):
        results = _as_one_batch(call, inputs, mapped)
    else:
        results = jax.lax.map(lambda item: bind(call, [*(inputs | item).values()]), mapped)
    return results, [0] * len(results)


def _only_adds_rows(call: Call, mapped: dict[str, Array]) -> bool:
    separate = [*mapped, *(name.removeprefix(GRAD) for name, _ in call.results)]
    return (
        call.operation.weights.isdisjoint(separate)
        and not any(name.endswith(("cu_seqlens", "slots", "error_flag")) for name in call.inputs)
        # A norm's x may be a single row, with no axis to add to.
        and all(len(like.shape) > 1 for _, like in call.results)
    )


def _as_one_batch(call: Call, inputs: dict[str, Array], mapped: dict[str, Array]) -> list[Array]:
    size = len(next(iter(mapped.values())))

    def merge(name: str, array: Array) -> Array:
        if name in call.operation.weights:
            return array
        items = mapped[name] if name in mapped else jnp.broadcast_to(array, (size, *array.shape))
        return jax.lax.collapse(items, 0, 2)

    larger = tuple(
        (name, Outline((size * shape[0], *shape[1:]), dtype))
        for name, (shape, dtype) in call.results
    )
    results = bind(replace(call, results=larger), [merge(*item) for item in inputs.items()])
    return [
        result.reshape(size, *like.shape)
        for result, (_, like) in zip(results, call.results, strict=True)
    ]


_CALL.multiple_results = _TANGENT.multiple_results = True
_CALL.def_impl(_run_eagerly)
_CALL.def_abstract_eval(_result_types)
ad.primitive_jvps[_CALL] = _linearize
batching.primitive_batchers[_CALL] = _batch
mlir.register_lowering(_CALL, lowering("another device"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_CALL, lowering(_platform), platform=_platform)

_TANGENT.def_impl(_refuse_forward_mode)
_TANGENT.def_abstract_eval(_result_types)
ad.primitive_transposes[_TANGENT] = _transpose
ad.primitive_jvps[_TANGENT] = batching.primitive_batchers[_TANGENT] = _refuse_forward_mode
mlir.register_lowering(_TANGENT, _refuse_forward_mode)
