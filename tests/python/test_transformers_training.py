"""Patched models' gradients, and packed samples against each sample alone."""

import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import tiny_models
from deltakern.transformers import patch, unpatch
from oracles import error
from tiny_models import CONV_ONLY, each_family, logits_by_part, model_file, prompt

LIMIT = 2e-4  # Between two float32 models, each of which may be off by a gradient's 1e-4.
LENGTHS = [5, 1, 70, 2]


@pytest.fixture(autouse=True)
def _unpatched_and_in_true_float32():
    unpatch()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    unpatch()


def gradients(model, logits):
    """The logits, and each parameter's gradient of one fixed random sum of them."""
    generator = torch.Generator().manual_seed(3)
    model.zero_grad()
    logits.float().backward(torch.randn(logits.shape, generator=generator).to(logits.device))
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits, **found}


def errors(found, expected):
    assert found.keys() == expected.keys()
    return {name: error(found[name], expected[name]) for name in expected}


def assert_same(found, expected):
    assert not {name: e for name, e in errors(found, expected).items() if not e < LIMIT}


@each_family
def test_gradients_are_those_of_the_models_own_code(device, family, launches):
    model, tokens = tiny_models.build(family, device).train(), prompt(device, 2, 70)
    expected = gradients(model, model(tokens).logits)
    patch(family)
    assert_same(gradients(model, model(tokens).logits), expected)
    assert launches("causal_conv_backward")
    for op in ("delta_rule_backward", "gated_norm_backward"):
        assert sum(launches(op).values()) == (0 if family in CONV_ONLY else 1)


@pytest.mark.parametrize("family", ["qwen3_5", "olmo_hybrid", "kimi_linear"])
def test_under_autocast_gradients_are_as_close_to_float32_as_the_models_own(device, family):
    model, tokens = tiny_models.build(family, device).train(), prompt(device, 2, 70)

    def mixed():
        with torch.autocast(device, torch.bfloat16):
            logits = model(tokens).logits
        return max(errors(gradients(model, logits), exact).values())

    exact = gradients(model, model(tokens).logits)
    theirs = mixed()
    patch(family)
    # Both errors are mostly the rounding of the rest of the model, which differs by chance.
    assert mixed() < 1.5 * theirs


def test_gradients_flow_through_a_cache(device):
    model, tokens = tiny_models.build("qwen3_5", device), prompt(device, 1, 9)
    expected = gradients(model, model(tokens).logits)
    patch("qwen3_5")
    assert_same(gradients(model, torch.cat(logits_by_part(model, tokens, [5, 1, 3]), 1)), expected)


class ForgetfulMamba(torch.nn.Module):
    """Its scan forgets at once. It has no head, which in 5.17 would drop the boundaries."""

    def __init__(self, device):
        super().__init__()
        self.backbone = tiny_models.build("mamba2", device).backbone
        for block in self.backbone.layers:
            block.mixer.A_log.requires_grad_(False).fill_(12)

    def forward(self, input_ids, **kwargs):
        file = model_file("mamba2")
        scan = file.mamba2_chunk_scan

        def blind_scan(*args, seq_idx=None, **options):  # 5.27 refuses what it would ignore.
            return scan(*args, **options)

        with mock.patch.object(file, "mamba2_chunk_scan", blind_scan):
            return SimpleNamespace(logits=self.backbone(input_ids, **kwargs)[0])


def recurrent_model(family, device):
    """With nothing in it that mixes tokens and is not deltakern's."""
    if family == "mamba2":
        return ForgetfulMamba(device)
    changes = {"layer_types": ["conv" if "lfm" in family else "linear_attention"] * 2}
    if family == "olmo_hybrid":  # Its configuration insists on an attention layer.
        model = tiny_models.build(family, device)
        del model.model.layers[1]
        return model.train()
    if family == "qwen4_exp":
        accepted = inspect.signature(model_file(family).Qwen4ExpTextPLELayer.forward).parameters
        if "kwargs" not in accepted:  # Older n-gram layers are given no boundaries.
            changes["ple_layer_ids"] = []
    return tiny_models.build(family, device, **changes).train()


def flattened(samples):
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": sample[0].tolist()} for sample in samples])
    del batch["labels"]
    return {name: x.to(samples[0].device) if torch.is_tensor(x) else x for name, x in batch.items()}


def alone(model, samples):
    logits = [model(sample, use_cache=False).logits for sample in samples]
    return gradients(model, torch.cat(logits, dim=1))


@each_family
def test_boundaries_in_any_form_keep_samples_apart(device, family):
    model = recurrent_model(family, device)
    samples = prompt(device, 1, sum(LENGTHS)).split(LENGTHS, dim=1)
    expected, batch = alone(model, samples), flattened(samples)
    unpacked = model(batch["input_ids"], use_cache=False).logits
    assert error(unpacked, expected["logits"]) > 50 * LIMIT
    patch(family)
    for name in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        logits = model(batch["input_ids"], use_cache=False, **{name: batch[name]}).logits
        assert_same(gradients(model, logits), expected)
    assert_same(gradients(model, model(**batch, use_cache=False).logits), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_whole_packed_model_trains_with_checkpointing(device, reentrant, launches):
    model = tiny_models.build("qwen3_5", device).train()
    samples = prompt(device, 1, sum(LENGTHS)).split(LENGTHS, dim=1)
    expected, batch = alone(model, samples), flattened(samples)
    patch("qwen3_5")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits = model(batch["input_ids"], position_ids=batch["position_ids"]).logits
    assert_same(gradients(model, logits), expected)
    assert sum(launches("delta_rule").values()) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_are_packed_each_in_its_own_way(device, compiled):
    model, tokens, lengths = recurrent_model("qwen3_5", device), prompt(device, 2, 9), [4, 5, 7, 2]
    expected = alone(model, tokens.view(1, -1).split(lengths, dim=1))
    positions = torch.cat([torch.arange(n) for n in lengths]).view(2, 9).to(device)
    patch("qwen3_5")
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    logits = run(tokens, position_ids=positions, use_cache=False).logits
    assert_same(gradients(model, logits.flatten(0, 1)[None]), expected)


def test_a_sample_of_nan_spoils_no_other(device):
    model = recurrent_model("qwen3_5", device)
    embeddings = model.get_input_embeddings()(prompt(device, 1, 8)).detach()
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]], device=device)
    patch("qwen3_5")

    def second_sample():
        leaf = embeddings.clone().requires_grad_()
        logits = model(inputs_embeds=leaf, position_ids=positions, use_cache=False).logits
        return logits[:, 3:], torch.autograd.grad(logits.sum(), leaf)[0][:, 3:]

    expected = second_sample()
    embeddings[:, :3] = torch.nan
    assert all(map(torch.equal, second_sample(), expected))


@pytest.mark.parametrize("filler", [0, 1])
def test_the_positions_of_padding_are_no_boundaries(filler):
    model, tokens = tiny_models.build("qwen3_5", "cpu"), prompt("cpu", 2, 8)
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, filler)

    def continued():
        cache = model(tokens[:, :6], mask[:, :6], positions[:, :6], use_cache=True)[1]
        return model(tokens[:, 6:], mask, positions[:, 6:], cache, use_cache=True).logits

    with torch.no_grad():
        expected = continued()
        patch("qwen3_5")
        assert error(continued(), expected) < LIMIT
