"""Hard packings in JAX, for the ops around the delta rule. One compiled call serves them all."""

import numpy as np
import pytest

import deltakern
from jax_cases import Random, assert_close, dk, integers, jax, to_torch

TOKENS, SEQUENCES = 200, 100


def boundaries(*ends):
    return integers(0, *ends, *[ends[-1]] * (SEQUENCES - len(ends)))


def make_case(op):
    """The inputs with a token axis, and the other arguments."""
    random = Random()
    if op == "causal_conv1d":
        return {"x": random.normal(1, TOKENS, 6)}, {"weight": random.normal(6, 4)}
    if op == "gated_delta_mixer":
        fixed = random.mixer(batch=1, tokens=TOKENS, sizes=(1, 1, 4, 4))
        return {name: fixed.pop(name) for name in ("qkv", "z", "a", "b")}, fixed
    tokens = random.rule(batch=1, tokens=TOKENS, sizes=(1, 1, 4, 4))
    del tokens["beta"]
    return tokens, {}


def first(results):
    return results[0] if isinstance(results, tuple) else results


@pytest.mark.parametrize("op", ["causal_conv1d", "linear_attention", "gated_delta_mixer"])
def test_hard_packings(form, thorough, jax_device, op):
    tokens, fixed = make_case(op)

    @jax.jit
    def run(tokens, cu_seqlens):
        """The output and the tokens' gradients, and the error flag."""
        flag = jax.new_ref(np.int32(0))

        def call(x):
            options = {"cu_seqlens": cu_seqlens, "error_flag": flag, "kernel": form}
            return first(getattr(dk, op)(**x, **fixed, **options))

        if op == "gated_delta_mixer" and not thorough:
            return [call(tokens)], flag[...]
        y, pull = jax.vjp(call, tokens)
        return jax.tree.leaves((y, pull(y))), flag[...]

    # One long sequence among short and empty ones, and then none with a token.
    for ends in (boundaries(*range(1, 90), 195), boundaries(0)):
        found, flag = run(tokens, ends)
        arguments = {name: to_torch(x) for name, x in (tokens | fixed).items()}
        with deltakern.use_backend("reference"):
            expected = getattr(deltakern.torch, op)(**arguments, cu_seqlens=to_torch(ends))
        assert flag == 0
        assert_close(found[0], first(expected))
        assert not any(np.asarray(x)[:, ends[-1] :].any() for x in found)
        for _ in range(30):
            assert all(map(np.array_equal, run(tokens, ends)[0], found))

    spoilt = {name: x.copy() for name, x in tokens.items()}
    for x in spoilt.values():
        x[:, :3] = x[:, 8:] = np.nan
    for x, clean in zip(
        *(run(each, boundaries(3, 8))[0] for each in (spoilt, tokens)), strict=True
    ):
        np.testing.assert_array_equal(np.asarray(x)[:, 3:], np.asarray(clean)[:, 3:])

    for ends in (boundaries(5, 3, 8), boundaries(4, TOKENS + 1)):
        if form is None and jax_device.platform == "cpu":
            with pytest.raises(Exception, match="cu_seqlens: expected"):
                jax.block_until_ready(run(tokens, ends))
        else:
            assert run(tokens, ends)[1] == deltakern.BAD_LENGTHS
