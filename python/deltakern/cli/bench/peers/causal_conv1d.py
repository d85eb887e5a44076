"""The CUDA kernels of causal-conv1d."""

from functools import partial

from causal_conv1d import causal_conv1d_fn, causal_conv1d_update

from deltakern.cli.cases import ConvCase
from deltakern.cli.contender import Call
from deltakern.cli.inputs import Tensors


def bind(case: ConvCase, inputs: Tensors) -> Call:
    """It takes x as [B, D, T], and picks its kernel by the strides."""
    x, weight = inputs["x"], inputs["weight"]
    if case.is_step:
        state = inputs["initial_state"]
        return Call(
            partial(causal_conv1d_update, x[:, 0], state, weight, activation="silu"),
            lambda y: {"output": y[:, None], "state": state},
        )
    return Call(
        lambda: causal_conv1d_fn(x.transpose(1, 2), weight, activation="silu"),
        lambda y: {"output": y.transpose(1, 2)},
    )
