"""The delta rule and its summary in JAX, through the FFI and in the plain form."""

import numpy as np
import pytest

import deltakern
from jax_cases import BF16, Random, assert_close, compare, dk, integers, jax

WIDE = (1, 2, 128, 128)  # What the tuned CUDA kernels take.


@pytest.mark.parametrize(("kind", "dtype"), [("gdn", BF16), ("kda", np.float16), ("gdn2", BF16)])
def test_rules(form, thorough, kind, dtype):
    random = Random(dtype)
    inputs = random.rule(kind, tokens=130, sizes=WIDE)
    initial_state = random.normal(2, 2, 128, 128, dtype=np.float32)
    compare(
        "delta_rule",
        inputs | {"initial_state": initial_state},
        form,
        gradients=thorough or kind != "kda",
    )


def test_raw_gates_and_layouts_on_packed_sequences(form):
    random = Random()
    inputs = random.rule(batch=1, tokens=150) | {
        "q": random.normal(1, 150, 2, 16),
        "k": random.normal(1, 150, 2, 16),
        "A_log": random.normal(4) - 2,
        "dt_bias": random.normal(4),
        "initial_state": random.normal(5, 4, 24, 16),
        "cu_seqlens": integers(2, 2, 7, 140, 140, 145),
        "fresh": np.array([0, 1, 0, 1, 0], bool),
    }
    options = {"decay_form": "softplus", "gate_form": "twice_sigmoid", "normalize_qk": True}
    options |= {"state_layout": "vk", "head_order": "tiled", "scale": 0.7, "qk_eps": 0.1}
    # With g near -10 the gradients of A_log and dt_bias are tiny, and right in relative terms.
    strong = {"g": inputs["g"] + 10, "A_log": inputs["A_log"] * 0, "dt_bias": inputs["dt_bias"] / 4}
    (o, _), gradients = compare("delta_rule", inputs | options, form, variants=[strong])
    for gap in (np.s_[0, :2], np.s_[0, 145:]):
        assert not any(np.asarray(x)[gap].any() for x in (o, gradients["v"], gradients["g"]))


def test_gates_on_value_channels_with_a_bounded_decay(form):
    random = Random()
    inputs = random.rule("kda") | {
        "beta": random.uniform(2, 70, 4, 24),
        "value_decay": -0.2 * random.uniform(2, 70, 4, 24),
        "A_log": random.normal(4),
        "dt_bias": random.normal(4, 16),
    }
    compare("delta_rule", inputs | {"decay_form": "bounded", "lower_bound": -2}, form)


def test_float64_without_a_decay(form, jax_device):
    if jax_device.platform != "cpu":
        pytest.skip("the CUDA kernels take no float64")
    inputs = Random(np.float64).rule("gdn2")
    del inputs["g"]
    with jax.enable_x64():
        compare("delta_rule", inputs, form, gradients=form is None)


def test_a_decode_step_reads_and_writes_slots(form):
    random = Random()
    pool = random.normal(6, 4, 16, 24)
    pool[4] = np.nan
    slots = {"read_slots": integers(1, 0, 4, 3), "write_slots": integers(2, 5, 4, 0)}
    slots |= {"fresh": integers(0, 0, 1, 0), "first_valid_slot": 1}

    def step(module):
        return lambda pool, **x: module.delta_rule(**x, initial_state=pool, final_state=pool)

    inputs = random.rule(batch=4, tokens=1) | slots | {"pool": pool}
    (o, advanced), _ = compare(step, inputs, form, gradients=False)
    assert not np.asarray(o)[1].any()
    np.testing.assert_array_equal(np.asarray(advanced)[[0, 1, 3, 5]], pool[[0, 1, 3, 5]])


def test_gradients_reach_a_pool_that_is_only_read(form, thorough):
    random = Random()
    pool = {"initial_state": random.normal(3, 4, 16, 24), "read_slots": integers(2, -1, 2)}
    inputs = random.rule(batch=3, tokens=3 if thorough else 1)
    compare("delta_rule", inputs | pool | {"final_state": False}, form)


@pytest.mark.parametrize(
    ("batch", "tokens", "cu_seqlens"), [(0, 5, None), (2, 0, None), (1, 0, integers(0, 0, 0))]
)
def test_empty_calls_return_the_initial_state(form, batch, tokens, cu_seqlens):
    state = Random().normal(2 if batch else 0, 4, 16, 24)
    inputs = Random().rule(batch=batch, tokens=tokens) | {"cu_seqlens": cu_seqlens}
    o, final = dk.delta_rule(**inputs, initial_state=state, kernel=form)
    assert o.shape == inputs["v"].shape
    np.testing.assert_array_equal(final, state)


def test_a_nan_stays_in_its_sequence(form):
    inputs = Random().rule(batch=1, tokens=8)

    @jax.jit
    def second_sequence(inputs):
        def call(x):
            return dk.delta_rule(**x, cu_seqlens=integers(0, 3, 8), kernel=form)[0]

        o, pull = jax.vjp(call, inputs)
        return jax.tree.map(lambda x: x[:, 3:], (o, pull(o)))

    spoilt = {name: x.copy() for name, x in inputs.items()}
    for x in spoilt.values():
        x[:, :3] = np.nan
    clean = second_sequence(inputs)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(clean))
    jax.tree.map(np.testing.assert_array_equal, second_sequence(spoilt), clean)


def test_a_device_flags_bad_indices(form, jax_device):
    random = Random()
    inputs, pool = random.rule(batch=1, tokens=8), random.normal(2, 4, 16, 24)

    @jax.jit
    def call(cu_seqlens, slots):
        flag = jax.new_ref(np.int32(0))
        rows = {"cu_seqlens": cu_seqlens, "read_slots": slots, "final_state": False}
        o, _ = dk.delta_rule(**inputs, **rows, initial_state=pool, error_flag=flag, kernel=form)
        return o, flag[...]

    o, flag = call(integers(0, 3, 8), integers(0, 1))
    assert flag == 0
    for indices, name, bit in (
        ((integers(0, 3, 9), integers(0, 1)), "cu_seqlens", deltakern.BAD_LENGTHS),
        ((integers(0, 3, 8), integers(0, 2)), "slots", deltakern.BAD_SLOT),
    ):
        if form is None and jax_device.platform == "cpu":
            with pytest.raises(Exception, match=f"delta_rule: {name}: expected"):
                jax.block_until_ready(call(*indices))
        else:
            partial, flag = call(*indices)
            assert flag == bit
            assert_close(np.asarray(partial)[:, :3], np.asarray(o)[:, :3])


# ---- Hard numerics ----


@pytest.mark.parametrize(("dtype", "tokens"), [(np.float32, 16384), (BF16, 2048)])
def test_one_key_repeated(form, dtype, tokens):
    """The three heads have beta = 1, 0.835 and 1.9."""
    random = Random(dtype)
    key = np.broadcast_to(random.unit(128), (1, tokens, 1, 128)).copy()
    beta = np.broadcast_to(np.float32([1, 0.835, 1.9]), (1, tokens, 3)).copy()
    v = random.normal(1, tokens, 3, 128 if dtype == BF16 else 8)
    limits = (1.6e-2, 1.6e-2, 9.6e-2) if dtype == BF16 else (1e-5,) * 3
    (o, _) = dk.delta_rule(key, key, v, None, beta, kernel=form)
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        wide = [x.astype(np.float64) for x in (key, key, v)]
        expected, _ = dk.delta_rule(*wide, None, beta, kernel="reference")
    for head, limit in enumerate(limits):
        assert_close(np.asarray(o)[:, :, head], np.asarray(expected)[:, :, head], limit)


def test_gradients_without_a_decay_and_with_one_key(form):
    inputs = Random().rule(batch=1, tokens=70, sizes=(1, 1, 16, 8))
    del inputs["g"]
    key = np.broadcast_to(inputs["k"][:, :1], inputs["k"].shape).copy()
    variants = [{"q": key, "k": key, "beta": inputs["beta"] * 0 + beta} for beta in (0.835, 1.9)]
    compare("delta_rule", inputs, form, variants=variants)


@pytest.mark.parametrize("kind", ["gdn", "kda"])
def test_extreme_decays(form, kind):
    inputs = Random().rule(kind, tokens=128)
    g = inputs["g"]
    cleared = g.copy()
    cleared[:, [0, 37, 64]] = -np.inf
    mixed = np.random.default_rng(0).choice(np.float32([0, -30, -1000]), g.shape)
    # At -10 the gradient of g is tiny, and must be right in relative terms.
    compare("delta_rule", inputs, form, variants=[{"g": x} for x in (cleared, mixed, g - 10)])


@pytest.mark.parametrize("decay", [("softplus", None), ("bounded", -5.0)], ids=lambda x: x[0])
def test_saturated_raw_gates_and_zero_keys_stay_finite(form, decay):
    random = Random()
    inputs = random.rule(batch=20, tokens=1) | {"initial_state": random.normal(20, 4, 16, 24)}
    inputs |= {"A_log": np.full(4, 100, np.float32)}
    inputs["g"] = 200 * np.sign(random.normal(20, 1, 4))
    inputs["k"][3], inputs["k"][4] = 0, 1e-3 * inputs["k"][4]
    options = {"decay_form": decay[0], "lower_bound": decay[1], "normalize_qk": True}
    _, gradients = compare("delta_rule", inputs | options, form, checked="q k v beta")
    assert all(np.isfinite(x).all() for x in gradients.values())


def test_float16_with_a_huge_state(form):
    random = Random(np.float16)
    state = {"initial_state": 1e5 * random.normal(2, 4, 16, 24, dtype=np.float32), "scale": 0.05}
    # The gradients of q, k and beta do not fit float16.
    compare("delta_rule", random.rule() | state, form, checked="v g initial_state")


# ---- Summary ----


@pytest.mark.parametrize(("kind", "layout"), [("gdn", "kv"), ("gdn2", "vk")])
def test_summary(form, thorough, kind, layout):
    inputs = Random().rule(kind, batch=1, tokens=24)
    del inputs["q"]
    options = {"cu_seqlens": integers(0, 5, 5, 24), "state_layout": layout}
    compare("delta_rule_summary", inputs | options, form, gradients=thorough or kind == "gdn")
