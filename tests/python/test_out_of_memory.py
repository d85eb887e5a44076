"""Running out of memory in a front end's allocator is an error that leaves states whole."""

import itertools
import os

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import deltakern
import mixers
from deltakern import numpy as numpy_front
from deltakern import webgpu
from deltakern.compat import fla
from deltakern.compat.causal_conv1d import causal_conv1d_update
from deltakern.torch import (
    GatedDeltaLayer,
    causal_conv1d,
    delta_rule,
    gated_delta_mixer,
    linear_attention,
)
from oracles import assert_close, integers, random

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def storages(values):
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return {x.untyped_storage().data_ptr() for x in tensors} - {0}


class Allowance(TorchFunctionMode):
    """So many calls of torch may return new memory. Each later one raises."""

    def __init__(self, count):
        super().__init__()
        self.left = count

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if storages(result) - storages((arguments, keywords)):
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError("the allowance is spent")
        return result


def contents(state):
    tensors = (state.recurrent, state.history, state.journal)
    return [x.detach().clone() for x in tensors if x is not None], state.offset


def assert_unchanged(state, before):
    tensors, offset = contents(state)
    assert offset == before[1]
    assert all(map(torch.equal, tensors, before[0]))


def fail_until_it_fits(step, state, scarcities):
    """Under ever less scarcity, `step(state)` must change nothing, and at last do all it should."""
    twin, before = state.copy(), contents(state)
    expected = step(twin)
    for failures, scarcity in enumerate(scarcities):  # noqa: B007
        try:
            with scarcity:
                result = step(state)
            break
        except (torch.OutOfMemoryError, MemoryError):
            assert_unchanged(state, before)
    assert failures > 0
    assert_unchanged(state, contents(twin))
    if expected is not None:
        assert_close(result, expected)


def fail_each_allocation(step, state):
    fail_until_it_fits(step, state, map(Allowance, itertools.count()))


def make_layer(device, quantization=None, hidden=64, sizes=(2, 4, 8, 16), dtype=None):
    layer = GatedDeltaLayer(hidden, *sizes, quantization=quantization, device=device, dtype=dtype)
    for name, tensor in layer.named_buffers():
        tensor.random_(2**31 - 1) if name.endswith("weight") else tensor.normal_(0, 0.01)
    return layer


def used_state(device, **options):
    state = mixers.new_state(device, 2, **options)
    state.recurrent.normal_()
    state.history.normal_()
    return state


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("journal_length", [0, 4])
@pytest.mark.parametrize("tokens", [1, 9])
def test_the_mixer(device, tokens, journal_length, grad):
    inputs = [*mixers.tokens(device, 2, tokens), *mixers.weights(device)]
    inputs[0].requires_grad_(grad)

    def step(state):
        return gated_delta_mixer(*inputs, key_heads=mixers.KEY_HEADS, state=state)

    fail_each_allocation(step, used_state(device, journal_length=journal_length))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("op", [delta_rule, linear_attention, causal_conv1d])
def test_an_op_that_advances_its_state_in_place(device, op, grad):
    inputs = [random(device, 2, 9, 4, size) / 4 for size in (8, 8, 12)]
    if op is causal_conv1d:
        inputs = [mixers.tokens(device, 2, 9)[0], mixers.weights(device)[0]]
    inputs[0].requires_grad_(grad)

    def step(state):
        own = state.history if op is causal_conv1d else state.recurrent
        return op(*inputs, initial_state=own, final_state=own)[0]

    fail_each_allocation(step, used_state(device))


@pytest.mark.parametrize("peer", ["fla", "causal_conv1d"])
def test_a_drop_in_that_advances_its_cache_in_place(device, peer):
    x, weight = random(device, mixers.CHANNELS, 2).T, mixers.weights(device)[0]

    def step(state):
        if peer == "fla":
            return fla.causal_conv1d_update(x[None], state.history, x, weight)[0]
        return causal_conv1d_update(x, state.history, weight)

    fail_each_allocation(step, used_state(device, conv_width=5))


@pytest.mark.parametrize("front", ["numpy", "webgpu"])
def test_a_workspace_that_another_front_end_cannot_make(front, monkeypatch):
    if front == "webgpu" and not os.environ.get("DELTAKERN_WEBGPU_ADAPTER"):
        pytest.skip("DELTAKERN_WEBGPU_ADAPTER names no adapter to test")
    inputs, state = (
        [*mixers.tokens("cpu", 1, 9), *mixers.weights("cpu")],
        mixers.new_state("cpu", 1),
    )
    names = ("qkv", "z", "a", "b", "conv_weight", "A_log", "dt_bias", "norm_weight")
    results = {"out": 0 * inputs[1], "recurrent": state.recurrent, "history": state.history}
    place, run = (np.array, numpy_front.run) if front == "numpy" else (webgpu.array, webgpu.run)
    call = {n: place(x.numpy()) for n, x in (*zip(names, inputs, strict=True), *results.items())}
    options = {"key_heads": mixers.KEY_HEADS, "decay_form": "softplus", "gate_form": "sigmoid"}

    def written():
        return [call[name] if front == "numpy" else call[name].numpy() for name in results]

    def refuse(*_arguments, **_keywords):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("numpy.empty" if front == "numpy" else "deltakern.webgpu._ops.zeros", refuse)
        patch.setattr("deltakern.webgpu._ops._workspaces", {})
        with pytest.raises(MemoryError):
            run("mixer", **call, **options)
    assert not any(x.any() for x in written())
    run("mixer", **call, **options)
    for found, expected in zip(written(), mixers.oracle(*inputs), strict=True):
        assert_close(torch.from_numpy(found), expected)


@pytest.mark.parametrize("mode", ["inference", "gradients", "autocast", "pool"])
@pytest.mark.parametrize("quantization", [None, (4, 32)])
def test_the_layer(device, quantization, mode):
    layer, x = make_layer(device, quantization), random(device, 2, 3, 64)
    slots = {"read_slots": integers(device, [1, 0])} if mode == "pool" else {}
    state = layer.make_state(2, journal_length=4 if slots else 0)

    def step(state):
        with (
            torch.set_grad_enabled(mode in ("gradients", "pool")),
            torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"),
        ):
            return layer(x, state, **slots)

    fail_each_allocation(step, state)


def test_the_layers_last_product_does_without_its_workspace(device):
    layer, x = make_layer(device, (4, 32), hidden=32), random(device, 1, 3, 32)
    expected = layer(x, twin := layer.make_state())

    def only_out_proj(call):
        return None if call["x"].shape == (3, 64) else "another product"

    def starve(call):
        starved.append(call)
        raise MemoryError

    starved, options = [], {"backend": device, "supports": only_out_proj}
    deltakern.register_kernel("affine_matmul", "greedy", starve, **options)
    try:
        assert_close(layer(x, state := layer.make_state()), expected)
    finally:
        deltakern.unregister_kernel("affine_matmul", "greedy")
    assert len(starved) == 1
    assert_unchanged(state, contents(twin))


@torch.no_grad()
def test_the_real_allocator_refuses_the_layers_result(device):
    layer, x = make_layer(device), random(device, 1, 3, 64)
    layer(x, state := layer.make_state())
    before = contents(state)
    layer.out_proj.weight.data = layer.out_proj.weight[:1].expand(2**50, -1)
    with pytest.raises(RuntimeError, match="allocate"):
        layer(x, state)
    assert_unchanged(state, before)


class CardLimit:
    """Lets torch take so many more bytes of the card."""

    def __init__(self, more):
        self.more = more

    def __enter__(self):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + self.more) / total
        )

    def __exit__(self, *exception):
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("quantization", [None, (4, 64)])
@torch.no_grad()
def test_the_layer_under_a_rising_limit_on_the_card(cuda, quantization):
    # Its result is its largest tensor, and too large for any gap in what torch has reserved.
    layer = make_layer(cuda, quantization, 8192, (2, 4, 128, 128), torch.bfloat16)
    x = torch.randn(1, 8192, 8192, device=cuda, dtype=torch.bfloat16)
    limits = map(CardLimit, range(0, 2**30, 2**23))
    fail_until_it_fits(lambda state: layer(x, state)[:, -64:], layer.make_state(), limits)


def test_a_state_is_loaded_wholly_or_not_at_all(cuda):
    stored = used_state("cpu", dtype=torch.float64).state_dict()
    fail_each_allocation(
        lambda state: state.load_state_dict(stored), used_state(cuda, state_layout="vk")
    )
