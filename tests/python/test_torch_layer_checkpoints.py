"""The layer against transformers' own, and loaded from what transformers and MLX save."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_models
from deltakern.torch import GatedDeltaLayer
from oracles import assert_close, error, random
from projections import BITS, quantized

PREFIX = "model.layers.0.linear_attn."
PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")


def saved(directory, device="cpu", dtype=torch.float32, **options):
    """Saves a model, and returns its linear layer."""
    model = tiny_models.build("qwen3_5", device, dtype, rms_norm_eps=1e-3)
    model.save_pretrained(directory, **options)
    return model.model.layers[0].linear_attn


def configure(directory, **entries):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_outputs_and_gradients_equal_those_of_transformers(device, tmp_path, shard_size):
    theirs = saved(tmp_path, device, max_shard_size=shard_size).requires_grad_()
    assert (tmp_path / "model.safetensors").exists() == (shard_size == "1GB")
    ours = GatedDeltaLayer.load(tmp_path, 0, device=device)
    x, incoming = random(device, 2, 19, 64).requires_grad_(), random(device, 2, 19, 64)
    with torch.enable_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        results = []
        for layer in (ours, theirs):
            y, sources = layer(x), {"x": x, **dict(layer.named_parameters())}
            gradients = torch.autograd.grad(y, list(sources.values()), incoming)
            results.append((y, dict(zip(sources, gradients, strict=True))))
    (y, found), (expected, gradients) = results
    assert_close(y, expected)
    assert found.keys() == gradients.keys()
    for name, gradient in gradients.items():
        assert error(found[name], gradient) <= 1e-4, name

    state = ours.make_state(2)
    with torch.inference_mode():
        assert_close(torch.cat([ours(part, state) for part in x.split(9, dim=1)], dim=1), expected)


def test_state_dicts_are_those_of_transformers(tmp_path):
    theirs = saved(tmp_path, dtype=torch.bfloat16).state_dict()
    loaded = GatedDeltaLayer.load(tmp_path, 0)
    torch.testing.assert_close(loaded.state_dict(), theirs, rtol=0, atol=0)
    made = GatedDeltaLayer(64, 2, 4, 64, 64, dtype=torch.bfloat16)
    made.load_state_dict(theirs)
    save_file(made.state_dict(), tmp_path / "layer.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "layer.safetensors"), theirs, rtol=0, atol=0)
    widened = GatedDeltaLayer.load(tmp_path, 0, dtype=torch.float32)
    assert {x.dtype for x in widened.parameters()} == {torch.float32}


def check_quantized(device, directory, formats, quantize):
    """`quantize(weight, bits, group_size)` gives the three tensors and their matrix."""
    theirs = saved(directory)
    tensors = load_file(directory / "model.safetensors")
    tensors[PREFIX + "conv1d.weight"] = tensors[PREFIX + "conv1d.weight"].mT.contiguous()
    settings = {}
    for name, (bits, group_size) in formats.items():
        weight = getattr(theirs, name).weight
        packed, matrix = quantize(weight.detach(), bits, group_size)
        weight.data = matrix.float()
        for field, tensor in zip(("weight", "scales", "biases"), packed, strict=True):
            tensors[f"{PREFIX}{name}.{field}"] = tensor
        settings[PREFIX + name] = {"bits": bits, "group_size": group_size}
    save_file(tensors, directory / "model.safetensors")
    configure(directory, quantization={"bits": 4, "group_size": 64, **settings})
    x = random("cpu", 2, 13, 64)
    assert_close(GatedDeltaLayer.load(directory, 0, device=device)(x.to(device)), theirs(x))


def test_each_projection_has_its_own_format(device, tmp_path):
    def draw(weight, bits, group_size):
        (words, scales, biases), matrix = quantized(
            "cpu", *weight.shape, bits, group_size, torch.float32
        )
        return (words, scales / 2, biases / 2), matrix / 2

    formats = {"in_proj_qkv": (3, 32), "in_proj_z": (3, 32), "out_proj": (6, 128)}
    check_quantized(device, tmp_path, formats, draw)


@pytest.mark.parametrize("bits", BITS)
def test_weights_that_mlx_quantized(device, tmp_path, bits):
    mx = pytest.importorskip("mlx.core", reason="MLX is not installed")

    def quantize(weight, bits, group_size):
        options = {"bits": bits, "group_size": group_size}
        packed = mx.quantize(mx.array(weight.numpy()), **options)
        *packed, matrix = (
            torch.from_numpy(np.array(x)) for x in (*packed, mx.dequantize(*packed, **options))
        )
        return packed, matrix

    check_quantized(device, tmp_path, dict.fromkeys(PROJECTIONS, (bits, 64)), quantize)


def test_a_bad_checkpoint_names_the_tensor(tmp_path):
    saved(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items() if name.startswith(PREFIX)}

    def refused(text, exception=ValueError, index=0):
        with pytest.raises(exception, match=text):
            GatedDeltaLayer.load(tmp_path, index)

    refused(r"layers\.1\.linear_attn", index=1)
    save_file({**tensors, PREFIX + "A_log": torch.zeros(5)}, path)
    refused(PREFIX + "A_log: expected shape")
    save_file({**tensors, PREFIX + "dt_bias": torch.zeros(4, dtype=torch.int32)}, path)
    refused(PREFIX + "dt_bias: expected", TypeError)
    save_file({name: x for name, x in tensors.items() if "norm" not in name}, path)
    refused(PREFIX + "norm.weight: expected it in")
    save_file(tensors, path)
    configure(tmp_path, hidden_size=32)
    refused(PREFIX + "in_proj_qkv.weight: expected")
    configure(tmp_path, hidden_size=64)
    path.write_bytes(path.read_bytes()[:-1])
    refused(PREFIX + "out_proj.weight: .* truncated")
    with pytest.raises(ValueError, match="null byte"):
        GatedDeltaLayer.load(f"{tmp_path}\0", 0)
