"""The linear-attention ops of cuDNN's Python front end, on the engine that it picks."""

from functools import partial

import torch
from cudnn.linear_attention import ops

from deltakern.cli.bench.peers.layouts import flatten_batch, read_flat, repeat_key_heads
from deltakern.cli.cases import DeltaRuleCase
from deltakern.cli.contender import Call, DeclinedError
from deltakern.cli.inputs import Tensors, boundaries

_OPS = {"gdn": ops.gated_delta_net, "kda": ops.kimi_delta_attention, "gdn2": ops.gated_delta_net_v2}


def bind(case: DeltaRuleCase, inputs: Tensors) -> Call:
    """Where its Hopper engines are narrower than the op, the inputs are made to fit them."""
    if case.resumes:
        raise DeclinedError("its adapter covers prefill only")
    if torch.cuda.get_device_capability()[0] == 9:
        if case.rule == "gdn2" or (case.rule == "gdn" and case.normalize):
            raise DeclinedError("it has no Hopper engine for this")
        if case.rule == "gdn":
            inputs = repeat_key_heads(case, inputs)
    flat = flatten_batch(inputs)
    gates = [flat["erase"], flat["write"]] if case.rule == "gdn2" else [flat["beta"].float()]
    run = partial(
        _OPS[case.rule],
        *(flat[name] for name in "qkvg"),
        *gates,
        boundaries(case, flat["q"].device),
        output_final_state=True,
        use_qk_l2norm_in_kernel=case.normalize,
    )
    return Call(run, partial(read_flat, inputs))
