"""The torch code that transformers' Qwen3.5 runs when no kernel library is installed."""

import inspect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from transformers.models.qwen3_5 import modeling_qwen3_5

from deltakern.cli.bench.peers.layouts import repeat_key_heads
from deltakern.cli.cases import Case, ConvCase, DeltaRuleCase, NormCase
from deltakern.cli.contender import Call, DeclinedError, output_alone
from deltakern.cli.inputs import Tensors


def _torch_code(name: str) -> Callable[..., Any]:
    """The function beneath the wrapper that would hand over to FLA or causal-conv1d."""
    function: Callable[..., Any] = inspect.unwrap(attrgetter(name)(modeling_qwen3_5))
    if function.__module__ != modeling_qwen3_5.__name__:
        raise RuntimeError(f"{name} has been replaced by {function.__module__}")
    return function


def bind(case: Case, inputs: Tensors) -> Call:
    """The model repeats the key heads before the call, so that is not timed."""
    if isinstance(case, ConvCase):
        return _bind_conv(case, inputs)
    if isinstance(case, NormCase):
        norm = SimpleNamespace(
            weight=inputs["weight"], variance_epsilon=case.eps, activation="silu"
        )
        forward = _torch_code("Qwen3_5RMSNormGated.forward")
        return Call(partial(forward, norm, inputs["x"], inputs["z"]), output_alone)
    if not isinstance(case, DeltaRuleCase) or case.rule != "gdn":
        raise DeclinedError("its adapter covers GDN only")
    inputs = repeat_key_heads(case, inputs)
    return Call(
        partial(
            _torch_code(f"torch_{'recurrent' if case.is_step else 'chunk'}_gated_delta_rule"),
            *(inputs[name] for name in ("q", "k", "v", "g", "beta")),
            initial_state=inputs.get("initial_state"),
            output_final_state=True,
            use_qk_l2norm_in_kernel=case.normalize,
        )
    )


def _bind_conv(case: ConvCase, inputs: Tensors) -> Call:
    x, weight = inputs["x"].transpose(1, 2), inputs["weight"]
    if case.resumes and case.trains:
        raise DeclinedError("it advances the state in place")
    if case.resumes:
        state = inputs["initial_state"]
        return Call(
            partial(_torch_code("causal_conv1d_update"), x, state, weight, activation="silu"),
            lambda y: {"output": y.transpose(1, 2), "state": state},
        )
    return Call(
        partial(_torch_code("causal_conv1d_fn"), x, weight, activation="silu"),
        lambda y: {"output": y.transpose(1, 2)},
    )
