"""What a user sees whose framework is missing or too old."""

import importlib
import importlib.metadata
import re
import sys
from pathlib import Path

import pytest

from deltakern import _extras

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def import_again(monkeypatch, name):
    monkeypatch.delitem(sys.modules, name, raising=False)
    importlib.import_module(name)


@pytest.mark.parametrize(
    ("part", "missing", "extra"),
    [
        ("torch", "torch", "torch"),
        ("compat", "torch", "torch"),
        ("distributed", "torch", "torch"),
        ("transformers", "transformers", "transformers"),
        ("jax", "jax", "jax"),
        ("numpy", "numpy", "numpy"),
        ("webgpu", "numpy", "webgpu"),
    ],
)
def test_a_missing_package_names_its_extra(part, missing, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        import_again(monkeypatch, f"deltakern.{part}")
    assert (
        str(caught.value) == f"deltakern.{part} needs {missing}: pip install 'deltakern[{extra}]'"
    )
    assert caught.value.name == missing
    assert f"\n{extra} = [" in PYPROJECT.read_text()


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _name: "2.7.1+cu126")
    with pytest.raises(ImportError, match=r"needs torch 2\.8 or later, not 2\.7\.1\+cu126"):
        import_again(monkeypatch, "deltakern.torch")
    for version in ("2.8.0a0+git1", "2.10.0", "3.0"):
        monkeypatch.setattr(importlib.metadata, "version", lambda _name, found=version: found)
        _extras.require("this", "torch", "torch")


def test_the_oldest_versions_are_those_of_the_extras():
    declared = dict(re.findall(r'"(jax|torch)>=([\d.]+)"', PYPROJECT.read_text()))
    assert declared == _extras.OLDEST
