import numpy as np
import pytest
import torch

import deltakern
import oracles
from deltakern.torch import affine_matmul
from projections import BITS, quantized


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", BITS)
def test_quantized(device, bits, dtype):
    weights, matrix = quantized(device, 72, 384, bits, 32, dtype)
    for leading in [(), (3,), (2, 20), (2, 0)]:
        x = oracles.random(device, *leading, 384, dtype=dtype)
        y = affine_matmul(x, *weights, bits=bits, group_size=32)
        assert (y.shape, y.dtype) == ((*leading, 72), dtype)
        if y.numel():
            oracles.assert_close(y, oracles.wide(x) @ matrix.T)


def test_dense_into_a_wider_slice(device):
    x = oracles.random(device, 2, 3, 64, dtype=torch.bfloat16)
    weight = oracles.random(device, 40, 64, dtype=torch.bfloat16)
    whole = torch.zeros(2, 3, 50, device=device)
    out = whole[..., :40]
    assert affine_matmul(x, weight, out=out) is out
    oracles.assert_close(out, oracles.wide(x) @ oracles.wide(weight).T)
    assert not whole[..., 40:].any()


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", BITS)
def test_the_format_is_that_of_mlx(device, bits, group_size):
    mx = pytest.importorskip("mlx.core", reason="MLX is not installed")
    options = {"bits": bits, "group_size": group_size}
    original, x = torch.randn(48, 256), torch.randn(5, 256)
    packed = mx.quantize(mx.array(original.numpy()), **options)
    weights = [torch.from_numpy(np.array(array)).to(device) for array in packed]

    matrix = torch.from_numpy(np.array(mx.dequantize(*packed, **options)))
    identity = torch.eye(256, device=device)
    oracles.assert_close(affine_matmul(identity, *weights, **options), matrix.double().T)
    product = np.array(mx.quantized_matmul(mx.array(x.numpy()), *packed, **options))
    y = affine_matmul(x.to(device), *weights, **options)
    oracles.assert_close(y, torch.from_numpy(product).double())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x: expected a tensor"),
        ({"x": torch.ones(())}, ValueError, r"x: expected shape \[M, K\]"),
        ({"x": torch.ones(2, 3, 96)}, ValueError, "x: expected K to be a multiple of group_size"),
        ({"weight": None}, ValueError, "weight: expected a tensor"),
        ({"weight": torch.ones(8, 16)}, TypeError, "weight: expected a dtype among int32, uint32"),
        ({"weight": torch.ones(16, dtype=torch.int32)}, ValueError, "weight: expected shape"),
        ({"biases": None}, ValueError, "biases: expected a tensor"),
        ({"scales": None}, ValueError, "biases: expected none without bits"),
        ({"bits": 8}, ValueError, "weight: expected shape"),
        ({"bits": 4 + (1 << 32)}, ValueError, "bits: expected 2, 3, 4, 5, 6 or 8"),
        ({"bits": 4.0}, TypeError, "bits: expected an integer"),
        ({"group_size": 32}, ValueError, "scales: expected shape"),
        ({"out": torch.ones(3, 2, 8)}, ValueError, "out: expected the leading axes of x"),
        ({"out": torch.ones(2, 3, 9)}, ValueError, "out: expected shape"),
        ({"out": torch.ones(2, 4, 8)[:, :3]}, ValueError, "out: expected leading axes that merge"),
    ],
)
def test_bad_input(change, error, message):
    (weight, scales, biases), _ = quantized("cpu", 8, 128)
    arguments = {"x": torch.ones(2, 3, 128), "weight": weight, "scales": scales, "biases": biases}
    with pytest.raises(error, match=f"^affine_matmul: {message}"):
        affine_matmul(**arguments | change)


def test_backward_is_refused():
    y = affine_matmul(torch.ones(2, 4, requires_grad=True), torch.ones(3, 4))
    with pytest.raises(NotImplementedError, match="affine_matmul: this op has no gradient"):
        y.sum().backward()


def test_compiles_whole(device, compile_whole):
    weights, _ = quantized(device, 24, 128)
    compiled = compile_whole(lambda x: affine_matmul(x, *weights))
    for tokens in (3, 21):
        x = oracles.random(device, 2, tokens, 128, dtype=torch.bfloat16)
        assert torch.equal(compiled(x), affine_matmul(x, *weights))


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_captured_chain_reads_each_result_only_once_it_is_written(cuda, tokens, constant):
    layers = [quantized(cuda, 1024, 1024)[0] for _ in range(4)]
    x = oracles.random(cuda, tokens, 1024, dtype=torch.bfloat16)

    assert deltakern.explain(affine_matmul, x, *layers[0]).kernel.endswith(
        "gemv" if tokens == 1 else "gemm"
    )

    def chain(between):
        y = x
        for weights in layers * 3:
            y = affine_matmul(y, *weights, constant_weights=constant)
            between()
        return y

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(y, chain(torch.cuda.synchronize))


def test_weights_may_come_from_the_kernel_before(cuda):
    x = oracles.random(cuda, 2, 512, dtype=torch.bfloat16)
    first = oracles.random(cuda, 16, 4096, dtype=torch.bfloat16)
    second = oracles.random(cuda, 512, 4096, dtype=torch.bfloat16)
    weight = torch.zeros(16, 512, dtype=torch.bfloat16, device=cuda)
    affine_matmul(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = affine_matmul(x, affine_matmul(first, second, out=weight))
    graph.replay()
    oracles.assert_close(y, oracles.wide(x) @ oracles.wide(weight).T)
