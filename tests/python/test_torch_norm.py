from functools import partial

import pytest
import torch

import oracles
from deltakern.torch import gated_rms_norm
from gradients import assert_gradients, gradcheck
from oracles import assert_close, random

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def norm_inputs(device, dtype=torch.float32, shape=(2, 9, 3, 128)):
    x, z = (random(device, *shape, dtype=dtype) for _ in range(2))
    return {"x": x, "z": z, "weight": random(device, shape[-1])}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ["silu", "swish", "sigmoid"])
def test_values_and_gradients_match_the_formula(device, dtype, activation):
    arguments = norm_inputs(device, dtype) | {"activation": activation}
    y = gated_rms_norm(**arguments)
    assert y.dtype == dtype
    assert_close(y, oracles.gated_norm(**arguments)[0])
    assert_gradients(gated_rms_norm, oracles.gated_norm, arguments, dtype, used=[0])


@pytest.mark.parametrize("shape", [(24,), (5, 24), (0, 3, 24)], ids=str)
def test_any_rank_without_a_weight(device, shape):
    arguments = norm_inputs(device, shape=shape) | {"weight": None}
    assert_close(gated_rms_norm(**arguments), oracles.gated_norm(**arguments)[0])
    assert_gradients(gated_rms_norm, oracles.gated_norm, arguments, used=[0])


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["y", "sum", "both"])
def test_a_residual_in_a_wider_dtype(device, used):
    arguments = norm_inputs(device, torch.bfloat16) | {"eps": 0.5, "weight_shift": 1.0}
    arguments |= {"bias": random(device, 128), "residual": random(device, 2, 9, 3, 128)}
    function = partial(gated_rms_norm, sum=torch.float32)
    (y, total), expected = function(**arguments), oracles.gated_norm(**arguments)
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, expected[0])
    assert_close(total, expected[1])
    assert_gradients(function, oracles.gated_norm, arguments, torch.bfloat16, used)


def test_in_place(device):
    def in_place(x, residual, **others):
        x, residual = x.clone(), residual.clone()
        gated_rms_norm(x, residual=residual, out=x, sum=residual, **others)
        return x, residual

    arguments = norm_inputs(device) | {"residual": random(device, 2, 9, 3, 128)}
    for found, expected in zip(in_place(**arguments), oracles.gated_norm(**arguments), strict=True):
        assert_close(found, expected)
    assert_gradients(in_place, oracles.gated_norm, arguments)


def test_gradcheck():
    arguments = norm_inputs("cpu", shape=(2, 5)) | {"sum": torch.float64, "weight_shift": 1.0}
    gradcheck(
        gated_rms_norm, arguments | {"bias": random("cpu", 5), "residual": random("cpu", 2, 5)}
    )


@pytest.mark.parametrize(
    ("name", "value", "exception"),
    [
        ("x", None, ValueError),
        ("x", torch.zeros(1, 1, 1, 2, 5), ValueError),
        ("z", None, ValueError),
        ("z", torch.zeros(5), ValueError),
        ("weight", torch.zeros(4), ValueError),
        ("residual", torch.zeros(2, 5).long(), TypeError),
        ("eps", -1.0, ValueError),
        ("activation", "relu", ValueError),
        ("sum", True, TypeError),
        ("sum", torch.int32, TypeError),
        ("out", torch.zeros(2, 5).half(), TypeError),
    ],
)
def test_bad_input_is_named(name, value, exception):
    with pytest.raises(exception, match=f"^gated_norm: {name}: expected"):
        gated_rms_norm(**norm_inputs("cpu", shape=(2, 5)) | {name: value})
