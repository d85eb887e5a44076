import runpy
from pathlib import Path

import pytest

import tiny_models
from deltakern.cli.generate.demo import byte_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("checkpoint", [False, True])
def test_finetune_learns_the_same_either_way(device, checkpoint, tmp_path, launches):
    arguments = ["--steps", "8", "--batch", "2", "--length", "70", "--device", device]
    if checkpoint:
        tiny_models.build("qwen3_5", "cpu", vocab_size=256).save_pretrained(tmp_path)
        byte_tokenizer().save_pretrained(tmp_path)
        arguments += ["--model", str(tmp_path)]
    main = runpy.run_path(str(EXAMPLES / "finetune.py"))["main"]
    unpatched, patched = main([*arguments, "--plot", str(tmp_path / "loss.png")])
    assert patched == pytest.approx(unpatched, abs=1e-3)
    assert patched[-1] < patched[0] - 0.3
    assert sum(launches("delta_rule_backward").values()) == (8 if checkpoint else 24)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("dragon", ["linear_attention_backward"]),
        ("hybrid", ["delta_rule_backward", "block_topk", "superposition_backward"]),
    ],
)
def test_a_model_learns_and_decodes_as_it_prefills(device, name, ops, monkeypatch, launches):
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
    arguments = ["--steps", "10", "--batch", "2", "--length", "40", "--device", device]
    losses, difference = main(arguments)
    assert losses[-1] < losses[0] - 1
    assert difference < 1e-4
    assert all(launches(op) for op in ops)
