"""A projection and a whole layer as contenders."""

from functools import partial

import torch

from deltakern.cli.cases import LayerCase, ProjectionCase
from deltakern.cli.contender import Call, output_alone
from deltakern.cli.inputs import Tensors
from deltakern.torch import GatedDeltaLayer, MixerState, affine_matmul


def _with_codes(inputs: Tensors) -> Tensors:
    """The reference's inputs come in float64, which holds a word of codes exactly."""
    codes = {name.removesuffix("scales") + "weight" for name in inputs if name.endswith("scales")}
    return {name: x.int() if name in codes else x for name, x in inputs.items()}


def bind_projection(case: ProjectionCase, inputs: Tensors, kernel: str | None) -> Call:
    """Takes any slice of a case's rows, and float64 inputs too."""
    run = partial(
        affine_matmul,
        **_with_codes(inputs),
        bits=case.bits,
        group_size=case.group_size if case.bits else 0,
        constant_weights=case.constant_weights,
        kernel=kernel,
    )
    return Call(run, output_alone)


def bind_layer(case: LayerCase, inputs: Tensors) -> Call:
    """Takes float64 inputs too."""
    mixer = case.mixer
    layer = GatedDeltaLayer(
        case.hidden_size,
        mixer.key_heads,
        mixer.value_heads,
        mixer.key_size,
        mixer.value_size,
        mixer.width,
        quantization=(case.bits, ProjectionCase.group_size) if case.bits else None,
        constant_weights=True,
        device="meta",
    )
    weights = {name: x.detach() for name, x in _with_codes(inputs).items()}
    x, *states = (weights.pop(name) for name in ("x", "initial_state", "initial_history"))
    layer.load_state_dict(weights, assign=True)
    layer.stack_projections()
    if x.is_cuda:
        torch.cuda.synchronize()  # The weights are constant from here on.
    state = MixerState(states[0], states[1], offset=None)
    return Call(
        partial(layer.requires_grad_(False), x, state),
        lambda y: {"output": y, "state": state.recurrent, "history": state.history},
    )
