"""The mixer as a contender, whole and as the three ops that it stands for."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltakern.cli.cases import CommitCase, MixerCase
from deltakern.cli.contender import Call, DeclinedError
from deltakern.cli.inputs import Tensors
from deltakern.torch import MixerState, causal_conv1d, delta_rule, gated_delta_mixer, gated_rms_norm


def split_heads(case: MixerCase, mixed: Tensor, z: Tensor) -> list[Tensor]:
    """Views of q, k and v in the convolution's output."""
    values = z.shape[2] * case.value_size
    keys = (mixed.shape[2] - values) // 2
    sizes = (case.key_size, case.key_size, case.value_size)
    parts = mixed.split_with_sizes([keys, keys, values], dim=2)
    return [x.unflatten(2, (x.shape[2] // n, n)) for x, n in zip(parts, sizes, strict=True)]


def bind_whole(case: MixerCase, inputs: Tensors, kernel: str | None) -> Call:
    """In a case that commits, only the commit is left to run, and `kernel` is its own."""
    device = inputs["qkv"].device
    rows = len(case.lengths)
    state = MixerState(inputs["initial_state"], inputs["initial_history"], offset=None)
    if case.journal:
        sizes = (case.key_heads, case.value_heads, case.key_size, case.value_size)
        state.decay_per_channel = case.rule == "kda"
        state.journal = MixerState.zeros(
            rows,
            *sizes,
            device=device,
            journal_length=case.journal,
            decay_per_channel=state.decay_per_channel,
        ).journal
    arguments: dict[str, Any] = {n: x for n, x in inputs.items() if not n.startswith("initial_")}
    mix = partial(gated_delta_mixer, **arguments, key_heads=case.key_heads, state=state)

    def read(y: Tensor) -> Tensors:
        stored = state.state_dict()
        return {"output": y, "state": stored["recurrent"], "history": stored["history"]}

    def stagger(copy: int) -> None:
        """Fills the journals unevenly. In step, only one sample in a period would write states."""
        slots = torch.arange(rows, device=device)
        for calls in range(case.period if case.period > 1 else 0):
            mix(read_slots=slots.where((slots + copy) % case.period >= calls, -1))

    if isinstance(case, CommitCase):
        found = {"output": mix(), "state": state.recurrent, "history": state.history}
        return Call(partial(state.commit, kernel=kernel), lambda _: found)
    return Call(partial(mix, kernel=kernel), read, prepare=stagger)


def bind_parts(case: MixerCase, inputs: Tensors) -> Call:
    """Three calls, as a user without the mixer makes them."""
    if case.journal:
        raise DeclinedError("only the mixer has a journal")
    return Call(partial(run_parts, case, inputs), dict, kernel="three ops")


def run_parts(case: MixerCase, inputs: Tensors) -> Tensors:
    """Takes any slice of a case's heads, and float64 inputs too."""
    state, history = inputs["initial_state"], inputs["initial_history"]
    cu_seqlens = inputs.get("cu_seqlens")
    mixed, _ = causal_conv1d(
        inputs["qkv"],
        inputs["conv_weight"],
        activation="silu",
        cu_seqlens=cu_seqlens,
        initial_state=history,
        final_state=history,
    )
    if mixed.dtype == torch.float64:  # This rounding is a part of the mixer's definition.
        mixed = mixed.to(getattr(torch, case.dtype)).double()
    q, k, v = split_heads(case, mixed, inputs["z"])
    o, _ = delta_rule(
        q,
        k,
        v,
        inputs["a"],
        inputs["b"],
        normalize_qk=True,
        decay_form="softplus",
        A_log=inputs["A_log"],
        dt_bias=inputs["dt_bias"],
        gate_form="sigmoid",
        cu_seqlens=cu_seqlens,
        initial_state=state,
        final_state=state,
    )
    y = gated_rms_norm(o, inputs["z"], inputs["norm_weight"], out=o)
    return {"output": y, "state": state, "history": history}
