"""Every public name is as it was released. pins.py says how to add one."""

import ast
import importlib
import inspect
import re

import pytest
import torch

import deltakern
import native_api
import pins
import python_api
from deltakern.numpy import arguments
from pins import ROOT

MODULES = list(python_api.public_modules())


def find(pattern, *globs):
    files = (path for each in globs for path in ROOT.glob(each))
    return sorted({name for path in files for name in re.findall(pattern, path.read_text())})


def load(module):
    for extra in {"jax", "transformers"} & set(module.split(".")):
        pytest.importorskip(extra)
    return importlib.import_module(module)


@pytest.fixture(scope="module")
def c_headers(tmp_path_factory):
    return native_api.CHeaders(tmp_path_factory.mktemp("headers"))


def test_c(c_headers):
    """tests/package/run holds the shared library's exports to these functions."""
    pins.check("c", c_headers.listing())


def test_c_structs_have_no_padding(c_headers):
    """A new field in an old struct's padding would hold whatever an old program left there."""
    for name, fields in c_headers.structs.items():
        used = sum(c_headers.value[f"sizeof({name}::{field})"] for field in fields)
        assert used == c_headers.value[f"sizeof({name})"], name


def test_cpp():
    pins.check("cpp", native_api.cpp_listing())


def test_rust():
    pins.check("rust", native_api.rust_listing())


@pytest.mark.parametrize("part", ["python", "jax", "transformers"])
def test_python(part):
    listing = {}
    for module in MODULES:
        if next(iter({"jax", "transformers"} & set(module.split("."))), "python") == part:
            listing |= python_api.module_listing(load(module).__name__)
    pins.check(part, listing)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_exports_exactly_its_public_names(name):
    module = load(name)
    public = {key for key, x in vars(module).items() if key[0] != "_" and not inspect.ismodule(x)}
    source = inspect.getsource(module)
    if "\ndef " in source:  # It also imports what its own code needs.
        imports = (node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom))
        public -= {alias.asname or alias.name for node in imports for alias in node.names}
    assert public == set(module.__all__) - {"__version__"}


def test_torch_operators():
    """A program from torch.export calls these, with their arguments by position."""
    importlib.import_module("deltakern.torch")
    schemas = [str(each) for each in torch._C._jit_get_all_schemas()]
    ours = sorted(each for each in schemas if each.startswith("deltakern::"))
    pins.check("torch_operators", dict.fromkeys(ours, ()))


def test_ops_and_kernels():
    """The names that `run`, `register_kernel` and `kernel=` take."""
    kernels = deltakern.kernels()
    listing = {
        f"op {op}": [f"{name}={default!r}" for name, default in arguments(op).items()]
        for op in dict.fromkeys(kernel.op for kernel in kernels)
    }
    for kernel in kernels:
        if kernel.backend != "cuda":
            name = re.sub(r"avx512|avx2|neon|lanes16|baseline", "<isa>", kernel.name)
            listing.setdefault(f"kernels of {kernel.op}", {})[name] = None
    # From the source, as a build may lack them. The summary has the rule's.
    in_source = {
        folder.name: find(r'"(cuda_\w+)"', f"src/ops/{folder.name}/**/*.*")
        for folder in sorted(ROOT.glob("src/ops/*"))
    }
    built = {kernel.name for kernel in kernels if kernel.backend == "cuda"}
    assert built <= {name for names in in_source.values() for name in names}
    listing |= {f"CUDA kernels in {op}": names for op, names in in_source.items() if names}
    pins.check("ops", listing)


def test_commands_and_settings():
    options = find(r"(?:option|set)\((DELTAKERN_\w+)", "CMakeLists.txt", "cmake/*.cmake")
    for_developers = re.compile("COMBINE|EMULATED|FUZZ|HOPPER|LANES16|OPTIMIZATION|TEST")
    sources = ("src/**/*.cpp", "src/**/*.h", "bindings/common/*.cpp", "python/**/*.py")
    extras = find(r"(?s)optional-dependencies](.*?)\n\[", "pyproject.toml")[0]
    settings = {
        "environment variables": find(r'"(DELTAKERN_\w+)"', *sources),
        "CMake options": [name for name in options if not for_developers.search(name)],
        "extras": re.findall(r"(?m)^(\w+) = ", extras),
    }
    pins.check("commands", python_api.command_listing() | settings)


def test_a_list_takes_additions_only(tmp_path, monkeypatch):
    monkeypatch.delenv("DELTAKERN_PIN", raising=False)
    path = tmp_path / "list.txt"
    path.write_text("f(x)\n  y=1\n")
    with pytest.raises(AssertionError, match=r"not in list.txt.*\n  f\(x\) -> z=2$"):
        pins.check("list", {"f(x)": ["y=1", "z=2"]}, tmp_path)
    monkeypatch.setenv("DELTAKERN_PIN", "1")
    with pytest.raises(AssertionError, match=r"no longer hold.*\n  f\(x\) -> y=1$"):
        pins.check("list", {"f(x)": ["y=2"], "g(x)": ["y=1"]}, tmp_path)
    pins.check("list", {"f(x)": ["y=1", "z=2"]}, tmp_path)
    assert path.read_text() == "f(x)\n  y=1\n  z=2\n"
