"""Four host devices that share a sequence against the float64 reference on the whole of it."""

import functools
import inspect
import re

import numpy as np
import pytest
import torch

import deltakern
import deltakern.distributed
import deltakern.torch
from jax_cases import (
    BF16,
    LIMITS,
    Random,
    assert_close,
    assert_trees_close,
    dk,
    integers,
    is_floating,
    jax,
    to_torch,
)
from splits import PER_TOKEN, SPLITS, random_split

parallel = pytest.importorskip("deltakern.jax.distributed")
P, TOKENS = jax.sharding.PartitionSpec, jax.sharding.PartitionSpec(None, "tokens")
RULE, CONV = "delta_rule", "causal_conv1d"


def sharded(op, arguments, devices, *, check=True):
    """Takes the arrays, each shard's tokens and the boundaries. The last two may be None."""
    options = {name: x for name, x in arguments.items() if not is_floating(x)}
    specs = {name: TOKENS if name in PER_TOKEN else P() for name in arguments.keys() - options}

    def function(arrays, lengths, boundaries):
        tokens = arrays.get("q", arrays.get("x")).shape[1] if lengths is None else lengths[0]
        plan = parallel.SequencePlan(tokens, boundaries, axis_name="tokens")
        out, final = getattr(parallel, op)(**arrays, **options, plan=plan)
        return [out] if final is None else [out, jax.lax.psum(final, "tokens")]

    return jax.shard_map(
        function,
        mesh=jax.sharding.Mesh(devices, ("tokens",)),
        in_specs=(specs, P("tokens"), P()),
        out_specs=[TOKENS, P()] if options.get("final_state", True) else [TOKENS],
        check_vma=check,
    )


def both_passes(function):
    @jax.jit
    def run(arrays, incoming, *layout):
        results, pull = jax.vjp(lambda x: function(x, *layout), arrays)
        return results, pull(incoming)[0]

    return run


def compare(op, arguments, splits, *, uneven=False, check=True, platform="cpu"):
    """One compiled program serves every split. `arguments` has room for the longest shard."""
    devices = jax.devices(platform)[: len(splits[0][0])]
    run = both_passes(sharded(op, arguments, devices, check=check))
    arrays = {name: x for name, x in arguments.items() if is_floating(x)}
    first = next(iter(arrays.values()))
    limit, gradient_limit = LIMITS[str(first.dtype)]
    room = first.shape[1] // len(devices)
    for lengths, boundaries in splits:
        used = np.concatenate([rank * room + np.arange(n) for rank, n in enumerate(lengths)])
        whole = {n: to_torch(x[:, used] if n in PER_TOKEN else x) for n, x in arguments.items()}
        leaves = [whole[name].requires_grad_() for name in arrays]
        packed = None if boundaries is None else torch.tensor(boundaries)
        reference = functools.partial(getattr(deltakern.torch, op), cu_seqlens=packed)
        with deltakern.use_backend("reference"):
            expected = [x for x in reference(**whole | {"kernel": None}) if x is not None]

        random = Random(first.dtype, seed=1)
        incoming = [random.normal(*arguments.get("v", first).shape)]
        state_dtype = np.float32 if op == RULE else first.dtype
        incoming += [random.normal(*x.shape, dtype=state_dtype) for x in expected[1:]]
        layout = integers(*lengths) if uneven else None, boundaries and integers(*boundaries)
        (out, *states), found = jax.device_get(run(arrays, incoming, *layout))
        assert not np.delete(out, used, 1).any()
        for result, right in zip([out[:, used], *states], expected, strict=True):
            assert_close(result, right, limit, f"a result of {lengths}, {boundaries}")
        weights = [to_torch(x) for x in (incoming[0][:, used], *incoming[1:])]
        for name, right in zip(arrays, torch.autograd.grad(expected, leaves, weights), strict=True):
            gradient = found[name][:, used] if name in PER_TOKEN else found[name]
            assert_close(gradient, right, gradient_limit, f"{name} of {lengths}, {boundaries}")


def rule_case(batch, tokens, sequences, kind="gdn", dtype=np.float32):
    """With so little decay that every device's tokens still count on the last."""
    random = Random(dtype)
    inputs = random.rule(kind, batch=batch, tokens=tokens)
    inputs["g"] *= 0.1
    return inputs | {"initial_state": random.normal(sequences, 4, 16, 24, dtype=np.float32)}


def conv_case(batch, tokens, sequences, dtype=np.float32):
    random = Random(dtype)
    shapes = {"x": (batch, tokens, 8), "weight": (8, 4), "bias": (8,)}
    shapes |= {"residual": shapes["x"], "initial_state": (sequences, 8, 5)}
    return {name: random.normal(*shape) for name, shape in shapes.items()} | {"activation": "silu"}


CASES = {RULE: rule_case, CONV: conv_case}


def with_four_sequences(split):
    lengths, boundaries = split
    return lengths, boundaries + boundaries[-1:] * (5 - len(boundaries))


@pytest.mark.parametrize(("op", "kind"), [(RULE, ["gdn"]), (RULE, ["gdn2"]), (CONV, [])])
def test_packed_sequences_and_uneven_shards(op, kind):
    splits = [SPLITS[name] for name in ("packed", "packed_and_short", "packed_with_padding")]
    splits += [random_split(seed, 4) for seed in range(30)] + [([0] * 4, [0])]
    compare(op, CASES[op](1, 40, 4, *kind), [*map(with_four_sequences, splits)], uneven=True)


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize(("lengths", "dtype"), [([70] * 4, BF16), ([1] * 3, np.float32)])
def test_rows_of_a_batch(op, lengths, dtype):
    compare(op, CASES[op](2, sum(lengths), 2, dtype=dtype), [(lengths, None)], check=dtype is BF16)


@pytest.mark.parametrize("op", CASES)
def test_one_uneven_sequence_without_states(op):
    case = CASES[op](1, 28, 1) | {"initial_state": None, "final_state": False}
    compare(op, case, [SPLITS["short"], SPLITS["empty_ranks"]], uneven=True)


@pytest.mark.parametrize("kernel", [None, "plain"])
def test_raw_gates_and_options(kernel):
    case, random = rule_case(1, 40, 4, "kda"), Random(seed=2)
    case |= {"g": random.normal(*case["g"].shape), "initial_state": case["initial_state"].mT}
    case |= {"A_log": random.normal(4) - 3, "dt_bias": random.normal(4, 16), "kernel": kernel}
    case |= {"decay_form": "softplus", "gate_form": "sigmoid", "state_layout": "vk"}
    compare(RULE, case | {"normalize_qk": True, "head_order": "tiled"}, [SPLITS["packed"]])


@pytest.mark.parametrize("op", CASES)
def test_one_device(jax_device, op):
    platform = "cpu" if jax_device.platform == "cpu" else "cuda"
    compare(op, CASES[op](1, 40, 4), [([40], SPLITS["packed"][1])], platform=platform)


def test_both_ops_under_remat_with_the_batch_sharded_too():
    inputs = Random().rule(tokens=10, sizes=(2, 2, 16, 16))
    weight = Random().normal(32, 4)

    def loss(module, inputs, weight, **plan):
        v, _ = module.causal_conv1d(inputs["v"].reshape(*inputs["v"].shape[:2], 32), weight, **plan)
        o, _ = module.delta_rule(**inputs | {"v": v.reshape(inputs["v"].shape)}, **plan)
        return jax.numpy.square(o).sum()

    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("rows", "tokens"))

    @jax.shard_map(mesh=mesh, in_specs=(P("rows", "tokens"), P()), out_specs=P())
    def split(*arguments):
        layer = functools.partial(loss, parallel, plan=parallel.SequencePlan(5, axis_name="tokens"))
        return jax.lax.psum(jax.checkpoint(layer)(*arguments), mesh.axis_names)

    found, expected = (
        jax.jit(jax.grad(f, (0, 1)))(inputs, weight) for f in (split, functools.partial(loss, dk))
    )
    assert_trees_close(found, expected, 1e-4)


@pytest.mark.parametrize("op", CASES)
def test_nan_stays_in_its_sequence(op):
    case = CASES[op](1, 20, 2)
    clean = {name: x for name, x in case.items() if is_floating(x)}
    dirty = {name: x.copy() for name, x in clean.items()}
    tokens = [name for name in clean if name in PER_TOKEN]
    for name in tokens:
        dirty[name][:, :7] = np.nan
    run = both_passes(sharded(op, case, jax.devices("cpu")))
    incoming = [case.get("v", case.get("x")), case["initial_state"]]
    (before, first), (after, second) = (
        jax.device_get(run(x, incoming, None, integers(0, 7, 20))) for x in (clean, dirty)
    )
    assert np.isnan(after[0][:, :7]).all()
    assert np.array_equal(before[1][1], after[1][1])
    for one, other in [(before[0], after[0]), *((first[name], second[name]) for name in tokens)]:
        assert np.array_equal(one[:, 7:], other[:, 7:])


@pytest.mark.parametrize(("op", "launches"), [(RULE, 4), (CONV, 2)])
def test_traffic_does_not_grow_with_the_tokens(op, launches):
    def messages(tokens):
        case = CASES[op](2, tokens, 2)
        arrays = {name: x for name, x in case.items() if is_floating(x)}
        incoming = [case.get("v", case.get("x")), case["initial_state"]]
        run = both_passes(sharded(op, case, jax.devices("cpu")))
        text = run.lower(arrays, incoming, None, None).as_text()
        assert text.count("custom_call @deltakern") == launches
        assert not re.search("all_gather|all_to_all", text)
        return re.findall(r"collective_permute.*-> (tensor<.*>)", text)

    assert messages(32) == messages(1024) != []


def test_bad_input_is_refused():
    def call(tokens=5, boundaries=None, **changes):
        def function(x):
            plan = parallel.SequencePlan(tokens, boundaries, axis_name="tokens")
            arguments = {"weight": np.ones((8, 4), np.float32), "plan": plan} | changes
            return parallel.causal_conv1d(x, **arguments)[0]

        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("tokens",))
        mapped = jax.shard_map(function, mesh=mesh, in_specs=TOKENS, out_specs=TOKENS)
        return jax.eval_shape(mapped, np.ones((1, 20, 8), np.float32))

    for pattern, arguments in {
        "the plan's 4 tokens": {"tokens": 4},
        "tokens: expected an integer": {"tokens": 5.0},
        "entries that rise": {"boundaries": [0, 9, 3]},
        "up to the 20 tokens": {"boundaries": integers(0, 21)},
        "one axis of integers": {"boundaries": [0.0, 20.0]},
        "one sequence or more": {"boundaries": [0]},
        "plan: expected a SequencePlan": {"plan": None},
        "final_state: expected True or False": {"final_state": 1},
        "weight: expected": {"weight": np.ones((7, 4), np.float32)},
        "initial_state: expected": {"initial_state": np.ones((2, 8, 3), np.float32)},
    }.items():
        with pytest.raises((TypeError, ValueError), match=pattern):
            call(**arguments)


@pytest.mark.parametrize("op", CASES)
def test_bad_traced_lengths_give_nan_on_every_device(op):
    case = CASES[op](1, 20, 2)
    run = jax.jit(sharded(op, case, jax.devices("cpu")))
    arrays = {name: x for name, x in case.items() if is_floating(x)}
    for lengths, boundaries in [
        ([5] * 4, [0, 7, 21]),
        ([5] * 4, [0, 9, 8]),
        ([5, 6, 5, 4], [0, 7, 20]),
    ]:
        for result in run(arrays, integers(*lengths), integers(*boundaries)):
            assert np.isnan(result).all()


def test_signatures_are_those_of_torch():
    assert parallel.__all__ == deltakern.distributed.__all__
    for op in CASES:
        ours, theirs = (
            [
                (x.name, x.kind, x.default)
                for x in inspect.signature(getattr(module, op)).parameters.values()
            ]
            for module in (parallel, deltakern.distributed)
        )
        assert ours == theirs
