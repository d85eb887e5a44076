"""GatedDeltaNet, which newer versions of ONNX Runtime have beside LinearAttention."""

import torch

from deltakern.cli.bench.peers.onnx_node import bind_node
from deltakern.cli.cases import DeltaRuleCase
from deltakern.cli.contender import Call, DeclinedError
from deltakern.cli.inputs import Tensors


def bind(case: DeltaRuleCase, inputs: Tensors) -> Call:
    """Its state is [N, heads, V, K], and is required for a batch without boundaries."""
    if case.rule == "gdn2":
        raise DeclinedError("it has no erase and write gates")
    if case.resumes:
        past = state = inputs["initial_state"].transpose(-1, -2).contiguous()
    else:
        past = torch.zeros(len(case.lengths), case.value_heads, case.value_size, case.key_size)
        state = torch.empty_like(past)
    output = torch.empty_like(inputs["v"])
    run = bind_node(
        "GatedDeltaNet",
        [inputs["q"], inputs["k"], inputs["v"], None, inputs["g"], inputs["beta"], past],
        [output, state],
        qk_l2_norm=int(case.normalize),
    )
    return Call(run, lambda _: {"output": output, "state": state.transpose(-1, -2)})
