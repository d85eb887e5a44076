"""Each op, and a layer of all of them, with inputs that the tuned kernels take."""

import torch

from deltakern.torch import causal_conv1d, delta_rule, gated_rms_norm
from oracles import random, rule_inputs

OPS = {
    "delta_rule": delta_rule,
    "causal_conv": causal_conv1d,
    "gated_norm": lambda **arguments: (gated_rms_norm(**arguments),),
}


def op_inputs(op, device, dtype=torch.bfloat16, tokens=24):
    if op == "delta_rule":
        return rule_inputs(device, dtype=dtype, batch=1, tokens=tokens, sizes=(1, 2, 128, 128))
    if op == "causal_conv":
        return {"x": random(device, 1, tokens, 64, dtype=dtype), "weight": random(device, 64, 4)}
    x, z = (random(device, 1, tokens, 2, 128, dtype=dtype) for _ in range(2))
    return {"x": x, "z": z, "weight": random(device, 128)}


def mixer(qkv, z, a, b, conv_weight, A_log, norm_weight, state=None, cu_seqlens=None):
    """Returns y, the convolution's history and the rule's state."""
    qkv, history = causal_conv1d(qkv, conv_weight, activation="silu", cu_seqlens=cu_seqlens)
    q, k, v = qkv.unflatten(2, (4, 128)).split([1, 1, 2], dim=2)
    raw = {"normalize_qk": True, "decay_form": "softplus", "A_log": A_log, "gate_form": "sigmoid"}
    o, state = delta_rule(q, k, v, a, b, initial_state=state, cu_seqlens=cu_seqlens, **raw)
    return gated_rms_norm(o, z, norm_weight), history, state


def mixer_inputs(device, tokens=9, sequences=1):
    shapes = {"qkv": [512], "z": [2, 128], "a": [2], "b": [2]}
    inputs = {n: random(device, 1, tokens, *s, dtype=torch.bfloat16) for n, s in shapes.items()}
    shapes = {"conv_weight": [512, 4], "A_log": [2], "norm_weight": [128]}
    shapes["state"] = [sequences, 2, 128, 128]
    return inputs | {name: random(device, *shape) for name, shape in shapes.items()}
