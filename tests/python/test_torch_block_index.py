import math
from functools import partial

import pytest
import torch

import attention_oracles as oracle
import deltakern
from deltakern.torch import block_centroids, block_topk, superposition
from gradients import assert_gradients, assert_like_oracle, assert_same_bits, gradcheck, gradients
from oracles import assert_close, integers, random

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def centroids(keys, **options):
    return block_centroids(keys, **options)[0]


def streams(device, dtype=torch.float32, shape=(2, 3, 5, 16)):
    return {name: random(device, *shape, dtype=dtype) for name in ("local", "sparse", "compressed")}


@pytest.mark.parametrize("pad_zeros", [False, True])
def test_centroids_of_a_partial_block(device, float_dtype, pad_zeros):
    keys = random(device, 2, 19, 16, dtype=float_dtype) - 1  # Zeros would often be the maximum.
    arguments = {"keys": keys, "block_size": 8, "pad_zeros": pad_zeros}
    found = centroids(**arguments)
    assert found.dtype == float_dtype
    assert_close(found, oracle.centroids(**arguments))
    assert_gradients(centroids, oracle.centroids, arguments, float_dtype)


def test_keys_that_tie_share_the_gradient(device):
    keys = random(device, 2, 19, 16).round()
    assert_like_oracle(centroids, oracle.centroids, {"keys": keys, "block_size": 8})


def test_centroids_grow_a_token_at_a_time(device):
    keys, table = random(device, 2, 19, 16), torch.full((2, 4, 16), math.nan, device=device)
    found, state = block_centroids(keys[:, :3], 8, out=table)
    assert found is table
    for t in range(3, 19):
        step = {"offset": t} if t % 2 else {"offsets": integers(device, [t, t])}
        block_centroids(
            keys[:, t : t + 1], 8, **step, initial_state=state, final_state=state, out=table
        )
        assert torch.equal(table[:, : t // 8 + 1], centroids(keys[:, : t + 1], block_size=8))
    assert table[:, 3].isnan().all()


def test_extended_centroids_refuse_a_gradient(device):
    keys = random(device, 2, 5, 16).requires_grad_()
    _, state = block_centroids(keys, 8)
    assert not state.requires_grad
    table = torch.zeros(2, 2, 16, device=device)
    block_centroids(keys, 8, offset=5, initial_state=state, out=table)
    assert_close(table, oracle.centroids(keys.repeat(1, 2, 1), 8))
    with pytest.raises(NotImplementedError, match=r"^block_centroids: a call that resumes"):
        table.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_topk_and_its_scores(device, float_dtype, strict):
    q, table = (
        random(device, 2, 37, 16, dtype=float_dtype),
        random(device, 2, 12, 16, dtype=float_dtype),
    )
    options = {"strict": strict, "offset": 6, "distance_penalty": 0.3, "scale": 0.2}
    expected = oracle.scores(q, table, 4, **options)
    indices, scores = block_topk(q, table, 5, 4, **options, scores=True)
    assert indices.dtype == torch.int64
    assert torch.equal(indices.cpu(), oracle.best(expected, 5))
    assert torch.equal(block_topk(q, table, 5, 4, **options), indices)
    finite = expected.isfinite()
    assert torch.equal(scores.cpu()[~finite].double(), expected[~finite])
    assert_close(scores.cpu()[finite], expected[finite])


def test_ties_go_to_the_lower_block(device):
    q, table = (random(device, 1, rows, 16).sign() for rows in (160, 40))
    expected = oracle.best(oracle.scores(q, table, 4, distance_penalty=0), 8)
    assert torch.equal(block_topk(q, table, 8, 4, distance_penalty=0).cpu(), expected)


def test_only_strict_mode_is_deaf_to_later_keys(device):
    def choice(last_key, strict):
        keys = torch.tensor([1.0, 1, 0, last_key], device=device).view(1, 4, 1)
        table = centroids(keys, block_size=2)
        return block_topk(torch.ones_like(keys), table, 1, 2, strict=strict)[0, 2].item()

    assert [choice(key, strict=False) for key in (0, 4)] == [0, 1]
    assert [choice(key, strict=True) for key in (0, 4)] == [1, 1]


def test_strict_decode_needs_only_complete_blocks(device):
    q, table = random(device, 2, 19, 16), random(device, 2, 5, 16)
    prefill = block_topk(q, table, 3, 4, strict=True)
    for t in range(19):
        step = block_topk(q[:, t : t + 1], table[:, : t // 4], 3, 4, strict=True, offset=t)
        assert torch.equal(step, prefill[:, t : t + 1])


def test_rows_have_their_own_positions_or_are_padding(device):
    q, table = random(device, 3, 2, 16), random(device, 3, 6, 16)
    offsets, out = integers(device, [17, -1, 3]), integers(device, [0]).repeat(3, 2, 6)
    assert block_topk(q, table, 32, 4, offsets=offsets, out=out) is out
    expected = oracle.best(oracle.scores(q, table, 4, offset=offsets), 6)
    expected[1] = -1
    assert torch.equal(out.cpu(), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_gradcheck_of_the_scores(strict):
    def finite_scores(q, centroids):
        options = {"strict": strict, "offset": 1, "offsets": integers("cpu", [2, -1])}
        return block_topk(q, centroids, 2, 2, **options, scores=True)[1].nan_to_num(0, 0, 0)

    gradcheck(finite_scores, {"q": random("cpu", 2, 3, 2), "centroids": random("cpu", 2, 4, 2)})


def test_what_enters_no_score_gets_and_gives_no_gradient(device):
    q, table = random(device, 1, 8, 16), random(device, 1, 3, 16)
    table[:, 1:], q[:, :4] = math.nan, math.nan
    leaves = [q.requires_grad_(), table.requires_grad_()]
    _, scores = block_topk(q, table, 2, 4, strict=True, scores=True)
    for_q, for_table = torch.autograd.grad(scores, leaves, torch.ones_like(scores))
    assert not for_q[:, :4].any()
    assert not for_table[:, 1:].any()
    assert_close(for_q[0, 4:], table[0, :1].expand(4, -1) / 4)
    assert_close(for_table[0, 0], q[0, 4:].sum(0) / 4)


@pytest.mark.parametrize("gates", ["logits", "weights"])
@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 3, 5, 3)], ids=str)
def test_superposition(device, float_dtype, gates, shape):
    wide = torch.promote_types(float_dtype, torch.float32)
    arguments = streams(device, float_dtype) | {gates: random(device, *shape, dtype=wide)}
    assert_close(superposition(**arguments), oracle.mixed(**arguments))
    assert_gradients(superposition, oracle.mixed, arguments, float_dtype)


def test_superposition_in_place_and_without_gates(device):
    arguments = streams(device)
    expected = sum(arguments.values()) / 3
    assert superposition(**arguments, out=arguments["local"]) is arguments["local"]
    assert_close(arguments["local"], expected)


def test_gradcheck():
    gradcheck(partial(centroids, block_size=3), {"keys": random("cpu", 2, 5, 2)})
    arguments = streams("cpu", shape=(1, 2, 2, 3)) | {"logits": random("cpu", 1, 2, 3)}
    gradcheck(superposition, arguments)


def test_no_tokens(device):
    keys = random(device, 2, 0, 16).requires_grad_()
    table, state = block_centroids(keys)
    assert table.shape == (2, 0, 16)
    assert not state.any()
    assert torch.autograd.grad(table.sum(), keys)[0].shape == keys.shape
    assert block_topk(keys, table).shape == (2, 0, 0)
    assert block_topk(keys, random(device, 2, 3, 16)).shape == (2, 0, 3)
    empty = streams(device, shape=(2, 3, 0, 16))
    assert superposition(**empty, logits=random(device, 2, 0, 3)).shape == (2, 3, 0, 16)


def test_the_three_compile_whole_for_every_length(device, compile_whole):
    def function(q, keys, logits, local, sparse, compressed):
        table, _ = block_centroids(keys, 4)
        indices, scores = block_topk(q, table, 2, 4, strict=True, scores=True)
        chosen = scores.gather(2, indices[..., 1:].clamp(min=0)).nan_to_num(0, 0, 0)
        return superposition(local, sparse, compressed, logits), chosen

    compiled = compile_whole(function)
    for tokens in (11, 17):
        arguments = {name: random(device, 2, tokens, 16) for name in ("q", "keys")}
        arguments |= streams(device, shape=(2, 5, tokens, 8))
        arguments["logits"] = random(device, 2, tokens, 3)
        expected = gradients(function, arguments)
        for name, found in gradients(compiled, arguments).items():
            assert_close(found, expected[name])


def test_decode_compiles_once_for_every_position(device, compile_whole):
    def step(key, table, state, position):
        block_centroids(key, 4, offset=position, initial_state=state, final_state=state, out=table)
        return block_topk(key, table, 3, 4, strict=True, offset=position)

    def decode(function):
        table = torch.zeros(2, 5, 16, device=device)
        _, state = block_centroids(keys[:, :2], 4, out=table)
        chosen = [function(keys[:, t : t + 1].clone(), table, state, t) for t in range(2, 15)]
        return {"chosen": torch.cat(chosen, 1), "table": table, "state": state}

    keys = random(device, 2, 15, 16)
    assert_same_bits(decode(compile_whole(step)), decode(step))


def calls(device):
    q = random(device, 2, 9, 16)
    return {
        block_centroids: {"keys": q, "block_size": 4},
        block_topk: {"q": q, "centroids": q[:, :3], "top_k": 2, "block_size": 4},
        superposition: streams(device) | {"logits": random(device, 2, 5, 3)},
    }


@pytest.mark.parametrize("function", [block_centroids, block_topk, superposition])
def test_kernels_are_explained_and_chosen_by_name(function, launches):
    arguments = calls("cpu")[function]
    plan = deltakern.explain(function, **arguments)
    function(**arguments)
    function(**arguments, kernel="reference")
    assert launches(function.__name__) == {plan.kernel: 1, "reference": 1}


FAULTS = [
    (block_centroids, "keys", lambda a: {"keys": a["keys"][0]}, ValueError),
    (block_centroids, "keys", lambda a: {"keys": a["keys"].long()}, TypeError),
    (block_centroids, "block_size", lambda a: {"block_size": 0}, ValueError),
    (block_centroids, "block_size", lambda a: {"block_size": 4.0}, TypeError),
    (block_centroids, "out", lambda a: {"offset": 4}, ValueError),
    (block_centroids, "out", lambda a: {"out": a["keys"][:, :2].clone()}, ValueError),
    (block_centroids, "initial_state", lambda a: {"offset": 1, "out": -a["keys"]}, ValueError),
    (block_topk, "q", lambda a: {"q": None}, ValueError),
    (block_topk, "centroids", lambda a: {"centroids": a["q"][..., :8]}, ValueError),
    (block_topk, "centroids", lambda a: {"centroids": a["q"].to("meta")}, RuntimeError),
    (block_topk, "top_k", lambda a: {"top_k": 0}, ValueError),
    (block_topk, "block_size", lambda a: {"block_size": -1}, ValueError),
    (block_topk, "offset", lambda a: {"offset": -1}, ValueError),
    (block_topk, "distance_penalty", lambda a: {"distance_penalty": math.nan}, ValueError),
    (block_topk, "out", lambda a: {"out": a["q"].long()}, ValueError),
    (block_topk, "out", lambda a: {"out": a["q"][..., :2].clone()}, TypeError),
    (superposition, "sparse", lambda a: {"sparse": a["local"].half()}, TypeError),
    (superposition, "logits", lambda a: {"logits": a["logits"][..., :2]}, ValueError),
    (superposition, "weights", lambda a: {"weights": a["logits"]}, ValueError),
    (superposition, "out", lambda a: {"out": a["sparse"]}, ValueError),
]


@pytest.mark.parametrize(
    ("function", "name", "spoil", "exception"), FAULTS, ids=[fault[1] for fault in FAULTS]
)
def test_bad_input_is_named(device, function, name, spoil, exception):
    arguments = calls(device)[function]
    with pytest.raises(exception, match=f"^{function.__name__}: {name}: expected"):
        function(**arguments | spoil(arguments))
