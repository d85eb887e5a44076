"""Seeded random inputs for a case, named as `deltakern.torch` names its arguments."""

import itertools
import math

import torch

from deltakern.cli.cases import (
    DECAYS,
    AttentionCase,
    Case,
    CentroidsCase,
    ConvCase,
    DeltaRuleCase,
    IndexCase,
    LayerCase,
    MixerCase,
    NormCase,
    ProjectionCase,
    SuperpositionCase,
)

Tensors = dict[str, torch.Tensor]

GRADIENT = "grad_"  # Before the name of an input or a result.


def make_inputs(case: Case, device: str, decay: str = "mild") -> Tensors:
    """The same case, device and decay always give the same values."""
    generator = torch.Generator(device).manual_seed(0)
    if isinstance(case, ConvCase):
        inputs = _conv_inputs(case, generator)
    elif isinstance(case, NormCase):
        inputs = _norm_inputs(case, generator)
    elif isinstance(case, ProjectionCase):
        inputs = _projection_inputs(case, generator)
    elif isinstance(case, LayerCase):
        inputs = _layer_inputs(case, generator)
    elif isinstance(case, AttentionCase):
        inputs = _attention_inputs(case, generator, DECAYS[decay])
    elif isinstance(case, IndexCase):
        inputs = _index_inputs(case, generator)
    elif isinstance(case, MixerCase):
        inputs = _mixer_inputs(case, generator, DECAYS[decay])
    else:
        inputs = _delta_rule_inputs(case, generator, DECAYS[decay])
    if case.trains:
        output = _like_output(case, inputs)
        for name, like in (("output", output), ("state", inputs.get("initial_state"))):
            if like is not None:
                inputs[GRADIENT + name] = torch.empty_like(like).normal_(generator=generator)
    return inputs


def _like_output(case: Case, inputs: Tensors) -> torch.Tensor:
    if isinstance(case, CentroidsCase):
        return inputs["keys"][:, : case.blocks]
    if isinstance(case, AttentionCase) and case.form == "dragon":
        batch, tokens, heads, _ = inputs["q"].shape
        return inputs["q"].new_empty(batch, heads, tokens, case.value_size).transpose(1, 2)
    return next(inputs[name] for name in ("v", "x", "local") if name in inputs)


def with_own_state(inputs: Tensors) -> Tensors:
    """The same inputs, but for copies of the states that a call may advance."""
    return {name: x.clone() if name.startswith("initial_") else x for name, x in inputs.items()}


def boundaries(case: DeltaRuleCase | AttentionCase, device: torch.device) -> torch.Tensor:
    """The case's `cu_seqlens`."""
    return torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)


def _normal(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=dtype, device=generator.device)


def _delta_rule_inputs(case: DeltaRuleCase, generator: torch.Generator, strength: float) -> Tensors:
    dtype = getattr(torch, case.dtype)
    tokens = (1, case.tokens) if case.packed else (len(case.lengths), case.lengths[0])
    heads = (*tokens, case.value_heads)
    # Everything is drawn in its final dtype and changed in place: the largest cases fill a card.
    inputs = {
        name: _normal(generator, dtype, *tokens, case.key_heads, case.key_size) for name in "qk"
    }
    if not case.normalize:
        for x in inputs.values():
            x /= torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    inputs["v"] = _normal(generator, dtype, *heads, case.value_size)
    if case.rule == "gdn":
        raw = _normal(generator, torch.float32, *heads)
    else:
        raw = _normal(generator, dtype, *heads, case.key_size)
    inputs["g"] = raw.exp_().log1p_().mul_(-strength)
    if case.rule == "gdn2":
        inputs["erase"] = _normal(generator, dtype, *heads, case.key_size).sigmoid_()
        inputs["write"] = _normal(generator, dtype, *heads, case.value_size).sigmoid_()
    else:
        inputs["beta"] = _normal(generator, dtype, *heads).sigmoid_()
    return inputs | _sequences(case, generator)


def _mixer_inputs(case: MixerCase, generator: torch.Generator, strength: float) -> Tensors:
    dtype, rows = getattr(torch, case.dtype), len(case.lengths)
    tokens = (1, case.tokens) if case.packed else (rows, case.lengths[0])
    decays = (case.value_heads, case.key_size) if case.rule == "kda" else (case.value_heads,)
    shapes = {
        "qkv": (*tokens, case.channels),
        "z": (*tokens, case.value_heads, case.value_size),
        "a": (*tokens, *decays),
        "b": (*tokens, case.value_heads),
        "conv_weight": (case.channels, case.width),
        "norm_weight": (case.value_size,),
        "initial_history": (rows, case.channels, case.width),
    }
    inputs = {name: _normal(generator, dtype, *shape) for name, shape in shapes.items()}
    inputs["conv_weight"] *= 0.5
    inputs["dt_bias"] = _normal(generator, torch.float32, *decays).mul_(0.1)
    A_log = math.log(max(strength, 1e-30))
    inputs["A_log"] = torch.full((case.value_heads,), A_log, device=generator.device)
    return inputs | _sequences(case, generator)


def _projection_inputs(case: ProjectionCase, generator: torch.Generator) -> Tensors:
    """Outputs are about as large as inputs."""
    dtype, size = getattr(torch, case.dtype), case.depth**-0.5
    x = _normal(generator, dtype, case.tokens, case.depth)
    if not case.bits:
        return {"x": x, "weight": _normal(generator, dtype, case.rows, case.depth).mul_(size)}
    words = x.new_empty(case.rows, case.depth * case.bits // 32, dtype=torch.int32)
    words.random_(-(2**31), 2**31, generator=generator)
    scales, biases = x.new_empty(2, case.rows, case.depth // case.group_size)
    scales.uniform_(2 * size, 4 * size, generator=generator).div_(2**case.bits - 1)
    biases.uniform_(-2 * size, -size, generator=generator)
    return {"x": x, "weight": words, "scales": scales, "biases": biases}


def _layer_inputs(case: LayerCase, generator: torch.Generator) -> Tensors:
    """The weights have their names in the layer."""
    mixer = _mixer_inputs(case.mixer, generator, DECAYS["mild"])
    inputs = {
        name: mixer[name] for name in ("A_log", "dt_bias", "initial_state", "initial_history")
    }
    inputs["conv1d.weight"] = mixer["conv_weight"].unsqueeze(1)
    inputs["norm.weight"] = mixer["norm_weight"]
    inputs["x"] = _normal(generator, mixer["qkv"].dtype, *mixer["qkv"].shape[:2], case.hidden_size)
    for module, part in case.projections.items():
        weights = _projection_inputs(part, generator)
        inputs |= {f"{module}.{name}": x for name, x in weights.items() if name != "x"}
    return inputs


def _attention_inputs(case: AttentionCase, generator: torch.Generator, strength: float) -> Tensors:
    dtype, heads = getattr(torch, case.dtype), case.heads
    batch, tokens = (1, sum(case.lengths)) if case.packed else (len(case.lengths), case.lengths[0])
    decays = (batch, tokens, heads) if case.form == "gla" else (heads,)
    g = _normal(generator, torch.float32, *decays).exp_().log1p_().mul_(-strength)
    if case.form == "dragon":
        q = _normal(generator, dtype, batch, heads, tokens, case.key_size).relu_()
        v = _normal(generator, dtype, batch, tokens, 1, case.value_size)
        inputs = {"q": q.mul_(case.key_size**-0.5).transpose(1, 2), "v": v, "decay": g.exp_()}
    else:
        sizes = {"q": case.key_size, "k": case.key_size, "v": case.value_size}
        inputs = {n: _normal(generator, dtype, batch, tokens, heads, d) for n, d in sizes.items()}
        inputs["g"] = g
    return inputs | _sequences(case, generator)


def _index_inputs(case: IndexCase, generator: torch.Generator) -> Tensors:
    dtype = getattr(torch, case.dtype)
    tokens = (case.batch, case.length)
    shapes: dict[str, tuple[int, ...]]
    if isinstance(case, SuperpositionCase):
        stream = (case.batch, case.heads, case.length, case.size)
        shapes = {"local": stream, "sparse": stream, "compressed": stream, "logits": (*tokens, 3)}
    elif isinstance(case, CentroidsCase):
        shapes = {"keys": (*tokens, case.size)}
    else:
        shapes = {"q": (*tokens, case.size), "centroids": (case.batch, case.blocks, case.size)}
    return {name: _normal(generator, dtype, *shape) for name, shape in shapes.items()}


def _sequences(case: DeltaRuleCase | AttentionCase, generator: torch.Generator) -> Tensors:
    inputs = {}
    if case.packed:
        inputs["cu_seqlens"] = boundaries(case, generator.device)
    if case.resumes:
        heads = case.heads if isinstance(case, AttentionCase) else case.value_heads
        shape = (len(case.lengths), heads, case.key_size, case.value_size)
        inputs["initial_state"] = _normal(generator, torch.float32, *shape).mul_(0.1)
    return inputs


def _conv_inputs(case: ConvCase, generator: torch.Generator) -> Tensors:
    dtype = getattr(torch, case.dtype)
    if case.channel_last:
        x = _normal(generator, dtype, case.batch, case.length, case.channels)
    else:
        x = _normal(generator, dtype, case.batch, case.channels, case.length).transpose(1, 2)
    inputs = {"x": x, "weight": _normal(generator, dtype, case.channels, case.width).mul_(0.5)}
    if case.resumes:
        inputs["initial_state"] = _normal(generator, dtype, case.batch, case.channels, case.width)
    return inputs


def _norm_inputs(case: NormCase, generator: torch.Generator) -> Tensors:
    dtype = getattr(torch, case.dtype)
    shape = (1, case.tokens, case.heads, case.size)
    inputs = {name: _normal(generator, dtype, *shape) for name in "xz"}
    return {**inputs, "weight": _normal(generator, dtype, case.size)}
