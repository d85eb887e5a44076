"""What each release stored still opens. The files in tests/stored are never rewritten."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from deltakern.cli import main
from deltakern.cli.bench import results
from deltakern.torch import GatedDeltaLayer
from oracles import assert_close

RELEASES = sorted((Path(__file__).parents[1] / "stored").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_holds(loaded, stored):
    """`loaded` may have further keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(loaded[key], value)
    elif isinstance(stored, list):
        for pair in zip(loaded, stored, strict=True):
            assert_holds(*pair)
    else:
        assert loaded == stored


def test_a_benchmark_opens_whole_and_is_reported(release, capsys):
    """The file is a sample of the format, from a busy machine: its times mean nothing."""
    path = release / "bench.json"
    stored = json.loads(path.read_text())
    del stored["format"]
    assert_holds(dataclasses.asdict(results.load(path)), stored)
    assert main(["bench", "--from", str(path)]) == 0
    report = capsys.readouterr().out
    assert all(row["name"] in report for row in stored["rows"])


@pytest.mark.parametrize("options", [{}, {"state_layout": "vk", "journal_length": 4}])
def test_a_layer_goes_on_from_its_state(release, options, device):
    """Two `state_dict`s, and the y that the float64 reference gave for the next tokens x."""
    layer = GatedDeltaLayer(32, 1, 2, 4, 16, quantization={"in_proj_z": (4, 32)}, device=device)
    layer.load_state_dict(load_file(release / "layer.safetensors"))
    state = layer.make_state(2, **options)
    state.load_state_dict(load_file(release / "state.safetensors"))
    tokens = load_file(release / "tokens.safetensors", device)
    with torch.no_grad():
        assert_close(layer(tokens["x"], state), tokens["y"])
    assert state.offset == 5 + 3
