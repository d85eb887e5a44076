from functools import partial
from random import Random

import pytest
import torch

from deltakern import explain
from deltakern.torch import MixerState, gated_delta_mixer
from mixers import CHANNELS, KEY_HEADS, assert_holds, cut, new_state, oracle, tokens, weights
from oracles import assert_close, error, integers, random

mix = partial(gated_delta_mixer, key_heads=KEY_HEADS)


def joined(parts):
    return [torch.cat(column, dim=1) for column in zip(*parts, strict=True)]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("layout", ["kv", "vk"])
def test_prefill_then_decode(device, per_channel, layout, launches):
    inputs, layer = tokens(device, 2, 23, per_channel=per_channel), weights(device, per_channel)
    bias = random(device, CHANNELS)
    expected, recurrent, history = oracle(*inputs, *layer, conv_bias=bias)
    assert_close(mix(*inputs, *layer, conv_bias=bias), expected)

    state = new_state(device, 2, state_layout=layout)
    spans = [(0, 20), (20, 21), (21, 23)]
    found = [mix(*cut(inputs, *span), *layer, conv_bias=bias, state=state) for span in spans]
    assert_close(torch.cat(found, dim=1), expected)
    assert_close(state.recurrent, recurrent.mT if layout == "vk" else recurrent)
    assert_close(state.history, history)
    assert state.offset == 23
    assert sum(launches("mixer").values()) == 4
    assert not any(map(launches, ("causal_conv", "delta_rule", "gated_norm")))


@pytest.mark.parametrize("journal_length", [0, 3])
def test_any_interleaving_equals_each_sequence_alone(device, journal_length):
    choose, layer, indices = Random(0), weights(device), partial(integers, device)
    pool = new_state(device, 4, journal_length=journal_length)
    seen, revocable = {}, {}
    for _ in range(12):
        slots = choose.sample(range(-1, 4), 3)  # -1 is padding.
        lengths = [choose.choice([1, 1, 2, 3, 9]) for _ in slots]
        fresh = [slot not in seen or choose.random() < 0.2 for slot in slots]
        rejected = [
            0 if new else choose.randint(0, revocable[slot])
            for slot, new in zip(slots, fresh, strict=True)
        ]
        parts = [tokens(device, 1, length) for length in lengths]
        y = mix(
            *joined(parts),
            *layer,
            state=pool,
            cu_seqlens=indices([0, *lengths]).cumsum(0),
            read_slots=indices(slots),
            fresh=indices(fresh),
            rejected=indices(rejected) if journal_length else None,
        )
        for n, (slot, found) in enumerate(zip(slots, y.split(lengths, dim=1), strict=True)):
            if slot < 0:
                assert not found.any()
                continue
            before = [] if fresh[n] else [cut(seen[slot], 0, -rejected[n] or None)]
            seen[slot] = joined([*before, parts[n]])
            revocable[slot] = lengths[n] if lengths[n] <= journal_length else 0
            assert_close(found, oracle(*seen[slot], *layer)[0][:, -lengths[n] :])
    assert pool.offset is None
    for slot, inputs in seen.items():
        assert_holds(pool, slot, inputs, layer)


@pytest.mark.parametrize("per_channel", [False, True])
def test_commit_rolls_back_and_forks(device, per_channel):
    inputs, layer = tokens(device, 1, 4, per_channel=per_channel), weights(device, per_channel)
    pool = new_state(device, 2, journal_length=4, decay_per_channel=per_channel)
    first, second = integers(device, [0]), integers(device, [1])
    mix(*inputs, *layer, state=pool, read_slots=first)
    assert not pool.recurrent.any()
    pool.commit(integers(device, [1]), read_slots=first, write_slots=second)
    assert_close(pool.recurrent[1:], oracle(*cut(inputs, 0, 3), *layer)[1])
    assert_holds(pool, 1, cut(inputs, 0, 3), layer)
    assert_holds(pool, 0, inputs, layer)


def test_a_state_for_each_token(device):
    inputs, layer, pool = tokens(device, 1, 3), weights(device), new_state(device, 4)
    slots = {"read_slots": integers(device, [0]), "token_slots": integers(device, [[3, 1, 2]])}
    mix(*inputs, *layer, state=pool, **slots)
    for count, slot in enumerate([3, 1, 2], start=1):
        assert_holds(pool, slot, cut(inputs, 0, count), layer)


@pytest.mark.parametrize("own_pool", [False, True])
def test_checkpoints(device, own_pool):
    inputs, layer, pool = tokens(device, 1, 20), weights(device), new_state(device, 3)
    saved = pool if own_pool else new_state(device, 3)
    mix(
        *inputs,
        *layer,
        state=pool,
        read_slots=integers(device, [0]),
        checkpoint_positions=integers(device, [[2, 17]]),
        checkpoint_slots=integers(device, [[2, 1]]),
        checkpoint_state=None if own_pool else saved,
    )
    assert_holds(saved, 2, cut(inputs, 0, 2), layer)
    assert_holds(saved, 1, cut(inputs, 0, 17), layer)
    assert_holds(pool, 0, inputs, layer)
    assert saved.offset is None


def assert_same_gradients(y, expected, leaves):
    incoming = torch.randn(y.shape)
    found = torch.autograd.grad(y, leaves, incoming.to(y))
    wanted = torch.autograd.grad(expected, leaves, incoming.to(expected))
    assert max(map(error, found, wanted)) < 1e-4


def test_gradients_flow_through_the_state(device):
    leaves = [x.requires_grad_() for x in (*tokens(device, 2, 9), *weights(device))]
    state = new_state(device, 2)
    parts = [mix(*cut(leaves[:4], *span), *leaves[4:], state=state) for span in [(0, 5), (5, 9)]]
    expected, recurrent, _ = oracle(*leaves)
    assert_close(state.recurrent, recurrent)
    assert_same_gradients(torch.cat(parts, dim=1), expected, leaves)
    state.reset()
    assert_same_gradients(mix(*leaves, state=state), oracle(*leaves)[0], leaves)


def test_every_option_reaches_the_kernel_and_the_parts(device):
    inputs, layer = tokens(device, 1, 9), weights(device)
    options = {
        "cu_seqlens": integers(device, [0, 4, 9]),
        "fresh": integers(device, [1, 0]),
        "conv_bias": random(device, CHANNELS),
        "scale": 0.7,
        "eps": 0.1,
        "qk_eps": 0.3,
        "decay_form": "bounded",
        "lower_bound": -2.0,
        "gate_form": "twice_sigmoid",
        "head_order": "tiled",
        "norm_gate": "sigmoid",
        "weight_shift": 1.0,
    }
    fused = new_state(device, 2, state_layout="vk")
    fused.recurrent.normal_()
    fused.history.normal_()
    parts, out = fused.copy(), torch.empty_like(inputs[1])
    expected = mix(*inputs, *layer, state=fused, **options)
    inputs[0].requires_grad_()
    assert mix(*inputs, *layer, state=parts, out=out, **options) is out
    assert out.requires_grad
    assert_close(out, expected)
    assert_close(parts.recurrent, fused.recurrent)
    assert torch.equal(parts.history, fused.history)


def test_tokens_of_no_sequence_reach_no_result_and_no_gradient(device):
    padded, fixed = tokens(device, 1, 8), weights(device)

    def both_passes(inputs, boundaries):
        leaves = [x.clone().requires_grad_() for x in (*inputs, *fixed)]
        y = gated_delta_mixer(*leaves, key_heads=KEY_HEADS, cu_seqlens=boundaries)
        return [y, *torch.autograd.grad(y.sum(), leaves)]

    expected = both_passes(cut(padded, 1, 5), None)
    for x in padded:
        x[:, :1] = x[:, 5:] = torch.nan
    for found, right in zip(both_passes(padded, integers(device, [1, 5])), expected, strict=True):
        if found.shape != right.shape:
            assert not found[:, [0, 5, 6, 7]].any()
            found = found[:, 1:5]
        assert_close(found, right)


@pytest.mark.parametrize("trains", [False, True])
def test_autocast(device, trains):
    inputs, layer = tokens(device, 1, 5), weights(device)
    layer[0].requires_grad_(trains)
    with torch.autocast(device, torch.bfloat16):
        y = mix(*inputs, *layer)
    assert torch.equal(y, mix(*(x.bfloat16() for x in inputs[:2]), *inputs[2:], *layer))


def test_a_serving_call_refuses_a_gradient(device):
    inputs, layer = tokens(device, 1, 2), weights(device)
    layer[0].requires_grad_()
    y = mix(*inputs, *layer, state=new_state(device, 1, journal_length=2))
    assert_close(y, oracle(*inputs, *layer)[0])
    with pytest.raises(NotImplementedError, match="a journal"):
        y.sum().backward()


@pytest.mark.parametrize("journal_length", [0, 4])
def test_compiled_steps(device, compile_whole, journal_length):
    inputs, layer = tokens(device, 2, 14), weights(device)
    state = new_state(device, 2, journal_length=journal_length)

    @compile_whole
    def step(state, *inputs):
        y = gated_delta_mixer(*inputs, *layer, key_heads=KEY_HEADS, state=state)
        if journal_length:
            state.commit()
        return y

    spans = [(0, 5), (5, 11), (11, 14)]
    found = [step(state, *(x.clone() for x in cut(inputs, *span))) for span in spans]
    expected, recurrent, _ = oracle(*inputs, *layer)
    assert_close(torch.cat(found, dim=1), expected)
    assert_close(state.recurrent, recurrent)
    assert state.offset == 14


def test_compiled_training(device, compile_whole):
    compiled = compile_whole(
        lambda state, *x: gated_delta_mixer(*x, key_heads=KEY_HEADS, state=state)
    )
    for length in (7, 9):
        leaves = [x.requires_grad_() for x in (*tokens(device, 2, length), *weights(device))]
        state = new_state(device, 2)
        y = compiled(state, *leaves)
        expected, recurrent, _ = oracle(*leaves)
        assert_close(state.recurrent, recurrent)
        assert_same_gradients(y, expected, leaves)


def test_a_captured_step_follows_its_slots(cuda):
    inputs, layer, pool = tokens(cuda, 1, 1), weights(cuda), new_state(cuda, 2)
    slot, graph = integers(cuda, [-1]), torch.cuda.CUDAGraph()
    mix(*inputs, *layer, state=pool, read_slots=slot)
    with torch.cuda.graph(graph):
        mix(*inputs, *layer, state=pool, read_slots=slot)
    for index in (1, 0, 1):
        slot.fill_(index)
        graph.replay()
    assert_holds(pool, 0, inputs, layer)
    assert_holds(pool, 1, joined([inputs, inputs]), layer)


def test_steps_that_overlap_see_the_journal_of_the_one_before(cuda):
    """On Hopper, a step starts while the one before still runs, and guesses the journal's count."""
    half = partial(random, cuda, dtype=torch.bfloat16)
    inputs = [half(1, 24, *shape) for shape in ((512,), (2, 128), (2,), (2,))]
    layer = [half(512, 4), random(cuda, 2) - 2, random(cuda, 2), random(cuda, 128)]
    alone, overlapped = (
        MixerState.zeros(1, 1, 2, 128, 128, device=cuda, dtype=torch.bfloat16, journal_length=5)
        for _ in range(2)
    )

    def step(t, state):
        return gated_delta_mixer(*cut(inputs, t, t + 1), *layer, key_heads=1, state=state)

    expected = [step(t, alone).cpu() for t in range(24)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [step(t, overlapped) for t in range(24)]
    graph.replay()
    assert torch.equal(torch.cat(found).cpu(), torch.cat(expected))
    assert torch.equal(overlapped.recurrent, alone.recurrent)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("name", "spoil", "exception"),
    [
        ("qkv", lambda x: x[..., 1:], ValueError),
        ("z", lambda x: x.half(), TypeError),
        ("a", lambda x: x[:, 1:], ValueError),
        ("b", lambda x: x.tolist(), TypeError),
        ("A_log", lambda x: x[1:], ValueError),
        ("norm_weight", lambda x: x[1:], ValueError),
        ("key_heads", lambda _: 3, ValueError),
        ("state", lambda x: x.recurrent, TypeError),
        ("norm_gate", lambda _: "relu", ValueError),
        ("checkpoint_state", lambda _: new_state("cpu", 1, journal_length=1), ValueError),
        ("checkpoint_state", lambda _: new_state("cpu", 1, state_layout="vk"), ValueError),
    ],
)
def test_a_refused_call_changes_nothing(device, trains, name, spoil, exception):
    names = ["qkv", "z", "a", "b", "conv_weight", "A_log", "dt_bias", "norm_weight"]
    arguments = dict(zip(names, [*tokens(device, 1, 3), *weights(device)], strict=True))
    arguments["conv_weight"].requires_grad_(trains)
    state = arguments["state"] = new_state(device, 1)
    with pytest.raises(exception, match=f"^mixer: {name}: expected"):
        mix(**{**arguments, name: spoil(arguments.get(name))})
    assert not state.recurrent.any()
    assert not state.history.any()
    assert state.offset == 0


@pytest.mark.parametrize(
    ("options", "name"),
    [({"head_order": "tiled"}, "head_order"), ({"decay_per_channel": True}, "a")],
)
def test_a_journal_takes_only_calls_that_it_can_commit(device, options, name):
    state = new_state(device, 1, journal_length=2, **options)
    with pytest.raises(ValueError, match=f"^mixer: {name}: expected"):
        mix(*tokens(device, 1, 1), *weights(device), state=state)


def test_a_call_gets_its_workspace_after_many_that_need_none():
    inputs, layer = tokens("cpu", 2, 1), weights("cpu")
    expected, recurrent, _ = oracle(*inputs, *layer)
    step = partial(mix, *inputs, *layer)
    state = new_state("cpu", 2)
    assert explain(step, state=state).workspace_bytes == 0
    assert explain(step, state=state, kernel="reference").workspace_bytes > 0
    for _ in range(100):
        step(state=state)
    state.reset()
    assert_close(step(state=state, kernel="reference"), expected)
    assert_close(state.recurrent, recurrent)
