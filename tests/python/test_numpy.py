"""`deltakern.numpy`."""

import gc

import numpy as np
import pytest
import torch

import deltakern
import oracles
from deltakern import numpy as dk
from deltakern.numpy._ops import results_of
from deltakern.torch._native_op import NativeOp


def rule_call(dtype=torch.float32):
    inputs = oracles.rule_inputs("cpu", tokens=70, dtype=dtype)
    arrays = {name: x.numpy() for name, x in inputs.items()}
    batch, _, heads, value_dim = arrays["v"].shape
    state_shape = (batch, heads, arrays["k"].shape[3], value_dim)
    results = {
        "out": np.full_like(arrays["v"], np.nan),
        "final_state": np.full(state_shape, np.nan, np.promote_types(arrays["v"].dtype, "f4")),
    }
    return inputs, arrays | results


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_the_delta_rule_follows_its_formula(dtype):
    inputs, call = rule_call(dtype)
    call["out"] = call["out"][:, ::-1]  # Torch has no negative strides.
    dk.run("delta_rule", **call)
    for name, expected in zip(("out", "final_state"), oracles.rule(**inputs), strict=True):
        oracles.assert_close(torch.from_numpy(call[name].copy()), expected, dtype)


def test_every_op_lists_its_arguments():
    for op in {kernel.op for kernel in deltakern.kernels()}:
        assert list(dk.arguments(op))[-1] == "kernel"


def test_inputs_may_be_read_only(tmp_path):
    inputs, call = rule_call()
    np.save(tmp_path / "v.npy", call["v"])
    call["v"] = np.load(tmp_path / "v.npy", mmap_mode="r")
    call["beta"] = np.broadcast_to(np.float32(0.5), call["beta"].shape)
    dk.run("delta_rule", **call)
    expected, _ = oracles.rule(**inputs | {"beta": torch.full_like(inputs["beta"], 0.5)})
    oracles.assert_close(torch.from_numpy(call["out"]), expected, torch.float32)
    assert not call["v"].flags.writeable


def test_results_are_those_that_torch_declares():
    gc.unfreeze()  # conftest.py hides from the collector what was imported.
    declared = {op.name: op.outputs for op in gc.get_objects() if issubclass(type(op), NativeOp)}
    gc.freeze()
    for op in {kernel.op for kernel in deltakern.kernels()}:
        assert tuple(results_of(op)) == declared[op], op


def misaligned(x):
    return np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("out", lambda x: np.broadcast_to(x, x.shape), ValueError, "out: expected a writeable"),
        ("v", misaligned, ValueError, "v: expected an aligned"),
        ("v", np.ma.array, TypeError, "v: expected a NumPy array, got MaskedArray"),
        ("v", lambda x: x.astype(">f4"), ValueError, "v: .* native byte order"),
        ("v", torch.from_numpy, TypeError, "v: expected a NumPy array, got Tensor"),
        ("v", lambda x: x.tolist(), TypeError, "v: expected a NumPy array, got list"),
        ("beta", lambda _: 0.5, RuntimeError, "beta: .* a float is not a NumPy array"),
        ("v", lambda x: x.astype(np.complex64), TypeError, "v: .* got complex64"),
        ("v", lambda x: x[:, :5], ValueError, "v: expected"),
        ("value", lambda _: 1, TypeError, "got 'value'"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, spoil, error, message):
    _, call = rule_call()
    with pytest.raises(error, match=message):
        dk.run("delta_rule", **call | {name: spoil(call.get(name))})
    assert np.isnan(call["out"]).all()
    assert np.isnan(call["final_state"]).all()
