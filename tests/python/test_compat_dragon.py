import pytest
import torch

from deltakern.compat.dragon import recurrent_attention
from gradients import assert_gradients, assert_like_oracle, gradcheck
from oracles import assert_close, random

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def oracle(query, value, rho=None, decay=None, return_history=False):
    query, value = (x.to("cpu", torch.float64) for x in (query, value))
    zeros = query.new_zeros(*query.shape[:2], query.shape[3], value.shape[3])
    rho = zeros if rho is None else rho.to(zeros)
    gamma = 1 if decay is None else decay.to(zeros)[:, None, None]
    contexts, history = [], []
    for q, v in zip(query.unbind(2), value.unbind(2), strict=True):
        history.append(rho)
        contexts.append((rho * q[..., None]).sum(2))
        rho = gamma * (rho + q[..., None] * v[..., None, :])
    return (torch.stack(contexts, 2), rho, torch.stack(history, 2))[: 2 + return_history]


def inputs(device, dtype=torch.float32, value_heads=1, size=(2, 3, 9, 40, 16)):
    batch, heads, tokens, neurons, width = size
    return {
        "query": random(device, batch, heads, tokens, neurons, dtype=dtype).relu(),
        "value": random(device, batch, value_heads, tokens, width, dtype=dtype),
        "rho": random(device, batch, heads, neurons, width),
        "decay": torch.tensor([0.0, 1.0, 0.9], device=device),
    }


@pytest.mark.parametrize("value_heads", [1, 3])
@pytest.mark.parametrize("absent", [None, "rho", "decay"])
def test_results_and_gradients(device, value_heads, absent):
    arguments = inputs(device, value_heads=value_heads)
    arguments.pop(absent, None)
    assert_like_oracle(recurrent_attention, oracle, arguments)


def test_history(device):
    arguments = inputs(device) | {"return_history": True}
    assert_like_oracle(recurrent_attention, oracle, arguments)
    assert all(result.is_contiguous() for result in recurrent_attention(**arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_keep_a_float32_rho(device, dtype):
    arguments = inputs(device, dtype)
    context, rho = recurrent_attention(**arguments)
    assert (context.dtype, rho.dtype) == (dtype, torch.float32)
    for found, right in zip((context, rho), oracle(**arguments), strict=True):
        assert_close(found, right, dtype)
    assert_gradients(recurrent_attention, oracle, arguments, dtype)


def test_gradcheck():
    gradcheck(recurrent_attention, inputs("cpu", size=(1, 3, 3, 2, 2)))


def test_no_tokens(device):
    arguments = inputs(device, size=(2, 3, 0, 40, 16))
    context, rho, history = recurrent_attention(**arguments, return_history=True)
    assert (context.shape, history.shape) == ((2, 3, 0, 16), (2, 3, 0, 40, 16))
    assert torch.equal(rho, arguments["rho"])
    assert rho is not arguments["rho"]


def test_compiles_whole(device, compile_whole):
    arguments = inputs(device) | {"return_history": True}
    assert_gradients(compile_whole(recurrent_attention), oracle, arguments)


def test_a_history_that_cannot_fit_is_refused_with_its_size(device, launches):
    query, value = (random(device, n).expand(1, 1, 1 << 24, n) for n in (1 << 20, 1))
    with pytest.raises(MemoryError, match=r"^recurrent_attention: history: .* 65,536.0 GiB"):
        recurrent_attention(query, value, return_history=True)
    assert launches("linear_attention") == {}


FAULTS = [
    ("query", lambda a: a["query"][0], ValueError, r"\[B, H, T, N\]"),
    ("query", lambda a: a["query"][..., :0], ValueError, r"N >= 1, got shape \[2, 3, 9, 0\]"),
    ("value", lambda a: a["value"][..., :0], ValueError, r"E >= 1, got shape \[2, 1, 9, 0\]"),
    ("query", lambda a: None, TypeError, "a tensor"),
    ("value", lambda a: a["value"].expand(-1, 2, -1, -1), ValueError, r"\[2, 3, 9, 16\]"),
    ("value", lambda a: a["value"][:, :, 1:], ValueError, r"\[2, 1, 9, 16\]"),
    ("value", lambda a: a["value"].half(), TypeError, "query"),
    ("rho", lambda a: a["rho"][:1], ValueError, "B, H, N, E"),
    ("rho", lambda a: a["rho"].mT, ValueError, "B, H, N, E"),
    ("decay", lambda a: a["decay"][:1], ValueError, "H"),
    ("decay", lambda a: a["decay"][0], ValueError, "H"),
    ("decay", lambda a: a["decay"].view(1, 3, 1, 1), ValueError, "H"),
    ("decay", lambda a: 0.9, TypeError, "a tensor"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "text"), FAULTS, ids=[f[0] for f in FAULTS])
def test_bad_input_is_named(device, name, spoil, error, text):
    arguments = inputs(device)
    with pytest.raises(error, match=f"^recurrent_attention: {name}: expected .*{text}"):
        recurrent_attention(**arguments | {name: spoil(arguments)})
