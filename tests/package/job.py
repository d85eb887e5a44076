"""Runs the delta rule of an installed deltakern through the front ends named, and checks it.

It needs nothing but those front ends' packages. The others must ask for theirs.
"""

import importlib
import importlib.util
import math
import random
import sys

import deltakern

TOKENS, SIZE = 70, 16


def formula(q, k, v, g, beta):
    """One head's outputs, in Python's floats."""
    columns = [[0.0] * SIZE for _ in range(SIZE)]
    for t in range(TOKENS):
        for j, column in enumerate(columns):
            column[:] = [math.exp(g[t]) * s for s in column]
            written = beta[t] * (v[t][j] - dot(column, k[t]))
            column[:] = [s + key * written for s, key in zip(column, k[t], strict=True)]
            yield dot(column, q[t]) / math.sqrt(SIZE)


def dot(x, y):
    return sum(a * b for a, b in zip(x, y, strict=True))


def with_numpy(inputs):
    import numpy as np

    from deltakern.numpy import run

    arrays = {name: np.array(x, np.float32)[None, :, None] for name, x in inputs.items()}
    out = np.empty_like(arrays["v"])
    run("delta_rule", **arrays, out=out)
    return out, None


def with_torch(inputs):
    import torch

    from deltakern.torch import delta_rule

    tensors = {name: torch.tensor(x)[None, :, None] for name, x in inputs.items()}
    tensors["v"].requires_grad_()
    out = delta_rule(**tensors)[0]
    compiled = torch.compile(delta_rule, fullgraph=True, backend="aot_eager")(**tensors)[0]
    assert torch.equal(compiled, out)
    (out.sum() + compiled.sum()).backward()
    return out, tensors["v"].grad / 2


def with_jax(inputs):
    import jax

    from deltakern.jax import delta_rule

    arrays = {name: jax.numpy.array(x)[None, :, None] for name, x in inputs.items()}
    out, pull = jax.vjp(jax.jit(lambda v: delta_rule(**arrays | {"v": v})[0]), arrays["v"])
    return out, pull(jax.numpy.ones_like(out))[0]


def check(front_end):
    draw = random.Random(0).uniform
    inputs = {x: [[draw(-0.4, 0.4) for _ in range(SIZE)] for _ in range(TOKENS)] for x in "qkv"}
    inputs["g"] = [draw(-0.2, 0) for _ in range(TOKENS)]
    inputs["beta"] = [draw(0, 1) for _ in range(TOKENS)]
    expected = list(formula(**inputs))

    deltakern.reset_counters()
    with deltakern.set_profiling(True):
        out, grad_v = {"numpy": with_numpy, "torch": with_torch, "jax": with_jax}[front_end](inputs)
        error = math.dist(out.reshape(-1).tolist(), expected) / math.hypot(*expected)
    assert error < 1e-5, error
    if grad_v is not None:  # The sum of the outputs is linear in v.
        values = [value for row in inputs["v"] for value in row]
        assert math.isclose(dot(grad_v.reshape(-1).tolist(), values), sum(expected), rel_tol=1e-4)
    ran = [kernel.name for kernel in deltakern.kernels("delta_rule") if kernel.launches]
    assert ran, "no kernel of the library ran"
    version = sys.modules[front_end].__version__
    print(f"{front_end} {version}: error {error:.1e}, by {', '.join(ran)}")


def check_absent(front_end):
    try:
        importlib.import_module(f"deltakern.{front_end}")
    except ModuleNotFoundError as error:
        message = str(error)
    else:
        message = f"deltakern.{front_end} was imported without {front_end}"
    assert f"pip install 'deltakern[{front_end}]'" in message, message


if __name__ == "__main__":
    assert deltakern.__file__.startswith(sys.prefix), deltakern.__file__
    print(f"Python {sys.version.split()[0]}; CUDA: {deltakern.status().backends['cuda'].reason}")
    for name in ("numpy", "torch", "jax", "transformers"):
        if importlib.util.find_spec(name) is None:
            check_absent(name)
    for name in sys.argv[1:]:
        check(name)
