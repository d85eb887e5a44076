"""The table in docs/support.md, against the library's plans."""

import os
from functools import partial

import pytest
import torch

import deltakern
from deltakern import torch as ops
from manual import ROOT

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.half}
NONE = "\N{EN DASH}"


def read_table():
    """Each column's cells, by op and pass."""
    text = (ROOT / "docs" / "support.md").read_text(encoding="utf-8")
    table = next(part for part in text.split("\n\n") if part.startswith("| Op |"))
    header, _, *rows, _hardware = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()
    )
    columns, op = {title: {} for title in header[2:]}, None
    for row in rows:
        op = row[0] or op
        for title, cell in zip(columns, row[2:], strict=True):
            columns[title][op, row[1]] = cell
    return columns


COLUMNS = read_table()
PLAIN = COLUMNS.pop("Plain JAX")


def typical(front, op, decodes, new):
    """A call of torch's or JAX's function. `new(*shape)` makes an input, which comes first."""
    tokens, states = (1, {"initial_state": new(1, 8, 128, 128, state=True)}) if decodes else (0, {})
    tokens = tokens or {"block_topk": 2048, "affine_matmul": 128}.get(op, 512)
    x, gate, rows = new(1, tokens, 8, 128), new(1, tokens, 8), new(1, tokens, 128)
    match op:
        case "delta_rule":
            return partial(front.delta_rule, x, x, x, gate, gate, **states)
        case "delta_rule_summary":
            return partial(front.delta_rule_summary, x, x, gate, gate)
        case "linear_attention":
            return partial(front.linear_attention, x, x, x, gate, **states)
        case "causal_conv":
            return partial(front.causal_conv1d, rows, new(128, 4))
        case "gated_norm":
            return partial(front.gated_rms_norm, x, x, new(128))
        case "mixer":
            inputs = new(1, tokens, 3072), x, gate, gate, new(3072, 4), new(8), new(8), new(128)
            state = front.MixerState.zeros(1, 8, 8, 128, 128, dtype=x.dtype)
            return partial(front.gated_delta_mixer, *inputs, key_heads=8, state=state)
        case "mixer_commit":
            return front.MixerState.zeros(1, 8, 8, 128, 128, dtype=x.dtype, journal_length=4).commit
        case "affine_matmul":
            weights = torch.zeros(256, 16, dtype=torch.int32), new(256, 2), new(256, 2)
            return partial(front.affine_matmul, rows, *weights, bits=4, group_size=64)
        case "block_centroids":
            return partial(front.block_centroids, rows)
        case "block_topk":
            return partial(front.block_topk, rows, new(1, 32, 128))
        case "superposition":
            return partial(front.superposition, x, x, x)
    raise AssertionError(f"{op} needs a typical call")


def plan_of(op, step, backend, dtype, kernel=None):
    """The kernel's name, or None if the call is refused."""

    def new(*shape, state=False):
        kept = torch.promote_types(dtype, torch.float32) if state else dtype
        return torch.zeros(shape, dtype=kept, requires_grad=step == "Backward")

    with torch.device("cuda" if backend == "cuda" else "cpu"):
        call = typical(ops, op, step == "Decode", new)
    try:
        if step == "Backward":
            y = call(backward_kernel=kernel)
            y = y[0] if isinstance(y, tuple) else y
            call = partial(y.backward, torch.zeros_like(y))
        else:
            call = partial(call, kernel=kernel)
        with deltakern.use_backend(backend):
            return deltakern.explain(call).kernel
    except deltakern.UnsupportedError:
        return None


def kernels_of(op, step, backend):
    rows = deltakern.kernels(f"{op}_backward" if step == "Backward" else op)
    return [row.name for row in rows if row.backend == backend and not row.unavailable]


def test_the_table_has_every_op_and_pass():
    listed = {f"{op}_backward" if step == "Backward" else op for op, step in PLAIN}
    assert listed == {kernel.op for kernel in deltakern.kernels()}


@pytest.mark.parametrize(
    ("title", "dtype"), [(title, name) for title in COLUMNS for name in DTYPES if name in title]
)
def test_a_column_is_what_the_library_plans(title, dtype, request):
    backend = title.split()[0].lower()
    if backend == "cuda":
        request.getfixturevalue("cuda")
    elif backend == "webgpu" and not os.environ.get("DELTAKERN_WEBGPU_ADAPTER"):
        pytest.skip("DELTAKERN_WEBGPU_ADAPTER names no adapter to test")
    best_isa = kernels_of("gated_norm", "Forward", "cpu")[0].removeprefix("cpu_")

    listed, planned = {}, {}
    for (op, step), cell in COLUMNS[title].items():
        plan = partial(plan_of, op, step, backend, DTYPES[dtype])
        names = [f"{backend}_{name}" for name in cell.strip("*").split(" / ")]
        names = [name.replace("ISA", best_isa) for name in names]
        if len(names) == 2 and names[0] not in kernels_of(op, step, backend):  # Not sm_90.
            del names[0]
        listed[op, step] = [None] if cell == NONE else names
        planned[op, step] = [plan(), *map(plan, names[1:])]
        if cell.startswith("**"):
            # Asked by name, the decode kernel takes a prefill too, token by token.
            others = {*kernels_of(op, step, backend)} - {*names, "cuda_decode"}
            planned[op, step] += filter(None, map(plan, others))
    assert planned == listed


def test_the_plain_column_is_what_jax_lowers():
    from jax_cases import BF16, dk, jax

    def lowers(op, step):
        def new(*shape, state=False):
            return jax.numpy.zeros(shape, "float32" if state else BF16)

        def forward(first):
            call = typical(dk, op, step == "Decode", new)
            y = call.func(first + call.args[0], *call.args[1:], **call.keywords, kernel="plain")
            return jax.tree.leaves(y)[0].sum()

        function = jax.grad(forward) if step == "Backward" else forward
        return "custom_call @deltakern" not in jax.jit(function).lower(new()).as_text()

    assert not hasattr(dk, "affine_matmul")
    with pytest.raises(deltakern.UnsupportedError, match="journal"):
        dk.MixerState.zeros(1, 1, 1, 8, 8, journal_length=4).commit(kernel="plain")
    absent = ("affine_matmul", "mixer_commit")
    assert {row: "Yes" if row[0] not in absent and lowers(*row) else NONE for row in PLAIN} == PLAIN
