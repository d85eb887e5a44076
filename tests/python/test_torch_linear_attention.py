import itertools
import math
from functools import partial

import pytest
import torch

import deltakern
from attention_oracles import attention
from deltakern.torch import _memory, linear_attention
from gradients import assert_gradients, assert_like_oracle, assert_same_bits, gradcheck, gradients
from oracles import assert_close, integers, random

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")

ORDERS = [
    {"strict": strict, "decay_last": last}
    for strict, last in itertools.product((False, True), repeat=2)
]
DECAYS = ["none", "token", "head", "plain"]


def inputs(device, decay="token", dtype=torch.float32, *, size=(2, 9, 3, 16, 24), shared=False):
    """`size` is B, T, H, K, V. With `shared`, q is the key and all heads have one value."""
    batch, tokens, heads, key_dim, value_dim = size
    q, k = (random(device, batch, tokens, heads, key_dim, dtype=dtype) for _ in range(2))
    gates = {
        "none": {},
        "token": {"g": -0.2 * random(device, batch, tokens, heads).abs()},
        "head": {"g": -0.2 * random(device, heads).abs()},
        "plain": {"decay": torch.linspace(0.8, 0.99, heads, device=device)},
    }
    return {
        "q": q,
        "k": None if shared else k,
        "v": random(device, batch, tokens, 1 if shared else heads, value_dim, dtype=dtype),
        **gates[decay],
        "initial_state": random(device, batch, heads, key_dim, value_dim),
    }


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("decay", "order"), list(zip(DECAYS, ORDERS, strict=True)), ids=str)
def test_results_and_gradients(device, decay, order, shared):
    arguments = inputs(device, decay, shared=shared) | order | {"scale": 0.3}
    assert_like_oracle(linear_attention, attention, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [(1, 70, 2, 64, 64), (1, 33, 2, 1024, 32)], ids=str)
def test_accuracy_at_the_sizes_of_tuned_kernels(device, dtype, size):
    arguments = inputs(device, "plain", dtype, size=size, shared=size[3] > 64) | ORDERS[3]
    for found, right in zip(linear_attention(**arguments), attention(**arguments), strict=True):
        assert_close(found, right, dtype)
    assert_gradients(linear_attention, attention, arguments, dtype)


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_decays_of_zero_and_one(device, order):
    decay = torch.tensor([0.0, 1.0, -0.5], device=device)
    arguments = inputs(device, "none", shared=True) | order | {"decay": decay}
    assert_like_oracle(linear_attention, attention, arguments)


def test_a_gate_of_minus_infinity_clears_the_state(device):
    arguments = inputs(device)
    arguments["g"][:, 4] = -math.inf
    assert_like_oracle(linear_attention, attention, arguments)


@pytest.mark.parametrize("decay", DECAYS[1:])
def test_gradcheck(decay):
    arguments = inputs("cpu", decay, size=(1, 3, 2, 2, 3), shared=decay == "plain")
    gradcheck(partial(linear_attention, history=True, strict=decay != "token"), arguments)


@pytest.mark.parametrize("used", [[0], [1], [2]])
def test_a_gradient_from_each_result_alone(device, used):
    arguments = inputs(device) | {"history": True}
    assert_gradients(linear_attention, attention, arguments, used=used)


def test_packed_sequences_and_their_history(device):
    arguments = inputs(device, size=(1, 12, 3, 16, 24)) | {"history": True}
    arguments["cu_seqlens"] = integers(device, [0, 4, 4, 10])
    arguments["initial_state"] = random(device, 3, 3, 16, 24)
    assert_like_oracle(linear_attention, attention, arguments)


def test_no_tokens_hand_the_state_and_its_gradient_through(device):
    arguments = inputs(device, "plain", size=(2, 0, 3, 16, 24))
    state, decay = (arguments[name].requires_grad_() for name in ("initial_state", "decay"))
    o, final, history = linear_attention(**arguments, history=True)
    assert (o.shape, history.shape) == ((2, 0, 3, 24), (2, 0, 3, 16, 24))
    assert torch.equal(final, state)
    (3 * final).sum().backward()
    assert (state.grad == 3).all()
    assert (decay.grad == 0).all()


def test_decode_in_place_follows_prefill(device):
    arguments = inputs(device)
    o, final = attention(**arguments)
    state = arguments.pop("initial_state")
    for t in range(9):
        token = {name: x[:, t : t + 1] for name, x in arguments.items()}
        out = torch.empty_like(token["v"])
        found = linear_attention(**token, initial_state=state, final_state=state, out=out)
        assert found[0] is out
        assert found[1] is state
        assert_close(out, o[:, t : t + 1])
    assert_close(state, final)


def test_results_and_gradients_keep_the_heads_outside(device):
    q, v = (random(device, 2, 3, 9, 16).requires_grad_() for _ in range(2))
    o, state, history = linear_attention(
        q.transpose(1, 2), None, v.transpose(1, 2), final_state=False, history=True
    )
    assert state is None
    assert o.transpose(1, 2).is_contiguous()
    assert history.transpose(1, 2).is_contiguous()
    assert all(x.is_contiguous() for x in torch.autograd.grad(o.sum(), [q, v]))


def test_autocast_leaves_the_decay_and_the_state(device):
    with torch.autocast(device, torch.bfloat16):
        o, state = linear_attention(**inputs(device))
    assert (o.dtype, state.dtype) == (torch.bfloat16, torch.float32)


def test_compiles_whole_for_every_length(device, compile_whole):
    def function(q, k, v, decay, initial_state):
        return linear_attention(q, k, v, decay=decay, initial_state=initial_state, strict=True)

    compiled = compile_whole(function)
    for tokens in (9, 13):
        arguments = inputs(device, "plain", size=(2, tokens, 3, 16, 24), shared=True)
        assert_same_bits(gradients(compiled, arguments), gradients(function, arguments))


def test_kernels_are_explained_and_chosen_by_name(launches):
    arguments = inputs("cpu")
    plan = deltakern.explain(linear_attention, **arguments)
    assert plan.op == "linear_attention"
    gradients(linear_attention, arguments)
    assert launches("linear_attention") == {plan.kernel: 1}
    deltakern.reset_counters()
    gradients(partial(linear_attention, kernel="reference"), arguments)
    assert launches("linear_attention") == {"reference": 1}
    assert launches("linear_attention_backward") == {"reference": 1}


def test_a_history_past_the_free_memory_is_refused(monkeypatch):
    monkeypatch.setattr(_memory, "_host_room", lambda: 1 << 27)
    q = torch.zeros(1, 256, 1, 512)
    with pytest.raises(MemoryError, match=rf"^linear_attention: history: .* \({1 << 28} bytes\)"):
        linear_attention(q, None, q, history=True)


FAULTS = [
    ("q", lambda a: a["q"][0], ValueError),
    ("k", lambda a: a["k"].half(), TypeError),
    ("k", lambda a: a["k"].to("meta"), RuntimeError),
    ("v", lambda a: None, ValueError),
    ("v", lambda a: a["v"][:, :, :2], ValueError),
    ("g", lambda a: a["g"][0], ValueError),
    ("decay", lambda a: a["g"][0, 0], ValueError),
    ("strict", lambda a: 1, TypeError),
    ("initial_state", lambda a: a["initial_state"].mT, ValueError),
    ("history", lambda a: a["q"], ValueError),
    ("history", lambda a: "yes", TypeError),
    ("out", lambda a: a["v"], ValueError),
]


@pytest.mark.parametrize(("name", "spoil", "exception"), FAULTS, ids=[f[0] for f in FAULTS])
def test_bad_input_is_named_and_writes_nothing(device, name, spoil, exception):
    arguments = inputs(device)
    state = arguments["initial_state"]
    before = state.clone()
    with pytest.raises(exception, match=f"^linear_attention: {name}: expected"):
        linear_attention(**arguments | {name: spoil(arguments)}, final_state=state)
    assert torch.equal(state, before)
