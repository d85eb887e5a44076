"""Takes and compares the gradients of functions whose arguments come as a dict."""

import torch

from oracles import assert_close, error

LIMITS = {torch.float64: 1e-12, torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 4e-3}


def floating(arguments):
    return [n for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]


def with_leaves(arguments, *to):
    """Each floating tensor becomes a leaf that requires grad, after `.to(*to)`."""
    moved = {
        name: arguments[name].to(*to) if to else arguments[name] for name in floating(arguments)
    }
    return arguments | {name: tensor.detach().requires_grad_() for name, tensor in moved.items()}


def as_tuple(results):
    return (results,) if torch.is_tensor(results) else tuple(results)


def weights(result, seed):
    """The same for any dtype and device, and exact in each."""
    values = torch.randn(result.shape, generator=torch.Generator().manual_seed(seed))
    return ((32 * values).round().clamp(-127, 127) / 32).to(result.device, result.dtype)


def gradients(function, arguments, *to, used=None):
    """By name, those of a weighted sum of the `used` results."""
    arguments = with_leaves(arguments, *to)
    results = as_tuple(function(**arguments))
    used = used or [index for index, result in enumerate(results) if result is not None]
    torch.autograd.backward([results[i] for i in used], [weights(results[i], i) for i in used])
    return {name: arguments[name].grad for name in floating(arguments)}


def assert_gradients(function, oracle, arguments, dtype=torch.float32, used=None):
    found = gradients(function, arguments, used=used)
    for name, expected in gradients(oracle, arguments, "cpu", torch.float64, used=used).items():
        if expected is None:
            assert found[name] is None or not found[name].any(), name
        else:
            assert error(found[name], expected) <= LIMITS[dtype], name


def assert_like_oracle(function, oracle, arguments):
    """In the results and in the gradients."""
    expected = as_tuple(oracle(**with_leaves(arguments, "cpu", torch.float64)))
    for found, right in zip(as_tuple(function(**arguments)), expected, strict=True):
        assert_close(found, right)
    assert_gradients(function, oracle, arguments)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def gradcheck(function, arguments):
    arguments = with_leaves(arguments, torch.float64)
    names = floating(arguments)

    def positional(*tensors):
        results = as_tuple(function(**arguments | dict(zip(names, tensors, strict=True))))
        return tuple(result for result in results if result is not None)

    assert torch.autograd.gradcheck(positional, [arguments[name] for name in names])
