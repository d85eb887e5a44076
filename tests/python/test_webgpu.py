"""The WebGPU back end from Python, on the adapter that DELTAKERN_WEBGPU_ADAPTER names."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import deltakern
import tiny_models
from deltakern import torch as ops
from deltakern import webgpu

pytestmark = pytest.mark.skipif(
    not os.environ.get("DELTAKERN_WEBGPU_ADAPTER"),
    reason="DELTAKERN_WEBGPU_ADAPTER names no adapter to test",
)
LIST = "import deltakern; deltakern.use_backend('webgpu'); print(deltakern.status().backends)"


def output_of(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def rule_inputs(tokens):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, tokens, 2, 8)
    g, beta = torch.rand(2, 2, tokens, 2)
    return {"q": q, "k": k, "v": v, "g": -g, "beta": beta}


def reference(inputs):
    with deltakern.use_backend("reference"):
        return ops.delta_rule(**inputs, normalize_qk=True)[0]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int64"])
def test_views_read_what_numpy_reads(dtype):
    host = np.arange(105).reshape(3, 5, 7)
    array = webgpu.array(host, dtype)
    array[1, 2].assign(array[0, 1])
    host[1, 2] = host[0, 1]
    for index in (slice(None), (1, slice(None, None, -2)), (2, 4, 6), slice(0, 0)):
        np.testing.assert_array_equal(array[index].numpy(), host[index])
    np.testing.assert_array_equal(array.transpose(2, 0, 1).numpy(), host.transpose(2, 0, 1))


def test_bad_arguments_are_refused():
    array = webgpu.zeros((2, 3))
    with pytest.raises(TypeError, match="got 'float64'"):
        webgpu.array(np.zeros(3))
    with pytest.raises(ValueError, match="expected a dense array"):
        array[:, 1].assign([1, 2])
    with pytest.raises(TypeError, match=r"z: expected a webgpu\.Array"):
        webgpu.run("gated_norm", x=array, z=np.zeros((2, 3)), out=array)
    with pytest.raises(TypeError, match="got 'colour'"):
        webgpu.run("gated_norm", colour=1)
    with pytest.raises(ValueError, match="got 'no such card'"):
        webgpu.use_adapter("no such card")


def test_a_decode_loop_stays_on_the_adapter_and_submits_once():
    inputs = rule_inputs(5)
    arrays = {name: webgpu.array(x.numpy()) for name, x in inputs.items()}
    arrays["out"] = webgpu.zeros(arrays["v"].shape)
    state = webgpu.zeros((2, 2, 8, 8))
    before = webgpu.adapters()[webgpu.adapter()].submissions
    for t in range(5):
        step = {name: x[:, t : t + 1] for name, x in arrays.items()}
        webgpu.run("delta_rule", **step, initial_state=state, final_state=state, normalize_qk=True)
    np.testing.assert_allclose(arrays["out"].numpy(), reference(inputs), atol=1e-5)
    assert webgpu.adapters()[webgpu.adapter()].submissions == before + 1


def test_new_lengths_build_no_new_pipelines():
    x, weight = torch.randn(1, 100, 3, 8), torch.randn(24, 4)

    def pipelines_after(lengths):
        with deltakern.use_backend("webgpu"):
            for length in lengths:
                part, gate = x[:, :length], x[:, :length, :1, 0]
                ops.delta_rule(part, part, part)
                ops.linear_attention(part, None, part)
                ops.causal_conv1d(part.flatten(2), weight)
                inputs = (part.flatten(2), part[:, :, :1], gate, gate, weight, None, None, None)
                ops.gated_delta_mixer(*inputs, key_heads=1)
        return webgpu.adapters()[webgpu.adapter()].pipelines

    # Short calls, and lengths that are multiples of 4, have builds of their own.
    assert pipelines_after([1, 2, 3, 4, 99, 100]) == pipelines_after(range(5, 99, 3))


def test_host_tensors_run_there_and_a_missing_gradient_declines():
    inputs = rule_inputs(5)
    expected = reference(inputs)
    inputs["q"] = inputs["q"].clone().requires_grad_()
    before = webgpu.adapters()[webgpu.adapter()].dispatches
    with deltakern.use_backend("webgpu"):
        out = ops.delta_rule(**inputs, normalize_qk=True)[0]
        with pytest.raises(deltakern.UnsupportedError, match="no kernel of this op runs on webgpu"):
            out.sum().backward()
    assert webgpu.adapters()[webgpu.adapter()].dispatches > before
    torch.testing.assert_close(out.detach(), expected, atol=1e-5, rtol=0)


def test_a_layer_decodes_as_transformers_does(tmp_path):
    model = tiny_models.build("qwen3_5", "cpu", torch.float32)
    model.save_pretrained(tmp_path)
    x = torch.randn(2, 4, 64)
    with torch.no_grad():
        expected = model.model.layers[0].linear_attn(x).numpy()
    layer = webgpu.GatedDeltaLayer.load(tmp_path, 0)
    state = layer.make_state(2)
    prompt = layer(webgpu.array(x[:, :3].numpy()), state).numpy()
    snapshot = state.copy()
    state.reset()
    state.restore(snapshot)
    step = layer(webgpu.array(x[:, 3:].numpy()), state).numpy()
    assert state.offset == 4
    difference = np.concatenate([prompt, step], axis=1) - expected
    assert np.linalg.norm(difference) <= 1e-5 * np.linalg.norm(expected)


def test_auto_never_picks_a_software_adapter():
    if webgpu.adapters()[0].kind == "software":
        with pytest.raises(RuntimeError, match="never picks a software adapter"):
            webgpu.use_adapter("auto")
    else:
        with webgpu.use_adapter("auto"):
            assert webgpu.adapter() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's loaders")
class TestStart:
    def test_status_loads_nothing(self):
        code = "import deltakern; print(deltakern.status(), open('/proc/self/maps').read())"
        output = output_of(code)
        assert "not started" in output
        assert "libwgpu" not in output
        assert "libvulkan" not in output

    def test_a_missing_library(self, tmp_path):
        path = str(tmp_path / "absent.so")
        assert "cannot load wgpu-native" in output_of(LIST, DELTAKERN_WGPU_LIBRARY=path)

    @pytest.mark.parametrize(("major", "reason"), [(22, "is version 22"), (29, "has no wgpu")])
    def test_a_mismatched_library(self, tmp_path, major, reason):
        source, path = tmp_path / "other.c", str(tmp_path / "other.so")
        source.write_text(f"unsigned wgpuGetVersion(void) {{ return {major} << 24; }}")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
        assert reason in output_of(LIST, DELTAKERN_WGPU_LIBRARY=path)

    def test_no_adapter(self, tmp_path):
        path = str(tmp_path / "absent.json")
        assert "no adapter was found" in output_of(LIST, VK_DRIVER_FILES=path)

    def test_a_forked_child_is_refused(self):
        code = f"{LIST}\nimport os\nif os.fork(): os.wait()\nelse: print(deltakern.status())"
        assert "forked after it started" in output_of(code)

    def test_memory_runs_out_and_the_device_lives_on(self):
        if webgpu.adapters()[webgpu.adapter()].kind != "software":
            pytest.skip("only a software adapter's memory can be limited")
        code = """
import resource
from deltakern import webgpu
kept = webgpu.array([1, 2, 3])
kept.numpy()
used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29),) * 2)
try:
    webgpu.zeros([1 << 28])
except MemoryError as error:
    print(error, kept.numpy())
"""
        output = output_of(code)
        assert "is out of memory" in output
        assert "[1 2 3]" in output
