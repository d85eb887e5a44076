"""ONNX Runtime's LinearAttention and CausalConvWithState."""

import torch

from deltakern.cli.bench.peers.onnx_node import bind_node
from deltakern.cli.cases import ConvCase, DeltaRuleCase
from deltakern.cli.contender import Call, DeclinedError
from deltakern.cli.inputs import Tensors


def bind(case: DeltaRuleCase | ConvCase, inputs: Tensors) -> Call:
    """The recurrent state is advanced in place."""
    if isinstance(case, ConvCase):
        return _bind_conv(case, inputs)
    if case.rule == "gdn2" or case.normalize:
        raise DeclinedError("LinearAttention has neither GDN-2's gates nor a normalisation")
    q, k, v, g, beta = (inputs[name].flatten(2) for name in ("q", "k", "v", "g", "beta"))
    past = inputs.get("initial_state")
    shape = (len(case.lengths), case.value_heads, case.key_size, case.value_size)
    state = torch.empty(shape) if past is None else past
    output = torch.empty_like(inputs["v"])
    run = bind_node(
        "LinearAttention",
        [q, k, v, past, g, beta],
        [output.flatten(2), state],
        q_num_heads=case.key_heads,
        kv_num_heads=case.value_heads,
    )
    return Call(run, lambda _: {"output": output, "state": state})


def _bind_conv(case: ConvCase, inputs: Tensors) -> Call:
    op, weight = "CausalConvWithState", inputs["weight"][:, None]
    output = torch.empty_like(inputs["x"])
    history = case.width - 1
    if case.channel_last and not case.is_step:
        state = torch.empty(case.batch, history, case.channels)
        run = bind_node(
            op, [inputs["x"], weight], [output, state], activation="silu", channels_last=1
        )
        return Call(run, lambda _: {"output": output})
    state = torch.empty(case.batch, case.channels, history)
    past = [None, inputs["initial_state"][..., 1:].contiguous()] if case.resumes else []
    x, y = inputs["x"].transpose(1, 2), output.transpose(1, 2)
    run = bind_node(op, [x, weight, *past], [y, state], activation="silu")
    return Call(run, lambda _: {"output": output, "state": state})
