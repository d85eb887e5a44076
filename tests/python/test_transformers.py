import pytest
import torch
import torch.nn.functional as F

import tiny_models
from deltakern.transformers import patch, unpatch
from oracles import assert_close, error, integers, random, wide
from tiny_models import CONV_ONLY, PRESENT, each_family, logits_by_part, model_file, prompt

pytestmark = pytest.mark.filterwarnings("error::deltakern.FallbackWarning")

REAL_HEADS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
FUSED = ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
FLOAT32_LIMIT = 1e-4  # On logits, between two float32 models.


@pytest.fixture(autouse=True)
def _unpatched_and_in_true_float32():
    unpatch()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    unpatch()


def left_padded(device):
    tokens = prompt(device, 2, 70)
    mask = torch.ones_like(tokens)
    mask[0, :23] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


@each_family
def test_each_family_agrees_with_its_own_code(device, family, launches):
    model, tokens, lengths = tiny_models.build(family, device), prompt(device, 2, 29), [2, 20, 1, 6]
    expected = logits_by_part(model, tokens, lengths)
    assert not launches("causal_conv")
    assert patch(family) == (family,)
    errors = list(map(error, logits_by_part(model, tokens, lengths), expected))
    assert max(errors) < FLOAT32_LIMIT, errors
    assert sum(launches("mixer").values()) == (4 if family in FUSED else 0)
    if family not in FUSED:
        assert sum(launches("causal_conv").values()) >= 4
        for op in ("delta_rule", "gated_norm"):
            assert sum(launches(op).values()) == (0 if family in CONV_ONLY else 4)


@pytest.mark.parametrize("reason", ["gradients", "hook", "gelu", "recorded past"])
def test_what_the_mixer_cannot_stand_in_for_runs_as_three_ops(device, reason, launches):
    model = tiny_models.build("qwen3_5", device, hidden_act="gelu" if reason == "gelu" else "silu")
    layer, hidden = model.model.layers[0].linear_attn, random(device, 2, 7, 64)
    if reason == "hook":
        layer.norm.register_forward_hook(lambda module, inputs, output: 2 * output)

    def run():
        cache = model_file().DynamicCache(config=model.config)
        if reason == "recorded past":
            cache.layers[0].activate_past_recording()
        with torch.set_grad_enabled(reason == "gradients"):
            return torch.cat([layer(part, cache) for part in hidden.split([6, 1], dim=1)], dim=1)

    expected = run()
    patch("qwen3_5")
    assert error(run(), expected) < FLOAT32_LIMIT
    assert (sum(launches("delta_rule").values()), launches("mixer")) == (2, {})


def test_the_mixer_leaves_the_cache_as_the_models_own_code_does(device):
    model, hidden = tiny_models.build("qwen3_5", device), random(device, 2, 9, 64)

    def run():
        cache = model_file().DynamicCache(config=model.config)
        for part in hidden.split([2, 1, 5, 1], dim=1):
            model.model.layers[0].linear_attn(part, cache)
        entry = cache.layers[0]
        count = int(getattr(entry, "cumulative_length_linear", 0))
        return count, entry.conv_states[0], entry.recurrent_states[0]

    count, *expected = run()
    patch("qwen3_5")
    found, *states = run()
    assert found == count
    assert max(map(error, states, expected)) < FLOAT32_LIMIT


@pytest.mark.parametrize("sizes", [{}, REAL_HEADS], ids=["tiny", "real heads"])
def test_qwen_in_float32(device, sizes, launches):
    model = tiny_models.build("qwen3_5", device, **sizes)
    tokens, batch = prompt(device, 1, 140), left_padded(device)

    def run():
        generated = model.generate(**batch, max_new_tokens=8, do_sample=False)
        padded = model(**batch).logits[batch["attention_mask"].bool()]
        return generated, [*logits_by_part(model, tokens, [70, 1, 1, 67, 1]), padded]

    expected_tokens, expected = run()
    patch("qwen3_5")
    generated, logits = run()
    errors = list(map(error, logits, expected))
    assert max(errors) < FLOAT32_LIMIT, errors
    assert generated.tolist() == expected_tokens.tolist()
    assert sum(launches("mixer").values()) == 8 + 1 + 5, launches("mixer")
    assert "reference" not in launches("mixer")


def test_qwen_in_bfloat16_is_as_close_to_float32_as_its_own_code(device, launches):
    model = tiny_models.build("qwen3_5", device, torch.bfloat16, **REAL_HEADS)
    tokens, batch = prompt(device, 1, 140), left_padded(device)

    def run():
        prefill, *steps, continuation = logits_by_part(model, tokens, [70, 1, 1, 1, 1, 66])
        padded = model(**batch).logits[batch["attention_mask"].bool()]
        return prefill, torch.cat(steps), continuation, padded

    theirs = run()
    patch("qwen3_5")
    ours = run()
    unpatch()
    model.float()
    errors = [(error(a, e), error(b, e)) for a, b, e in zip(ours, theirs, run(), strict=True)]
    # Both errors are mostly the rounding of the rest of the model, which differs by chance.
    assert all(patched < 1.5 * unpatched for patched, unpatched in errors), errors
    assert sum(launches("mixer").values()) == 7, launches("mixer")


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
@pytest.mark.parametrize("given", [["cu_seq_lens_q"], ["seq_idx"], ["cu_seq_lens_q", "seq_idx"]])
@pytest.mark.parametrize("lengths", [[5, 9], [1, 2]], ids=str)
def test_packed_sequences_do_not_mix(device, family, given, lengths):
    model = tiny_models.build(family, device)
    (layer,) = (m for m in model.modules() if hasattr(m, "conv1d"))
    hidden = random(device, 1, sum(lengths), 64)
    expected = torch.cat([layer(part) for part in hidden.split(lengths, dim=1)], dim=1)
    boundaries = {
        "cu_seq_lens_q": integers(device, [0, lengths[0], sum(lengths)]),
        "seq_idx": integers(device, [[0] * lengths[0] + [1] * lengths[1]]),
    }
    packing = {name: boundaries[name] for name in given}
    patch(family)
    cache = model_file(family).DynamicCache(config=model.config)
    for result in (layer(hidden, **packing), layer(hidden, cache, **packing)):
        assert error(result, expected) < FLOAT32_LIMIT
    with pytest.raises(ValueError, match="past_key_values"):
        layer(hidden, cache, **packing)


@pytest.mark.parametrize(("activation", "dilation"), [("silu", 1), ("gelu", 1), ("silu", 3)])
def test_the_convolution_returns_channel_last_memory(device, activation, dilation):
    x, weight = random(device, 1, 16, 20), random(device, 16, 4)

    def expected(x):
        padded = F.pad(wide(x), (3 * dilation, 0))
        y = F.conv1d(padded, wide(weight)[:, None], groups=16, dilation=dilation)
        return getattr(F, activation)(y)

    patch("qwen3_5")
    options = {"activation": activation, "dilation": dilation, "use_cache": True}
    y = model_file().causal_conv1d_fn(x, weight, **options)
    assert y.mT.is_contiguous()
    assert_close(y, expected(x))
    ends = integers(device, [0, 7, 20])
    y = model_file().causal_conv1d_fn(x, weight, **options, cu_seq_lens_q=ends)
    assert_close(y, torch.cat([expected(x[..., :7]), expected(x[..., 7:])], dim=2))


def test_patching_comes_before_or_after_the_model_and_can_be_repeated(launches):
    original = model_file().causal_conv1d_fn
    assert patch() == PRESENT
    ours = model_file().causal_conv1d_fn
    assert patch() == PRESENT
    assert model_file().causal_conv1d_fn is ours
    model = tiny_models.build("qwen3_5", "cpu")
    model(prompt("cpu", 1, 5))
    unpatch()
    unpatch()
    model(prompt("cpu", 1, 5))
    assert model_file().causal_conv1d_fn is original
    assert "__call__" not in vars(type(model.model))
    assert sum(launches("mixer").values()) == 1


def test_a_failed_patch_changes_nothing(monkeypatch):
    original = model_file().causal_conv1d_fn
    with pytest.raises(ValueError, match=r"models: .*qwen3_5.*'llama'"):
        patch("qwen3_5", "llama")
    monkeypatch.delattr(model_file("lfm2"), "causal_conv1d_update")
    with pytest.raises(RuntimeError, match=r"lfm2.*causal_conv1d_update"):
        patch("qwen3_5", "lfm2")
    assert model_file().causal_conv1d_fn is original


def test_other_devices_keep_the_models_own_code():
    patch("qwen3_5")
    y = model_file().causal_conv1d_fn(random("meta", 1, 8, 5), random("meta", 8, 4))
    assert (y.device.type, y.shape) == ("meta", (1, 8, 5))


def test_a_patched_layer_compiles_whole(launches):
    model = tiny_models.build("qwen3_5", "cpu")
    layer, hidden = model.model.layers[0].linear_attn, random("cpu", 1, 9, 64)
    expected = layer(hidden)
    patch("qwen3_5")
    cache = model_file().DynamicCache(config=model.config)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    result = torch.cat([compiled(part, cache) for part in hidden.split([8, 1], dim=1)], dim=1)
    assert error(result, expected) < FLOAT32_LIMIT
    assert sum(launches("mixer").values()) == 2
