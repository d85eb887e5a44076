"""The block index: src/ops/block_centroids, block_topk and superposition."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from deltakern import _native
from deltakern._errors import UnsupportedError
from deltakern.jax._call import Arrays, Options, Outlines, wide_dtype
from deltakern.jax._plain.chunks import exact_product
from deltakern.jax._plain.sequences import keep, take, widen


def _first_positions(
    op: str, tokens: Array, arrays: Arrays, options: Options
) -> tuple[Array, Array]:
    """Of each row, and whether it is other than padding. Unsigned, so that no position wraps."""
    reach = max(options["offset"], 2 * options["block_size"]) + tokens.shape[1]
    if reach > _largest_integer():
        raise UnsupportedError(
            f"{op}: the plain form needs jax_enable_x64 for offset {options['offset']} and "
            f"block_size {options['block_size']}"
        )
    offsets = arrays.get("offsets", jnp.zeros(len(tokens), int))
    return _unsigned(jnp.maximum(offsets, 0)) + options["offset"], offsets >= 0


def _largest_integer() -> int:
    return int(np.iinfo(jax.dtypes.canonicalize_dtype(int)).max)


def _unsigned(counts: Array) -> Array:
    return counts.astype(jax.dtypes.canonicalize_dtype(jnp.uint64))


def _block_of(positions: Array, size: int) -> Array:
    return jnp.minimum(positions // size, _largest_integer()).astype(int)


def centroids(arrays: Arrays, options: Options, wanted: Outlines) -> Arrays:
    keys = arrays["keys"].astype(wide_dtype(arrays["keys"]))
    batch, tokens, _ = keys.shape
    size, pad_zeros, blocks = options["block_size"], options["pad_zeros"], wanted["out"].shape[1]
    first, wanted_rows = _first_positions("block_centroids", keys, arrays, options)
    live = wanted_rows & (tokens == 0 or _block_of(first + (tokens - 1), size) < blocks)

    # The blocks from a row's first up to the one that it leaves open, as ranges of its tokens.
    earlier = (first % size).astype(int)
    most_earlier = size - 1 if "offsets" in arrays else options["offset"] % size
    rank = jnp.arange((most_earlier + tokens) // size + 1)
    origin = rank * size - earlier[:, None]
    begin, end = jnp.maximum(origin, 0), jnp.minimum(origin + size, tokens)
    token = begin[..., None] + jnp.arange(size if pad_zeros else min(size, tokens + 1))
    inside, members = (token < end[..., None])[..., None], jax.vmap(take)(keys, token)
    count = (end - origin)[..., None]

    total, carried = jnp.where(inside, members, 0).sum(2), jnp.array(-jnp.inf, keys.dtype)
    if (state := arrays.get("initial_state")) is not None:
        resumes = (origin < 0)[..., None]
        total += jnp.where(resumes, state[:, :1], 0)
        carried = jnp.where(resumes, state[:, 1:], carried)

    def maximum(filling: Array | float) -> Array:
        return jnp.maximum(jnp.where(inside, members, filling).max(2), carried)

    most = maximum(-jnp.inf)
    if pad_zeros:
        made = (total / size + maximum(jnp.where(count < size, 0, -jnp.inf)[..., None])) / 2
    else:
        made = (total / jnp.maximum(count, 1) + most) / 2

    table = arrays.get("old_out", jnp.zeros(*wanted["out"]))
    places = _block_of(first, size)[:, None] + rank
    places = jnp.where(live[:, None] & (end > begin), places, blocks)
    table = table.at[jnp.arange(batch)[:, None], places].set(made.astype(table.dtype), mode="drop")
    state = jax.vmap(take)(jnp.stack([total, most], 2), (earlier + tokens) // size)
    state = keep((earlier + tokens) % size > 0, state)
    state = jnp.where(widen(live, state), state, arrays.get("old_final_state", 0))
    faults = (wanted_rows & ~live).any() * _native.BAD_LENGTHS
    return {"out": table, "final_state": state, "error_flag": faults}


def topk(arrays: Arrays, options: Options, wanted: Outlines) -> Arrays:
    q, table = (arrays[name].astype(wide_dtype(arrays["q"])) for name in ("q", "centroids"))
    first, live = _first_positions("block_topk", q, arrays, options)
    own = _block_of(first[:, None] + _unsigned(jnp.arange(q.shape[1])), options["block_size"])
    own = jnp.where(live[:, None], own, -1)[..., None]
    block = jnp.arange(table.shape[1])
    competes = block <= own - options["strict"]

    # What enters no score may hold anything, and must not reach a gradient.
    dots = exact_product(keep(competes.any(2), q), keep(competes.any(1), table).mT)
    distance = jnp.log1p(jnp.maximum(own - block, 0).astype(q.dtype))
    scores = options.get("scale", q.shape[2] ** -0.5) * dots
    scores = jnp.where(competes, scores - options["distance_penalty"] * distance, -jnp.inf)
    results = {"scores": jnp.where(~competes & (block == own), jnp.inf, scores)}
    if "out" in wanted:
        slot = jnp.arange(wanted["out"].shape[2])
        rank = slot - options["strict"]
        order = jnp.argsort(scores, descending=True, stable=True)
        ranked = jnp.moveaxis(take(jnp.moveaxis(order, 2, 0), rank), 0, 2)
        chosen = jnp.where(rank < 0, own.clip(max=np.iinfo(wanted["out"].dtype).max), ranked)
        is_filled = (own >= 0) & (rank < competes.sum(2, keepdims=True))
        results["out"] = jnp.where(is_filled, chosen, slot if options["fill_future"] else -1)
    return results


def superposition(arrays: Arrays, _: Options, __: Outlines) -> Arrays:
    wide = {name: array.astype(wide_dtype(arrays["local"])) for name, array in arrays.items()}
    gates = wide.get("weights", jnp.full((1, 1, 3), 1 / 3, wide["local"].dtype))
    if "logits" in wide:
        gates = jax.nn.softmax(wide["logits"])
    gates = gates[:, None] if gates.ndim == 3 else gates
    local, sparse, compressed = jnp.split(gates, 3, axis=-1)
    return {
        "out": local * wide["local"] + sparse * wide["sparse"] + compressed * wide["compressed"]
    }
