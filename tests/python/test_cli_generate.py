"""`deltakern generate`, on the demo and on tiny checkpoints saved to folders."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from deltakern.cli import main
from deltakern.cli.generate import demo, loading
from deltakern.cli.generate.decoding import Generation, describe_difference

TEXT = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
TEMPLATE = "<{{ messages[0].content }}>{% if add_generation_prompt %}?{% endif %}"


def build(layout):
    torch.manual_seed(0)
    if layout == "text":
        return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**TEXT))
    if layout == "gpt2":
        config = transformers.GPT2Config(vocab_size=256, n_embd=8, n_layer=1, n_head=1)
        return transformers.GPT2LMHeadModel(config)
    # As Qwen3.5-0.8B is published: one tensor serves as both embedding and output layer.
    config = transformers.Qwen3_5Config(
        text_config={**TEXT, "tie_word_embeddings": True},
        vision_config={**VISION, "out_hidden_size": 32},
        tie_word_embeddings=True,
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


def save(layout, folder):
    with loading.gpu_libraries_hidden(True):
        model = build(layout).eval()
    tokenizer = demo.byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def generate(capsys, *arguments):
    capsys.readouterr()
    status = main(["generate", "--device", "cpu", "--max-new-tokens", "4", *map(str, arguments)])
    return status, *capsys.readouterr()


def logit_difference(out):
    return float(re.search(r"Logits differ by (\S+) in relative norm", out)[1])


@pytest.mark.parametrize("layout", ["text", "multimodal"])
def test_a_saved_checkpoint_gives_the_text_of_the_original_model(tmp_path, capsys, layout):
    model, tokenizer = save(layout, tmp_path)
    prompt = torch.tensor([tokenizer.encode("<Hello>?")])
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, 8:]
    status, out, _ = generate(capsys, tmp_path, "Hello", "--compare")
    assert status == 0
    assert f"\n\n{tokenizer.decode(expected)}\n\n" in out
    assert "Prefill, 8 tokens" in out
    assert "Greedy tokens: all 4 agree" in out
    assert logit_difference(out) < 1e-5
    # One layer, four steps.
    assert sum(map(int, re.findall(r"^mixer +\S+ +(\d+)$", out, re.MULTILINE))) == 4

    loaded, _ = loading.load(str(tmp_path), torch.float32)
    torch.testing.assert_close(loaded(prompt).logits, model(prompt).logits)


def test_prompt_options(tmp_path, capsys):
    save("text", tmp_path)
    assert "Prefill, 5 tokens" in generate(capsys, tmp_path, "Hello", "--raw")[1]
    assert "Prefill, 99 tokens" in generate(capsys, tmp_path, "--prompt-tokens", 99)[1]
    assert "Decode" not in generate(capsys, tmp_path, "Hi", "--max-new-tokens", 1, "--compare")[1]
    assert "the model takes 128" in generate(capsys, tmp_path, "--prompt-tokens", 125)[2]
    assert "the prompt has no tokens" in generate(capsys, tmp_path, "", "--raw")[2]


def test_a_tokenizer_that_outgrows_the_model(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(TEXT, "vocab_size", 20)
    save("text", tmp_path)
    status, _, err = generate(capsys, tmp_path, "Hello")
    assert status == 2
    assert "the model has 20" in err


def test_a_model_with_no_layer_of_ours_says_so(tmp_path, capsys):
    save("gpt2", tmp_path)
    status, out, _ = generate(capsys, tmp_path, "Hello")
    assert status == 0
    assert "No kernel of deltakern ran" in out


def test_a_damaged_checkpoint_is_a_one_line_error(tmp_path, capsys):
    save("text", tmp_path)
    file = tmp_path / "model.safetensors"
    weights = {name: x.clone() for name, x in load_file(file).items() if "A_log" not in name}
    save_file(weights, file)
    status, _, err = generate(capsys, tmp_path, "Hello")
    assert (status, err.count("\n")) == (2, 1)
    assert "A_log" in err

    file.write_bytes(b"cut short")
    status, _, err = generate(capsys, tmp_path, "Hello")
    assert (status, err.count("\n")) == (2, 1)
    assert "cannot load" in err


def test_the_demo_is_seeded_and_says_that_it_is_random(capsys):
    arguments = ("--demo", "Hello", "--compare")
    status, out, _ = generate(capsys, *arguments)
    assert status == 0
    assert "RANDOM" in out
    assert "unpatched (torch code)" in out or torch.cuda.is_available()
    assert "Greedy tokens: all 4 agree" in out
    assert 0 < logit_difference(out) < 1e-5
    text = out.split("\n\n")[1]
    assert re.fullmatch("[a-z ]{4}", text)
    assert generate(capsys, *arguments)[1].split("\n\n")[1] == text


def test_the_byte_tokenizer_round_trips():
    tokenizer, text = demo.byte_tokenizer(), "Δ rule,\n状态 "
    assert len(tokenizer.encode(text)) == len(text.encode())
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_logits_are_compared_only_up_to_the_first_different_token():
    same, far = torch.ones(1, 4), torch.full((1, 4), 100.0)
    ours = Generation([1, 2, 3], (same, same + 0.5, far), 1.0, 1.0)
    theirs = Generation([1, 9, 3], (same, same, same), 1.0, 1.0)
    text = describe_difference(ours, theirs)
    assert "at most 5.0e-01, over 2 steps" in text
    assert "the first 1 agree" in text
