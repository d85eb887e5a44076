import gc

import pytest
import torch

import deltakern

# The frameworks hold a million objects, and each full collection visits them all.
gc.set_threshold(50_000, 20, 20)


def pytest_collection_finish():
    gc.freeze()


def _why_no_cuda():
    backend = deltakern.status().backends["cuda"]
    if not backend.available:
        return f"deltakern's CUDA back end is unavailable: {backend.reason}"
    return None if torch.cuda.is_available() else "torch sees no CUDA device"


@pytest.fixture
def cuda():
    if reason := _why_no_cuda():
        pytest.skip(reason)
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(params=[torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def float_dtype(request, device):
    if device == "cuda" and request.param == torch.float64:
        pytest.skip("float64 runs on the host only")
    return request.param


@pytest.fixture(autouse=True)
def _seed_and_forget_fallbacks():
    torch.manual_seed(0)
    deltakern.reset_fallbacks()


@pytest.fixture
def launches():
    """A function that gives an op's launches by kernel name since the test began."""
    deltakern.reset_counters()
    with deltakern.set_profiling(True):
        yield lambda op: {k.name: k.launches for k in deltakern.kernels(op) if k.launches}


@pytest.fixture
def compile_whole(device):
    """Compiles a function into one graph that must serve every length."""
    # On the CPU, inductor would spend a minute in the C++ compiler.
    backend = "inductor" if device == "cuda" else "aot_eager"
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield lambda function: torch.compile(
            function, fullgraph=True, dynamic=True, backend=backend
        )


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from ranks import Ranks

    processes = Ranks(tmp_path_factory)
    yield processes
    processes.stop()


@pytest.fixture(params=["cpu", "cuda"])
def jax_device(request):
    import jax_cases

    device = jax_cases.find_device(request.param)
    with jax_cases.jax.default_device(device):
        yield device


@pytest.fixture(params=[None, "plain"], ids=["ffi", "plain"])
def form(request, jax_device):
    """The `kernel` for each form of a JAX function, on each device."""
    return request.param


@pytest.fixture
def thorough(form, jax_device):
    """False where a gradient would take CI seconds to compile, for tests that others overlap."""
    return form is None or jax_device.platform != "cpu"


@pytest.fixture(scope="session")
def _downloads(tmp_path_factory):
    import tiny_models
    from deltakern.cli.generate.demo import byte_tokenizer

    folder = tmp_path_factory.mktemp("downloads")
    model = tiny_models.build("qwen3_5", "cpu", torch.bfloat16, vocab_size=256, hidden_size=1024)
    model.save_pretrained(folder / "Qwen3.5-0.8B")
    byte_tokenizer().save_pretrained(folder / "Qwen3.5-0.8B")
    return folder


@pytest.fixture
def readers_folder(_downloads, tmp_path, monkeypatch):
    """Moves to a folder where a seeded model of the same width stands in for the docs' own."""
    (tmp_path / "Qwen").symlink_to(_downloads)
    (tmp_path / "Qwen3.5-0.8B").symlink_to(_downloads / "Qwen3.5-0.8B")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
