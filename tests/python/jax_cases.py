"""Runs a function of `deltakern.jax`, and its namesake in `deltakern.torch` on the reference."""

import os

import numpy as np
import pytest
import torch

import deltakern
import deltakern.torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the card.
# These calls are small, so compiling is all that takes time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0")
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)

import deltakern.jax as dk  # noqa: E402

BF16 = jax.numpy.bfloat16
# Of results and of gradients.
LIMITS = {
    "float64": (1e-12, 1e-11),
    "float32": (1e-5, 1e-4),
    "bfloat16": (5e-3, 1e-2),
    "float16": (1e-3, 4e-3),
}


def find_device(platform):
    if platform == "cuda":
        backend = deltakern.status().backends["cuda"]
        if not backend.available:
            pytest.skip(f"deltakern's CUDA back end is unavailable: {backend.reason}")
    try:
        return jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip(f"JAX sees no {platform} device")


class Random:
    def __init__(self, dtype=np.float32, seed=0):
        self.dtype, self.source = dtype, np.random.default_rng(seed)

    def normal(self, *shape, dtype=None):
        return self.source.standard_normal(shape).astype(dtype or self.dtype)

    def uniform(self, *shape, dtype=None):
        return self.source.random(shape).astype(dtype or self.dtype)

    def unit(self, *shape):
        x = self.source.standard_normal(shape)
        return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(self.dtype)

    def rule(self, kind="gdn", *, batch=2, tokens=70, sizes=(2, 4, 16, 24)):
        key_heads, heads, key_dim, value_dim = sizes
        per_key, per_value = (batch, tokens, heads, key_dim), (batch, tokens, heads, value_dim)
        inputs = {name: self.unit(batch, tokens, key_heads, key_dim) for name in "qk"}
        inputs["v"] = self.normal(*per_value)
        inputs["g"] = -0.3 * self.uniform(*per_key[: 3 if kind == "gdn" else 4], dtype=np.float32)
        if kind == "gdn2":
            return inputs | {"erase": self.uniform(*per_key), "write": self.uniform(*per_value)}
        return inputs | {"beta": self.uniform(*per_key[:3])}

    def mixer(self, *, batch=2, tokens=9, sizes=(2, 4, 16, 24)):
        key_heads, heads, key_dim, value_dim = sizes
        channels = 2 * key_heads * key_dim + heads * value_dim
        return {
            "qkv": self.normal(batch, tokens, channels),
            "z": self.normal(batch, tokens, heads, value_dim),
            "a": self.normal(batch, tokens, heads),
            "b": self.normal(batch, tokens, heads),
            "conv_weight": self.normal(channels, 4),
            "A_log": self.normal(heads, dtype=np.float32) - 1,
            "dt_bias": self.normal(heads, dtype=np.float32),
            "norm_weight": self.normal(value_dim),
            "key_heads": key_heads,
        }


def integers(*values):
    return np.array(values, np.int32)


def is_floating(value):
    return isinstance(value, np.ndarray) and jax.numpy.issubdtype(value.dtype, np.floating)


def to_torch(value):
    """Floating arrays become float64."""
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value.astype(np.float64) if is_floating(value) else value.copy())


def assert_close(actual, expected, limit=1e-5, name=""):
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().numpy()
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    found = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
    assert found <= limit, f"{name}: error {found:.3g} > {limit}"


def assert_trees_close(actual, expected, limit=1e-5):
    jax.tree.map(lambda a, b: assert_close(a, b, limit), actual, expected)


def as_list(results):
    return [x for x in (results if isinstance(results, tuple) else (results,)) if x is not None]


def compare(function, arguments, kernel, *, gradients=True, checked=None, variants=(), factor=1):
    """Checks each result, and each gradient of a random mix of them. Returns both.

    `function` is a name, or takes a front end and returns a function. `checked` lists the gradients
    to check, if not all. Each of `variants` changes some arrays for a further run of the same code.
    The limits are those of the first array's dtype, times `factor`.
    """
    pick = (lambda module: getattr(module, function)) if isinstance(function, str) else function
    floating = [name for name, x in arguments.items() if is_floating(x)]
    limit, gradient_limit = (factor * x for x in LIMITS[str(arguments[floating[0]].dtype)])
    varied = floating if gradients else []

    def call(changed):
        return as_list(pick(dk)(**arguments | changed, kernel=kernel))

    @jax.jit
    def run(arrays, incoming):
        if not varied:
            return call(arrays), {}
        results, pull = jax.vjp(lambda x: call(arrays | x), {name: arrays[name] for name in varied})
        return results, pull(incoming)[0]

    random = Random(seed=1)
    outlines = jax.eval_shape(call, {}) if varied else []
    incoming = [random.normal(*x.shape, dtype=x.dtype) for x in outlines]
    for changes in ({}, *variants):
        given = arguments | changes
        results, found = run(
            {n: x for n, x in given.items() if isinstance(x, np.ndarray)}, incoming
        )

        tensors = {name: to_torch(x) for name, x in given.items()}
        leaves = [tensors[name].requires_grad_() for name in varied]
        with deltakern.use_backend("reference"):
            expected = as_list(pick(deltakern.torch)(**tensors))
        for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
            assert_close(result, reference, limit, f"result {index}")
        references = varied and torch.autograd.grad(expected, leaves, [*map(to_torch, incoming)])
        for name, reference in zip(varied, references, strict=True):
            assert found[name].dtype == arguments[name].dtype
            if checked is None or name in checked.split():
                assert_close(found[name], reference, gradient_limit, f"gradient of {name}")
    return results, found
