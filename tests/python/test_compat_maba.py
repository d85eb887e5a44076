import inspect

import pytest
import torch

import attention_oracles as oracle
from deltakern.compat import maba
from gradients import assert_gradients, assert_like_oracle, gradcheck, gradients
from oracles import assert_close, random, rule

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def inputs(device, dtype=torch.float32, size=(2, 3, 19, 16, 24)):
    batch, heads, tokens, key_dim, value_dim = size
    keys, values = (batch, heads, tokens, key_dim), (batch, heads, tokens, value_dim)
    tensors = {
        "q": torch.randn(keys),
        "k": torch.nn.functional.normalize(torch.randn(keys), dim=-1),
        "v": torch.randn(values),
        "alpha": 1 - 0.5 * torch.rand(keys),
        "b": torch.rand(keys),
        "w": torch.rand(values),
        "initial_state": torch.randn(batch, heads, key_dim, value_dim),
    }
    return {name: x.to(device, dtype) for name, x in tensors.items()}


def dgda(q, k, v, alpha=None, b=None, w=None, initial_state=None, log_alpha=None):
    g = alpha.double().log() if log_alpha is None else log_alpha
    q, k, v, g, b, w = (x.transpose(1, 2) for x in (q, k, v, g, b, w))
    o, state = rule(q, k, v, g, erase=b, write=w, scale=1, initial_state=initial_state)
    return o.transpose(1, 2), state


def test_signatures():
    gates = "q, k, v, alpha=None, b=None, w=None"
    expected = {
        "compute_centroids": "k_idx, block_size=64",
        "dgda_prefill": f"{gates}, chunk_size=16, initial_state=None, log_alpha=None",
        "dgda_step": f"{gates}, state=None, log_alpha=None",
        "index_topk": "q_idx, centroids, lambda_dist=0.5, top_k=32, block_size=64, "
        "return_scores=False",
        "stream_superposition": "o_local, o_sparse, o_hca, gate_logits=None, gate_weights=None",
    }
    for name in maba.__all__:
        parameters = inspect.signature(getattr(maba, name)).parameters.values()
        assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == expected[name]


def test_prefill_in_each_dtype(device, float_dtype):
    arguments = inputs(device, float_dtype, (1, 2, 70, 64, 64))
    before = arguments["initial_state"].clone()
    for found, right in zip(maba.dgda_prefill(**arguments), dgda(**arguments), strict=True):
        assert found.dtype == float_dtype
        assert_close(found, right)
    assert torch.equal(arguments["initial_state"], before)
    assert_gradients(maba.dgda_prefill, dgda, arguments, float_dtype)


@pytest.mark.parametrize("both", [False, True])
def test_log_alpha_takes_the_place_of_alpha(device, both):
    arguments = inputs(device) | {"initial_state": None}
    arguments["log_alpha"] = -arguments["b"]
    if not both:
        del arguments["alpha"]
    assert_like_oracle(maba.dgda_prefill, dgda, arguments)


def test_an_alpha_of_zero_clears_the_state_and_gets_no_gradient(device):
    arguments = inputs(device)
    arguments["alpha"][:, :, 5] = 0
    arguments["alpha"][:, :, 7] = 1
    for found, right in zip(maba.dgda_prefill(**arguments), dgda(**arguments), strict=True):
        assert_close(found, right)
    found = gradients(maba.dgda_prefill, arguments)
    for name, right in gradients(dgda, arguments, "cpu", torch.float64).items():
        torch.testing.assert_close(found[name].cpu(), right.float().nan_to_num(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("keeps_axis", [False, True])
def test_steps_follow_prefill(device, keeps_axis):
    arguments = inputs(device)
    o, final = dgda(**arguments)
    state = arguments.pop("initial_state")
    for t in range(19):
        token = {n: x[:, :, slice(t, t + 1) if keeps_axis else t] for n, x in arguments.items()}
        earlier, before = state, state.clone()
        found, state = maba.dgda_step(**token, state=state)
        assert_close(found, o[:, :, t])
        assert torch.equal(earlier, before)
    assert_close(state, final)


def test_gradcheck():
    arguments = inputs("cpu", size=(1, 1, 3, 2, 3))
    gradcheck(maba.dgda_prefill, arguments)
    state = arguments.pop("initial_state")
    gradcheck(maba.dgda_step, {n: x[:, :, 0] for n, x in arguments.items()} | {"state": state})


def test_no_tokens(device):
    arguments = inputs(device, torch.bfloat16, (2, 3, 0, 16, 24))
    o, state = maba.dgda_prefill(**arguments)
    assert o.shape == (2, 3, 0, 24)
    assert torch.equal(state, arguments.pop("initial_state"))
    assert not maba.dgda_prefill(**arguments)[1].any()
    keys = random(device, 2, 0, 16)
    table = maba.compute_centroids(keys)
    assert table.shape == (2, 0, 16)
    assert [x.shape for x in maba.index_topk(keys, table, return_scores=True)] == [(2, 0, 0)] * 2


def test_prefill_compiles_whole(device, compile_whole):
    assert_gradients(compile_whole(maba.dgda_prefill), dgda, inputs(device))


DGDA_FAULTS = [
    ("alpha", lambda x: None, ValueError),
    ("b", lambda x: None, ValueError),
    ("w", lambda x: None, ValueError),
    ("q", lambda x: x[0, 0], ValueError),
    ("k", lambda x: x[..., 1:], ValueError),
    ("v", lambda x: x[:, 1:], ValueError),
    ("alpha", lambda x: x[..., 0], ValueError),
    ("w", lambda x: x[..., :16], ValueError),
    ("state", lambda x: x.mT, ValueError),
    ("state", lambda x: x[:1], ValueError),
    ("alpha", lambda x: x.double(), TypeError),
    ("state", lambda x: x.half(), TypeError),
    ("b", lambda x: x.to("meta"), RuntimeError),
    ("state", lambda x: x.to("meta"), RuntimeError),
]


@pytest.mark.parametrize("function", [maba.dgda_prefill, maba.dgda_step])
@pytest.mark.parametrize(("name", "spoil", "error"), DGDA_FAULTS, ids=[f[0] for f in DGDA_FAULTS])
def test_dgda_names_bad_input(function, name, spoil, error):
    arguments = inputs("cpu", size=(2, 3, 1, 16, 24))
    if function is maba.dgda_step:
        arguments["state"] = arguments.pop("initial_state")
    elif name == "state":
        name = "initial_state"
    with pytest.raises(error, match=f"^{function.__name__}: {name}: expected"):
        function(**arguments | {name: spoil(arguments[name])})


def test_no_heads_are_refused_in_the_callers_layout():
    with pytest.raises(ValueError, match=r"q: expected H >= 1, got shape \[2, 0, 5, 3\]"):
        maba.dgda_prefill(*[torch.zeros(2, 0, 5, 3)] * 6)


def test_a_step_takes_one_token_of_a_floating_dtype():
    arguments = inputs("cpu")
    del arguments["initial_state"]
    with pytest.raises(ValueError, match=r"^dgda_step: q: expected"):
        maba.dgda_step(**arguments)
    with pytest.raises(TypeError, match=r"^dgda_step: q: expected"):
        maba.dgda_step(**{name: x[:, :, 0].long() for name, x in arguments.items()})


def test_the_index_pads_with_zeros_and_fills_with_future_blocks(device, float_dtype):
    q, keys = (
        random(device, 2, 150, 16, dtype=float_dtype),
        random(device, 2, 150, 16, dtype=float_dtype) - 3,
    )
    table = maba.compute_centroids(keys)
    assert table.dtype == float_dtype
    assert_close(table, oracle.centroids(keys, pad_zeros=True))
    expected = oracle.scores(q, table, 64)
    indices, scores = maba.index_topk(q, table, return_scores=True)
    assert torch.equal(indices.cpu(), oracle.best(expected, 3, fill_future=True))
    assert_close(scores.nan_to_num(neginf=0), expected.nan_to_num(neginf=0))
    expected = oracle.best(oracle.scores(q, table, 50, distance_penalty=2), 2, fill_future=True)
    assert torch.equal(maba.index_topk(q, table, 2.0, 2, 50).cpu(), expected)


def test_superposition_prefers_weights_to_logits(device):
    streams, gates = random(device, 3, 2, 4, 5, 16), random(device, 2, 5, 3)
    assert_close(maba.stream_superposition(*streams, gates), oracle.mixed(*streams, gates))
    expected = oracle.mixed(*streams, weights=gates)
    assert_close(maba.stream_superposition(*streams, -gates, gates), expected)


X = torch.zeros(2, 4, 5, 3)
INDEX_FAULTS = [
    ("compute_centroids", "k_idx", (X,), ValueError),
    ("compute_centroids", "k_idx", (X[0, :, :, :0],), ValueError),
    ("compute_centroids", "block_size", (X[0], 0), ValueError),
    ("index_topk", "q_idx", (X, X[0]), ValueError),
    ("index_topk", "lambda_dist", (X[0], X[0], None), TypeError),
    ("index_topk", "top_k", (X[0], X[0], 0.5, 0), ValueError),
    ("index_topk", "block_size", (X[0], X[0], 0.5, 1, 0), ValueError),
    ("index_topk", "centroids", (X[0], X[0].to("meta")), RuntimeError),
    ("stream_superposition", "gate_logits", (X, X, X), ValueError),
    ("stream_superposition", "o_hca", (X, X, X[:1], X), ValueError),
    ("stream_superposition", "gate_weights", (X, X, X, None, X[..., :2]), ValueError),
    ("stream_superposition", "o_sparse", (X, X.to("meta"), X, X), RuntimeError),
]


@pytest.mark.parametrize(
    ("function", "name", "arguments", "error"), INDEX_FAULTS, ids=[f[1] for f in INDEX_FAULTS]
)
def test_the_index_names_bad_input(function, name, arguments, error):
    with pytest.raises(error, match=f"^{function}: {name}: expected"):
        getattr(maba, function)(*arguments)
