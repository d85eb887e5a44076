"""Linear attention and the block index in JAX, through the FFI and in the plain form."""

import numpy as np
import pytest

from deltakern import UnsupportedError
from jax_cases import BF16, Random, assert_close, compare, dk, integers, jax


def test_linear_attention_on_packed_sequences(form):
    random = Random()
    inputs = random.rule(batch=1, tokens=100, sizes=(2, 2, 16, 24))
    del inputs["beta"]
    inputs |= {"cu_seqlens": integers(1, 4, 4, 98), "initial_state": random.normal(3, 2, 16, 24)}
    cleared = inputs["g"].copy()
    cleared[0, 50] = -np.inf
    compare("linear_attention", inputs, form, variants=[{"g": cleared}, {"g": inputs["g"] - 10}])


@pytest.mark.parametrize(("dtype", "key_dim"), [(np.float32, 24), (BF16, 1024)])
def test_dragons_order_with_any_multiplier(form, thorough, dtype, key_dim):
    random = Random(dtype)
    inputs = {"q": random.unit(2, 70, 4, key_dim), "k": None, "v": random.normal(2, 70, 1, 64)}
    options = {"strict": True, "decay_last": True, "scale": 1.0, "final_state": key_dim < 1024}
    inputs["decay"] = np.float32([0, -0.5, 0.9, 1])
    compare("linear_attention", inputs | options, form, gradients=thorough or key_dim < 1024)


def test_linear_attentions_history(form):
    random = Random()
    inputs = {name: random.normal(2, 5, 3, 4) for name in "qkv"}
    compare("linear_attention", inputs | {"g": -random.uniform(3), "history": True}, form)


@pytest.mark.parametrize("pad_zeros", [False, True])
def test_centroids_and_tied_maxima(form, pad_zeros):
    def table(module):
        return lambda **x: module.block_centroids(**x, block_size=4, pad_zeros=pad_zeros)[0]

    compare(table, {"keys": Random().normal(2, 10, 16).round()}, form)


def test_centroids_resume_inside_a_block(form):
    random = Random()
    inputs = {"keys": random.normal(4, 6, 8), "block_size": 4, "offset": 1}
    inputs |= {"offsets": integers(0, -1, 3, 5), "out": random.normal(4, 3, 8)}

    def resume(module):
        return lambda state, **x: module.block_centroids(
            **x, initial_state=state, final_state=state
        )

    compare(resume, inputs | {"state": random.normal(4, 2, 8)}, form, gradients=False)


@pytest.mark.parametrize(
    "options", [{"top_k": 3, "fill_future": True}, {"top_k": 7, "strict": True, "offset": 4}]
)
def test_choice_of_blocks(form, options):
    random = Random()
    q, centroids = random.normal(3, 18, 16), random.normal(3, 5, 16)
    centroids[0, 2], centroids[2, 1, 0] = centroids[0, 0], np.nan  # A tie, and a NaN that wins.
    inputs = {"q": q, "centroids": centroids, "offsets": integers(0, -1, 2), "block_size": 4}
    penalties = {"distance_penalty": 0.0} if "strict" in options else {}
    (indices,), _ = compare("block_topk", inputs | options | penalties, form, gradients=False)
    assert indices.dtype == np.int32


def test_positions_do_not_wrap_at_32_bits(form):
    random = Random()
    inputs = {"q": random.normal(1, 3, 4), "centroids": random.normal(1, 3, 4), "top_k": 2}
    inputs |= {"offsets": integers(2**31 - 2), "strict": True}
    (indices,), _ = compare("block_topk", inputs, form, gradients=False)
    assert indices[0, :, 0].tolist() == [2**25 - 1, 2**25 - 1, 2**25]
    inputs = {"keys": random.normal(1, 3, 4), "block_size": 2**29, "offsets": inputs["offsets"]}
    inputs |= {"initial_state": random.normal(1, 2, 4), "out": random.normal(1, 5, 4)}
    compare("block_centroids", inputs, form, gradients=False)


def test_options_that_the_index_refuses(jax_device):
    q = Random().normal(1, 3, 4)
    with pytest.raises(TypeError, match="distance_penalty: expected a number"):
        dk.block_topk(q, q, distance_penalty=None)
    with pytest.raises(UnsupportedError, match="needs jax_enable_x64"):
        dk.block_topk(q, q, offset=2**40, kernel="plain")


def test_scores_and_their_gradients(form):
    def finite_scores(module):
        def call(q, **others):
            _, scores = module.block_topk(q, **others, block_size=4, strict=True, scores=True)
            return scores[:, 8:, :2], scores.clip(-1, 1)[:, :4]

        return call

    random = Random()
    inputs = {"q": random.normal(2, 12, 16), "centroids": random.normal(2, 4, 16)}
    inputs["centroids"][:, 2:] = np.nan  # No query gets to them.
    compare(finite_scores, inputs, form)


@pytest.mark.parametrize(("gates", "shape"), [("logits", (2, 5, 3)), ("weights", (2, 4, 5, 3))])
def test_superposition(form, gates, shape):
    random = Random(BF16 if gates == "logits" else np.float32)
    inputs = {name: random.normal(2, 4, 5, 16) for name in ("local", "sparse", "compressed")}
    compare("superposition", inputs | {gates: random.normal(*shape)}, form)


def test_indices_can_be_chosen_inside_a_gradient(jax_device):
    keys = Random().normal(1, 8, 16)

    def loss(keys):
        best = dk.block_topk(keys, dk.block_centroids(keys, 4)[0], 1, 4)
        return (keys * best).sum(), best

    gradient, best = jax.jit(jax.grad(loss, has_aux=True))(keys)
    assert_close(gradient, np.broadcast_to(best, keys.shape))
