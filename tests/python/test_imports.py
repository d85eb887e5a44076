"""The package's imports go one way."""

import ast
import graphlib
from pathlib import Path

import pytest

import deltakern

PACKAGE = Path(deltakern.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path.name != "__main__.py"
}

# The parts, and the frameworks, that each part may import. All may import the core.
MAY_IMPORT = {
    "core": "",
    "numpy": "numpy",
    "webgpu": "numpy",
    "jax": "jax numpy",
    "torch": "torch",
    "distributed": "deltakern.torch torch",
    "compat": "deltakern.torch torch",
    "transformers": "deltakern.torch torch transformers",
    "cli": "deltakern.torch deltakern.transformers numpy torch transformers",
}


def part_of(module):
    part = [*module.split("."), ""][1]
    return part if (PACKAGE / part / "__init__.py").exists() and part else "core"


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or name == "deltakern._native" else node.module


@pytest.fixture(scope="module")
def trees():
    return {module: ast.parse(path.read_text()) for module, path in MODULES.items()}


def test_each_part_imports_only_what_lies_below_it(trees):
    for module, tree in trees.items():
        part = part_of(module)
        allowed = {"deltakern.core", f"deltakern.{part}", *MAY_IMPORT[part].split()}
        for name in imports(ast.walk(tree)):
            top = name.split(".")[0]
            if top == "deltakern":
                assert f"deltakern.{part_of(name)}" in allowed, f"{module} imports {name}"
            elif top in ("jax", "numpy", "torch", "transformers"):
                assert top in allowed, f"{module} imports {name}"


def test_loading_a_module_never_leads_back_to_it(trees):
    graph = {module: set(imports(tree.body)) & trees.keys() for module, tree in trees.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == trees.keys()
