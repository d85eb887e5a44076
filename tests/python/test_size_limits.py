"""Sizes that no machine holds, as broadcast views: each would take for ever if it were walked."""

import pytest
import torch

from deltakern import torch as ops

pytestmark = pytest.mark.filterwarnings("ignore::deltakern.FallbackWarning")


def calls(device, batch, tokens, size, states=False):
    """One call of each op, with one head of that size."""

    def view(*shape):
        return torch.zeros((), device=device).expand(shape)

    def heads():
        return view(batch, tokens, 1, size)

    def rows(width=size):
        return view(batch, tokens, width)

    return {
        "delta_rule": lambda: ops.delta_rule(heads(), heads(), heads(), final_state=states),
        "summary": lambda: ops.delta_rule_summary(heads(), heads()),
        "conv": lambda: ops.causal_conv1d(rows(), view(size, 4), final_state=False),
        "norm": lambda: ops.gated_rms_norm(heads(), heads()),
        "attention": lambda: ops.linear_attention(heads(), None, heads(), final_state=states),
        "mixer": lambda: ops.gated_delta_mixer(
            rows(3 * size), heads(), rows(1), rows(1), view(3 * size, 4), *[None] * 3, key_heads=1
        ),
        "matmul": lambda: ops.affine_matmul(rows(), view(size, size)),
        "centroids": lambda: ops.block_centroids(rows(), block_size=4),
        "topk": lambda: ops.block_topk(rows(), view(batch, 4, size), top_k=2, block_size=4),
    }


NAMES = list(calls("cpu", 1, 1, 1))
# Of the library, or of torch's allocator as it makes the result.
TOO_LARGE = "overflow|allocate|fewer than 2\\^31|cannot run this call|can run this call"


@pytest.mark.parametrize("name", NAMES)
def test_results_that_fit_nowhere(device, name):
    for sizes in [(1, 2**47, 4), (1, 2**58, 4), (2**47, 1, 4), (2**30, 2**28, 4)]:
        if name == "summary" and sizes[1] == 2**47:
            continue  # Its results do not grow with T, so this call is valid.
        with pytest.raises((ValueError, RuntimeError, MemoryError), match=TOO_LARGE):
            calls(device, *sizes)[name]()


@pytest.mark.parametrize("name", ["delta_rule", "summary", "attention", "mixer"])
def test_states_that_fit_nowhere(device, name):
    """Without a state to return, a call of K = V = 2^24 is valid wherever its workspace fits."""
    for size in (2**29,) if name == "mixer" else (2**24, 2**29):
        with pytest.raises((ValueError, RuntimeError, MemoryError), match=TOO_LARGE):
            calls(device, 1, 1, size, states=True)[name]()


@pytest.mark.parametrize("name", NAMES)
def test_countless_sequences_of_no_tokens(device, name):
    call = calls(device, 2**50, 0, 4)[name]
    if name in ("norm", "matmul"):  # They have no sequences.
        assert call().numel() == 0
        return
    with pytest.raises((ValueError, RuntimeError), match=TOO_LARGE):
        call()


@pytest.mark.parametrize("name", NAMES)
def test_countless_tokens_of_no_sequences(device, name):
    results = calls(device, 0, 2**50, 4)[name]()
    assert (results[0] if isinstance(results, tuple) else results).numel() == 0


def test_the_index_refuses_2_to_the_31_blocks(device):
    q = torch.zeros(1, 1, 4, device=device)
    for blocks in (2**31, 2**50):
        with pytest.raises(ValueError, match="centroids: expected"):
            ops.block_topk(q, q.expand(1, blocks, 4), top_k=2, block_size=4)


@pytest.mark.parametrize("option", ["block_size", "offset"])
def test_the_index_refuses_positions_past_2_to_the_56(device, option):
    q = torch.zeros(1, 1, 4, device=device)
    with pytest.raises(ValueError, match=rf"{option}: expected . to 2\^56"):
        ops.block_topk(q, q, **{option: 2**56 + 1})


def test_states_and_layers_that_fit_nowhere(device):
    for size in (2**24, 2**40):
        with pytest.raises((ValueError, RuntimeError), match=TOO_LARGE):
            ops.MixerState.zeros(1, 1, 1, size, size, device=device)
        with pytest.raises((ValueError, RuntimeError), match=TOO_LARGE):
            ops.GatedDeltaLayer(size, 1, 1, size, size, device=device)
