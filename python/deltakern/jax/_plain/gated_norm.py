"""The gated RMS norm."""

import jax
import jax.numpy as jnp

from deltakern.jax._call import Arrays, Options, Outlines, wide_dtype


def gated_norm(arrays: Arrays, options: Options, _: Outlines) -> Arrays:
    wide = {name: array.astype(wide_dtype(arrays["x"])) for name, array in arrays.items()}
    total = wide["x"] + wide.get("residual", 0)
    y = total * jax.lax.rsqrt(jnp.square(total).mean(-1, keepdims=True) + options.get("eps", 1e-6))
    y = y * (wide.get("weight", 1) + options.get("weight_shift", 0)) + wide.get("bias", 0)
    gate = jax.nn.silu if options["activation"] == "silu" else jax.nn.sigmoid
    return {"out": y * gate(wide["z"]), "sum": total}
