"""`deltakern.jax` under JAX's transformations, with bad input, and with each setting."""

import inspect
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import deltakern
import deltakern.torch
from jax_cases import Random, assert_close, assert_trees_close, dk, integers, jax

P = jax.sharding.PartitionSpec
SIZES = (2, 4, 16, 24)
TOKENS = ("qkv", "z", "a", "b")


def split_mixer(**sizes):
    """The arrays with a batch axis, and the weights."""
    inputs = Random().mixer(**sizes)
    del inputs["key_heads"]
    return {name: inputs.pop(name) for name in TOKENS}, inputs


def mix(tokens, weights, **options):
    return dk.gated_delta_mixer(**tokens, **weights, key_heads=2, **options)


def loss(tokens, weights, **options):
    return jax.numpy.square(mix(tokens, weights, **options)[0]).sum()


def gradients_of(function):
    return jax.jit(jax.value_and_grad(function, argnums=(0, 1)))


@pytest.fixture(scope="module")
def whole():
    """Inputs, and the loss and its gradients on one CPU device."""
    inputs = split_mixer(batch=4)
    with jax.default_device(jax.devices("cpu")[0]):
        return inputs, jax.device_get(gradients_of(loss)(*inputs))


def test_signatures_are_those_of_torch():
    def parameters(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    only_in_torch = {"AffineLinear", "GatedDeltaLayer", "affine_matmul"}
    assert {*dk.__all__} == {*deltakern.torch.__all__} - only_in_torch
    for name in {*dk.__all__} - {"MixerState"}:
        assert parameters(getattr(dk, name)) == parameters(getattr(deltakern.torch, name)), name
    assert parameters(dk.MixerState.commit) == parameters(deltakern.torch.MixerState.commit)


def test_it_runs_without_torch():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy, deltakern.jax\n"
        "x = numpy.ones((1, 3, 1, 4), 'float32')\n"
        "assert deltakern.jax.linear_attention(x, x, x)[0].tolist()[0][2] == [[6] * 4]"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


# ---- Transformations ----


def test_remat_and_eager_gradients(jax_device, whole):
    inputs, expected = whole
    assert_trees_close(gradients_of(jax.checkpoint(loss))(*inputs), expected, 1e-4)
    assert_trees_close(jax.value_and_grad(loss, argnums=(0, 1))(*inputs), expected, 1e-4)


def test_scan_carries_the_state_and_its_gradient(jax_device, whole):
    def in_thirds(tokens, weights):
        def step(state, third):
            y, state = mix(third, weights, state=state)
            return state, jax.numpy.square(y).sum()

        thirds = {n: x.reshape(4, 3, 3, *x.shape[2:]).swapaxes(0, 1) for n, x in tokens.items()}
        return jax.lax.scan(step, dk.MixerState.zeros(4, *SIZES), thirds)[1].sum()

    assert_trees_close(gradients_of(in_thirds)(*whole[0]), whole[1], 1e-4)


def test_vmap_inside_and_outside_grad(jax_device, whole, launches):
    (tokens, weights), expected = whole
    pairs = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]).swapaxes(0, 1), tokens)

    def flat(x):
        return np.asarray(x).swapaxes(0, 1).reshape(4, *x.shape[2:])

    def mapped(*inputs):
        return jax.vmap(loss, (1, None))(*inputs).sum()

    total, (for_pairs, for_weights) = gradients_of(mapped)(pairs, weights)
    assert_trees_close((total, (jax.tree.map(flat, for_pairs), for_weights)), expected, 1e-4)
    assert sum(launches("delta_rule_backward").values()) == 1  # The items became one batch.

    # Each item has its own gradients of the weights.
    each = jax.jit(jax.vmap(jax.grad(loss, argnums=1), (1, None)))(pairs, weights)
    assert_trees_close(jax.tree.map(lambda x: np.sum(x, 0), each), expected[1][1], 1e-4)


def test_vmap_over_boundaries_and_over_single_rows(jax_device):
    random = Random()
    inputs, boundaries = random.rule(batch=1, tokens=6), integers([0, 2, 6], [0, 5, 5])

    def packed(cu_seqlens):
        return dk.delta_rule(**inputs, cu_seqlens=cu_seqlens)

    stacked = jax.tree.map(lambda *x: np.stack(x), *map(packed, boundaries))
    assert_trees_close(jax.vmap(packed)(boundaries), stacked)
    x, z = random.normal(3, 8), random.normal(3, 8)
    assert_close(jax.vmap(dk.gated_rms_norm)(x, z), dk.gated_rms_norm(x, z))


def test_integers_and_an_error_flag_pass_through_grad(jax_device):
    tokens, weights = split_mixer(batch=1)
    flag = jax.new_ref(jax.numpy.int32(0))

    def packed(tokens, cu_seqlens):
        return loss(tokens, weights, cu_seqlens=cu_seqlens, error_flag=flag)

    found, _ = jax.jit(jax.grad(packed, (0, 1), allow_int=True))(tokens, integers(0, 9, 9))
    assert_trees_close(found, jax.jit(jax.grad(loss))(tokens, weights), 1e-4)
    assert flag[...] == 0


def test_a_donated_state_is_advanced_in_place(jax_device):
    inputs = split_mixer(tokens=1)
    state = dk.MixerState.zeros(2, *SIZES, device=jax_device)
    expected = jax.device_get(mix(*inputs, state=state))
    assert not np.asarray(jax.numpy.copy(state.recurrent)).any()

    addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(state)]
    step = jax.jit(mix, donate_argnames="state").lower(*inputs, state=state).compile()
    y, advanced = step(*inputs, state=state)
    assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves(advanced)] == addresses
    assert " copy(" not in step.as_text()
    assert_trees_close((y, advanced), expected)


@pytest.mark.parametrize(("kernel", "check"), [(None, True), (None, False), ("plain", True)])
def test_shard_map_over_the_batch(whole, kernel, check):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("rows",))

    @partial(jax.shard_map, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P(), check_vma=check)
    def sharded(tokens, weights):
        return jax.lax.psum(loss(tokens, weights, kernel=kernel), "rows")

    if kernel == "plain":  # Its gradients would take seconds to compile.
        assert_close(jax.jit(sharded)(*whole[0]), whole[1][0])
        return
    compiled = gradients_of(sharded).lower(*whole[0]).compile()
    assert "all-gather" not in compiled.as_text()
    assert_trees_close(compiled(*whole[0]), whole[1], 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_arrays_outside_shard_map(whole, kind):
    types = (jax.sharding.AxisType[kind],)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu"), ("rows",), axis_types=types)):
        inputs = jax.device_put(whole[0][0], P("rows")), jax.device_put(whole[0][1], P())
        assert_trees_close(gradients_of(loss)(*inputs), whole[1], 1e-4)


def test_a_tpu_gets_the_plain_form_and_no_custom_call(whole):
    traced = gradients_of(loss).trace(*whole[0])
    assert "@deltakern" in traced.lower(lowering_platforms=("cpu",)).as_text()
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert "dot_general" in text


def test_what_has_no_derivative_says_so():
    inputs = Random().rule(tokens=3)
    v, pool = inputs.pop("v"), np.zeros((2, 4, 16, 24), np.float32)

    def total(v, **options):
        return jax.numpy.square(dk.delta_rule(**inputs, v=v, **options)[0]).sum()

    def forward_mode(v):
        return jax.jvp(total, (v,), (v,))

    for transformed in (forward_mode, jax.jit(forward_mode), jax.jacfwd(total), jax.hessian(total)):
        with pytest.raises(NotImplementedError, match="delta_rule: forward-mode differentiation"):
            transformed(v)
    with pytest.raises(NotImplementedError, match="delta_rule: a second derivative"):
        jax.eval_shape(jax.grad(lambda v: jax.grad(total)(v).sum()), v)
    with pytest.raises(NotImplementedError, match="writes a pool through slots has no gradient"):
        jax.grad(total)(v, final_state=pool, write_slots=integers(1, 0))


# ---- Bad input ----


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": np.zeros((2, 3, 2, 8), "f")}, ValueError, r"k: expected shape \[B, T, Hk, K\]"),
        ({"v": np.zeros((2, 3, 4), "f")}, ValueError, "v: expected shape"),
        ({"v": np.zeros((2, 3, 4, 24), "e")}, TypeError, "v: expected the dtype of q"),
        ({"g": np.zeros((2, 3, 4), "b")}, TypeError, "g: expected one of .*, got int8"),
        ({"g": np.zeros((1,) * 7, "f")}, ValueError, "g: expected fewer axes"),
        ({"q": None}, TypeError, "q: expected an array, got NoneType"),
        ({"beta": 0.5}, TypeError, "beta: expected an array, got float"),
        ({"A_log": np.zeros(4, "f")}, ValueError, "A_log: expected none when g is a log decay"),
        ({"scale": np.ones(())}, TypeError, "scale: expected a Python number"),
        ({"scale": "1"}, TypeError, "scale: expected a number, got '1'"),
        ({"normalize_qk": 1}, TypeError, "normalize_qk: expected True or False"),
        ({"first_valid_slot": 2**70}, ValueError, "first_valid_slot: expected 64 bits"),
        ({"gate_form": "tanh"}, ValueError, "gate_form: expected one of 'activated', .*'tanh'"),
        ({"cu_seqlens": integers(0, 3)}, ValueError, "cu_seqlens: expected tokens packed"),
        ({"read_slots": integers(0, 1)}, ValueError, "final_state: expected the pool"),
        ({"read_slots": integers(0), "final_state": False}, ValueError, "read_slots: expected"),
        ({"out": np.zeros((2, 3, 4, 1), "f")}, ValueError, "out: expected shape"),
        ({"error_flag": integers(0)}, TypeError, "error_flag: expected an int32 jax.Ref"),
        ({"kernel": 3}, TypeError, "kernel: expected a kernel's name"),
    ],
)
def test_bad_input_is_named_while_tracing(changes, error, message):
    inputs = Random().rule(tokens=3)
    jax.eval_shape(lambda: dk.delta_rule(**inputs))  # Nothing remembered of it may hide an error.
    with pytest.raises(error, match=f"^delta_rule: {message}"):
        jax.eval_shape(lambda: dk.delta_rule(**inputs | changes))


def test_the_mixers_errors_use_its_own_names():
    tokens, weights = split_mixer()
    with pytest.raises(ValueError, match=r"mixer: b: expected shape"):
        mix(tokens | {"b": tokens["b"][:1]}, weights)
    with pytest.raises(ValueError, match=r"mixer: state\.recurrent: expected shape"):
        mix(tokens, weights, state=dk.MixerState.zeros(3, *SIZES))
    with pytest.raises(TypeError, match="mixer: state: expected a MixerState, got tuple"):
        mix(tokens, weights, state=(1, 2))


def test_arrays_larger_than_memory_can_be_traced():
    x = jax.ShapeDtypeStruct((64, 2**22, 32, 128), jax.numpy.bfloat16)
    assert jax.eval_shape(dk.delta_rule, x, x, x)[1].shape == (64, 32, 128, 128)


# ---- Settings ----


def test_kernels_and_back_ends_are_chosen_as_in_torch(launches):
    with jax.default_device(jax.devices("cpu")[0]):
        inputs = jax.tree.map(jax.numpy.asarray, Random().rule(tokens=3))

        def gradient(**options):
            return jax.grad(lambda x: dk.delta_rule(**x, **options)[0].sum())(inputs)

        expected = jax.block_until_ready(gradient(kernel="reference"))
        with deltakern.use_backend("reference"):
            assert deltakern.explain(dk.delta_rule, **inputs).kernel == "reference"
            pending = gradient()
        assert_trees_close(pending, expected, 0)
        assert launches("delta_rule") == launches("delta_rule_backward") == {"reference": 2}
        assert deltakern.explain(dk.delta_rule, **inputs).kernel.startswith("cpu_")
        with pytest.raises(ValueError, match=r"delta_rule: kernel: expected one of .*'fastest'"):
            dk.delta_rule(**inputs, kernel="fastest")
        with deltakern.set_invariant(True), pytest.raises(deltakern.UnsupportedError):
            dk.delta_rule(**inputs, kernel="plain")


def test_a_kernel_written_in_python_is_passed_over():
    x = jax.device_put(Random().normal(3, 8), jax.devices("cpu")[0])
    expected = dk.gated_rms_norm(x, x).block_until_ready()
    deltakern.register_kernel("gated_norm", "mine", pytest.fail, backend="cpu")
    try:
        assert_close(dk.gated_rms_norm(x, x), expected, 0)
        assert "written in Python" in deltakern.explain(dk.gated_rms_norm, x, x).declined["mine"]
    finally:
        deltakern.unregister_kernel("gated_norm", "mine")


def test_a_build_without_kernels_falls_back_aloud(monkeypatch):
    x = Random().normal(3, 7)
    expected = dk.gated_rms_norm(x, x, kernel="plain")
    monkeypatch.setattr("deltakern.jax._lowering.why_unavailable", lambda _: "it was left out")
    with deltakern.set_strict(True), pytest.raises(deltakern.FallbackError, match="left out"):
        dk.gated_rms_norm(x, x)
    with pytest.warns(deltakern.FallbackWarning, match="plain JAX form .* it was left out"):
        assert_close(dk.gated_rms_norm(x, x), expected, 0)
