"""How the ops behave in eager autograd: what is saved, in-place calls, autocast and refusals."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import deltakern
import oracles
from deltakern.torch import causal_conv1d, delta_rule, gated_rms_norm
from gradients import assert_gradients, assert_same_bits, gradients, with_leaves
from layers import OPS, mixer, mixer_inputs, op_inputs
from oracles import assert_close, error, integers, random, rule_inputs

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


@contextmanager
def spying_on(op, device):
    """Gives the arguments of each call, which a built-in kernel then runs."""
    calls = []

    def supports(arguments):
        calls.append(arguments)
        return "it only looks"

    deltakern.register_kernel(op, "spy", print, backend=device, supports=supports)
    try:
        yield calls
    finally:
        deltakern.unregister_kernel(op, "spy")


@pytest.mark.parametrize("op", OPS)
def test_only_the_inputs_are_saved(device, op):
    arguments, saved = with_leaves(op_inputs(op, device)), []
    with saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), print):
        OPS[op](**arguments)
    assert sorted(saved) == sorted(tensor.data_ptr() for tensor in arguments.values())


@pytest.mark.parametrize(
    ("op", "source", "made"),
    [
        ("delta_rule", "beta", {"q", "k", "v", "beta"}),
        ("causal_conv", "weight", {"weight"}),
        ("gated_norm", "z", {"x", "z"}),
    ],
)
def test_no_gradient_is_made_that_the_kernel_can_do_without(device, op, source, made):
    arguments = op_inputs(op, device)
    expected = gradients(OPS[op], arguments, used=[0])[source]
    with spying_on(f"{op}_backward", device) as calls:
        found = gradients(
            lambda **one: OPS[op](**arguments | one), {source: arguments[source]}, used=[0]
        )
    given = {n[5:] for n, value in calls[0].items() if n.startswith("grad_") and value is not None}
    assert given == made | {"out"}
    assert error(found[source], expected) < 1e-6


def test_without_gradients_nothing_is_recorded():
    with torch.no_grad():
        assert not mixer(**with_leaves(mixer_inputs("cpu")))[0].requires_grad


def test_an_input_that_changed_since_the_forward_is_noticed(device):
    x, weight, state = random(device, 1, 2, 8), random(device, 8, 4), random(device, 1, 8, 3)
    y, _ = causal_conv1d(x, weight.clone().requires_grad_(), initial_state=state)
    causal_conv1d(x, weight, initial_state=state, final_state=state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_may_be_changed_in_place(device):
    def changed(function):
        return lambda **arguments: [result.mul_(2) for result in function(**arguments)]

    assert_gradients(changed(delta_rule), changed(oracles.rule), rule_inputs(device))


def shifted(dense):
    return torch.cat([dense.flatten()[:1], dense.flatten()])[1:].view_as(dense)


LAYOUTS = {
    "expanded": lambda dense: dense.flatten()[0].expand_as(dense),
    "expanded rows": lambda dense: dense[:, :1].expand_as(dense),
    "transposed": lambda dense: dense.mT.contiguous().mT,
    "heads first": lambda dense: dense.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda dense: torch.cat([dense, dense], -1)[..., : dense.shape[-1]],
    "odd rows": lambda dense: torch.cat([dense, dense[..., :1]], -1)[..., :-1],
    "shifted": shifted,
    "negated": lambda dense: dense._neg_view(),
    "known zeros": lambda dense: torch._efficientzerotensor(
        dense.shape, dtype=dense.dtype, device=dense.device
    ),
}


@pytest.mark.filterwarnings("error::deltakern.FallbackWarning")
@pytest.mark.parametrize("op", [*OPS, "channel first"])
def test_any_incoming_gradient_takes_the_kernel_of_a_dense_one(device, op, launches):
    if op == "channel first":
        op, arguments = "causal_conv", op_inputs("causal_conv", device)
        arguments["x"] = arguments["x"].mT.contiguous().mT
    else:
        arguments = op_inputs(op, device)
    arguments = with_leaves(arguments)
    results, sources = OPS[op](**arguments), list(arguments.values())
    pull = partial(torch.autograd.grad, results, sources, retain_graph=True)
    for name, layout in LAYOUTS.items():
        incoming = [layout(torch.randn_like(result).contiguous()) for result in results]
        dense = [torch.empty_like(r).copy_(g) for r, g in zip(results, incoming, strict=True)]
        assert all(map(torch.equal, pull(incoming), pull(dense))), name
    assert list(launches(f"{op}_backward").values()) == [2 * len(LAYOUTS)]


def save_everything(context, op, *arguments, **keywords):
    return (
        CheckpointPolicy.MUST_SAVE
        if op.namespace == "deltakern"
        else CheckpointPolicy.PREFER_RECOMPUTE
    )


@pytest.mark.parametrize(
    ("options", "forwards"),
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 2),
        (
            {
                "use_reentrant": False,
                "context_fn": partial(create_selective_checkpoint_contexts, save_everything),
            },
            1,
        ),
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing(device, options, forwards, launches):
    def checkpointed(**arguments):
        def positional(*tensors):
            return mixer(**dict(zip(arguments, tensors, strict=True)))

        return checkpoint(positional, *arguments.values(), **options)

    arguments = mixer_inputs(device)
    found = gradients(checkpointed, arguments)
    assert sum(launches("delta_rule").values()) == forwards
    assert_same_bits(found, gradients(mixer, arguments))


def test_saved_tensors_may_be_moved(device):
    arguments = mixer_inputs(device)
    with save_on_cpu():
        found = gradients(mixer, arguments)
    for name, expected in gradients(mixer, arguments).items():
        assert error(found[name], expected) < 1e-5, name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("op", "cast"), [("delta_rule", "qkv"), ("causal_conv", "x"), ("gated_norm", "")]
)
def test_autocast_narrows_the_activations_alone(device, dtype, op, cast):
    def by_hand(**arguments):
        return OPS[op](**arguments | {name: arguments[name].to(dtype) for name in cast})

    arguments = op_inputs(op, device, torch.float32)
    automatic = torch.autocast(device, dtype)(OPS[op])
    assert automatic(**arguments)[0].dtype == (dtype if cast else torch.float32)
    assert all(map(torch.equal, automatic(**arguments), by_hand(**arguments)))
    assert_same_bits(gradients(automatic, arguments), gradients(by_hand, arguments))


def test_autocast_mends_mixed_dtypes_and_spares_float64_and_out():
    inputs = rule_inputs("cpu")
    with torch.autocast("cpu"):
        assert delta_rule(**inputs | {"v": inputs["v"].half()})[0].dtype == torch.bfloat16
        assert delta_rule(**rule_inputs("cpu", dtype=torch.float64))[0].dtype == torch.float64
        o, _ = delta_rule(**inputs, out=torch.empty_like(inputs["v"]))
    assert_close(o, oracles.rule(**inputs)[0])


def test_steps_that_write_in_place_have_the_gradients_of_one_call(device):
    def stepwise(initial_state, **inputs):
        pool, o = torch.stack([initial_state] * 2), inputs["v"] * 2
        flag = integers(device, [0])
        for t, row in ((slice(0, 4), 0), (slice(4, 9), 1)):
            part = {name: tensor[:, t] for name, tensor in inputs.items()}
            states = {"initial_state": pool[0], "final_state": pool[row]}
            delta_rule(**part, **states, out=o[:, t], error_flag=flag)
        return o, pool[1]

    arguments = rule_inputs(device) | {"initial_state": random(device, 2, 4, 16, 24)}
    assert_gradients(stepwise, oracles.rule, arguments)


def test_a_history_of_another_width_and_dtype_has_its_gradient(device):
    arguments = {"x": random(device, 2, 5, 8), "weight": random(device, 8, 4)}
    history = torch.empty(2, 8, 7, dtype=torch.float16, device=device)
    function = partial(causal_conv1d, final_state=history)
    assert_gradients(function, partial(oracles.conv, keep=7), arguments)


def test_what_is_overwritten_gets_no_gradient(device):
    old = random(device, 1, 5, 8).requires_grad_()
    y, _ = causal_conv1d(random(device, 1, 5, 8), random(device, 8, 4), out=old * 2)
    y.sum().backward()
    assert not old.grad.any()


@pytest.mark.parametrize("name", ["out", "final_state"])
def test_overlaps_are_refused_with_gradients_on_too(name):
    inputs = rule_inputs("cpu")
    inputs["k"].requires_grad_()
    given = {"out": inputs["v"], "final_state": torch.ones(4, 16, 24).expand(2, -1, -1, -1)}
    before = copy.deepcopy(given[name])
    with pytest.raises(ValueError, match=f"^delta_rule: {name}: expected"):
        delta_rule(**inputs, **{name: given[name]})
    assert torch.equal(given[name], before)


@pytest.mark.parametrize("op", ["delta_rule", "causal_conv"])
def test_a_pool_that_is_only_read_gets_the_sum_for_each_slot(device, op):
    def oracle(initial_state, **inputs):
        rows = initial_state[[2, 1, 2, 1]] * torch.tensor([1, 1, 1, 0]).view(-1, *ones)
        out, _ = (oracles.rule if op == "delta_rule" else oracles.conv)(
            **inputs, initial_state=rows
        )
        return out * torch.tensor([1, 0, 1, 1]).view(-1, *ones)

    if op == "delta_rule":
        arguments = rule_inputs(device, batch=4) | {"initial_state": random(device, 3, 4, 16, 24)}
    else:
        arguments = {"x": random(device, 4, 5, 8), "weight": random(device, 8, 4)}
        arguments["initial_state"] = random(device, 3, 8, 3)
    ones = [1] * (arguments["initial_state"].ndim - 1)
    slots = {"read_slots": integers(device, [2, -1, 2, 1]), "fresh": integers(device, [0, 0, 0, 1])}
    assert_gradients(partial(OPS[op], final_state=False, **slots), oracle, arguments)


def test_a_pool_written_through_slots_refuses_its_gradient(device):
    x, weight, pool = random(device, 1, 2, 8), random(device, 8, 4), random(device, 3, 8, 3)
    expected = oracles.conv(torch.cat([x] * 3, 1), weight, initial_state=pool[1:2])
    options = {"initial_state": pool[:2], "read_slots": integers(device, [1])}
    options["final_state"] = options["initial_state"]
    for weights in (torch.nn.Parameter(weight), torch.nn.Parameter(weight), weight):
        y, _ = causal_conv1d(x, weights, **options)
    assert_close(y, expected[0][:, 4:])
    for value in (pool, y):
        with pytest.raises(NotImplementedError, match=r"causal_conv: .* through slots"):
            value.sum().backward(retain_graph=True)


def test_a_ring_refuses_its_gradient(device):
    x, weight, ring = random(device, 1, 2, 8), random(device, 8, 4), random(device, 1, 8, 5)
    options = {"initial_state": ring, "final_state": ring, "ring_positions": integers(device, [4])}
    y, _ = causal_conv1d(x.requires_grad_(), weight, **options)
    with pytest.raises(ValueError, match="causal_conv_backward: ring_positions: expected none"):
        y.sum().backward()


@pytest.mark.parametrize("op", OPS)
def test_a_second_derivative_is_refused(device, op):
    arguments = with_leaves(op_inputs(op, device))
    source = next(iter(arguments.values()))
    loss = OPS[op](**arguments)[0].sum()
    (expected,) = torch.autograd.grad(loss, source, retain_graph=True)
    (first,) = torch.autograd.grad(loss, source, create_graph=True)
    assert torch.equal(first, expected)
    with pytest.raises(NotImplementedError, match=f"^{op}: a second derivative"):
        (first.sum() + source.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused():
    x, z = random("cpu", 2, 8), random("cpu", 2, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gated_rms_norm(forward_ad.make_dual(x, x.clone()), z)
    with pytest.raises(NotImplementedError, match=r"^gated_norm: forward-mode"):
        torch.func.jvp(gated_rms_norm, (x, z), (z, x))


@pytest.mark.parametrize(
    ("request_", "keywords"),
    [("reference", {}), (None, {"kernel": "reference"}), ("cpu", {"backward_kernel": "reference"})],
    ids=["use_backend", "kernel", "backward_kernel"],
)
def test_the_forward_chooses_for_its_backward(request_, keywords, launches):
    with deltakern.use_backend(request_):
        y = gated_rms_norm(**with_leaves(op_inputs("gated_norm", "cpu")), **keywords)
    with spying_on("gated_norm_backward", "cpu") as calls:
        y.sum().backward()
    assert (calls, launches("gated_norm_backward")) == ([], {"reference": 1})


def test_a_backward_follows_its_own_request_if_the_forward_had_none():
    y = gated_rms_norm(**with_leaves(op_inputs("gated_norm", "cpu")))
    with deltakern.use_backend("cuda"), pytest.raises(RuntimeError, match="backward: backend"):
        y.sum().backward()


def test_an_unknown_backward_kernel_lists_the_valid_ones(device):
    o, _ = delta_rule(**with_leaves(rule_inputs(device)), backward_kernel="fastest")
    with pytest.raises(ValueError, match=r"^delta_rule_backward: kernel: expected .*reference"):
        o.sum().backward()


@pytest.mark.parametrize("op", OPS)
def test_explain_names_the_backward_kernel_and_runs_nothing(device, op, launches):
    arguments = with_leaves(op_inputs(op, device))
    assert deltakern.explain(OPS[op], **arguments).op == op
    loss = OPS[op](**arguments)[0].sum()
    plan = deltakern.explain(loss.backward, retain_graph=True)
    assert (plan.op, launches(plan.op)) == (f"{op}_backward", {})
    loss.backward()
    assert launches(plan.op) == {plan.kernel: 1}


@pytest.mark.parametrize("op", ["causal_conv", "gated_norm"])
@pytest.mark.parametrize("sources", [["residual"], ["x", "residual"]], ids=" and ".join)
def test_a_residual_borrows_a_gradient_that_is_there(device, op, sources):
    arguments = op_inputs(op, device)
    arguments["residual"] = torch.randn_like(arguments["x"])
    leaves = with_leaves({name: arguments[name] for name in sources})
    with spying_on(f"{op}_backward", device) as calls:
        for _ in range(2):  # The second pass adds to each leaf's gradient in place.
            OPS[op](**arguments | leaves)[0].sum().backward()
    assert calls[0]["grad_residual"] is None
    x = arguments["x"].double().requires_grad_()
    if op == "causal_conv":
        expected = {"residual": torch.ones_like(x)}
        oracles.conv(x, arguments["weight"])[0].sum().backward()
    else:
        oracles.gated_norm(**arguments | {"x": x})[0].sum().backward()
        expected = {"residual": x.grad}
    for name, leaf in leaves.items():
        assert_close(leaf.grad, 2 * expected.get(name, x.grad))
