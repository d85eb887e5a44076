"""`run`, which NumPy and WebGPU share, takes no argument that it would ignore."""

import numpy as np
import pytest

import mixers
from deltakern.numpy import run
from deltakern.torch import gated_delta_mixer


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("gated_norm", "sum_dtype"),
        ("gated_norm_backward", "sum_dtype"),
        ("mixer_commit", "state"),
        ("block_centroids_backward", "grad_final_state"),
        ("block_topk", "top_k"),
    ],
)
def test_what_only_torch_and_jax_use_is_refused(op, name):
    with pytest.raises(TypeError, match=f"^{op}: expected an argument among .*, got '{name}'$"):
        run(op, **{name: np.zeros(1)})


def test_a_commit_takes_only_the_pools():
    inputs, weights = mixers.tokens("cpu", 1, 3), mixers.weights("cpu")
    state = mixers.new_state("cpu", 1, journal_length=4)
    gated_delta_mixer(*inputs, *weights, key_heads=mixers.KEY_HEADS, state=state)
    pools = {name: getattr(state, name).numpy() for name in ("recurrent", "history", "journal")}
    run("mixer_commit", **pools)
    state.journal = None
    mixers.assert_holds(state, 0, inputs, weights)
