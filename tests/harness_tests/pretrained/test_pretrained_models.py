"""Building pretrained models, against what their own libraries make of the same files."""

import json
import shutil
import sys

import pytest
import torch
from language_models import FAMILIES, save_tiny, tiny_transformer
from safetensors.torch import load_file, save_file

from harness import MODELS, ImageInput, InputError, TextInput
from harness.core.errors import MissingExtraError
from harness.core.sharing import same_memory
from harness.models.architecture import Blueprint
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.pretrained.snapshot import locate

TOKENS = torch.tensor([[5, 6, 7, 8, 9], [10, 11, 12, -1, -1]])


def build(source, inputs=None, classes=3, seed=0, **settings):
    architecture = MODELS.build("pretrained", source=source, **settings)
    plan = Blueprint(architecture=architecture, inputs=inputs or TextInput(), classes=classes)
    return plan.build(seed)


def trained_names(model):
    return list(trainable_parameters(model))


def with_config(folder, copy, **changes):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | changes))
    return copy


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_causal_model_gives_each_texts_own_logits(tiny_model, family, lora):
    logits = build(tiny_model(family), head="next-token", lora=lora)(TOKENS)
    reference = tiny_transformer(family)
    torch.testing.assert_close(logits[:1], reference(input_ids=TOKENS[:1]).logits)
    torch.testing.assert_close(logits[1:, :3], reference(input_ids=TOKENS[1:, :3]).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_keeps_a_head_that_fits_and_ignores_padding(tiny_model, family):
    model = build(tiny_model(family, classes=3), lora=2)
    expected = tiny_transformer(family, classes=3)(input_ids=TOKENS[1:, :3]).logits
    torch.testing.assert_close(model(TOKENS)[1:], expected)
    torch.testing.assert_close(model(input_ids=TOKENS[1:, :3]).logits, expected)
    assert TextInput().callable(model)(TOKENS).shape == (2, 3)
    assert build(tiny_model(family, classes=3), classes=5)(TOKENS).shape == (2, 5)


def test_the_seed_alone_decides_a_new_head_and_the_adapters(tmp_path):
    folder = save_tiny(tmp_path, "distilbert", seed=7)
    first, again, other = (build(folder, lora=2, seed=s).state_dict() for s in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    differing = [name for name in first if not first[name].equal(other[name])]
    assert {"classifier" in name or "lora_A" in name for name in differing} == {True}
    assert {"classifier" in name for name in differing} == {True, False}


def test_what_trains(tiny_model):
    def trained(**settings):
        return trained_names(build(tiny_model("gpt2"), head="next-token", **settings))

    frozen = set(trained()) - set(trained(freeze_embeddings=True))
    assert frozen == {"transformer.wte.weight", "transformer.wpe.weight"}
    assert [name.split(".")[-4:-2] for name in trained(lora=2)] == 2 * [
        ["c_attn", "lora_A"],
        ["c_attn", "lora_B"],
    ]
    assert trained(lora={"freeze_a": True}) == trained(lora=2)[1::2]
    assert len(trained(lora={"targets": "all"})) == 2 * 4 * 2
    assert len(trained(lora={"targets": "mlp.c_proj,c_fc"})) == 2 * 2 * 2


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_can_be_turned_off(tiny_model, family):
    folder = tiny_model(family, dropout=0.5)
    quiet, noisy = build(folder, lora=2, dropout=False), build(folder, lora=2)
    assert quiet.training
    assert quiet(TOKENS).equal(quiet(TOKENS))
    assert not noisy(TOKENS).equal(noisy(TOKENS))


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_arithmetic_trains_float32_weights(tiny_model, family, lora):
    exact = build(tiny_model(family), lora=lora)(TOKENS)
    model = copy_model(build(tiny_model(family), lora=lora, dtype="bfloat16"))
    logits = model(TOKENS)
    assert 1e-4 < (logits - exact).norm() / exact.norm() < 0.05
    logits.sum().backward()
    assert {w.grad.dtype for w in trainable_parameters(model).values()} == {torch.float32}
    if lora:
        assert next(model.parameters()).dtype == torch.bfloat16


def test_models_share_one_base_and_none_can_change_it(tiny_model):
    first, second = (build(tiny_model("gpt2"), head="next-token", lora=2) for _ in range(2))
    expected, third = first(TOKENS), copy_model(second)
    third(TOKENS).sum().backward()
    for mine, theirs in zip(first.parameters(), third.parameters(), strict=True):
        assert same_memory(mine, theirs) != mine.requires_grad
    for weight in second.parameters():
        weight.data.zero_()
    assert third.double().get_output_embeddings().weight is third.get_input_embeddings().weight
    assert first(TOKENS).equal(expected)
    assert build(tiny_model("gpt2"), head="next-token", lora=2)(TOKENS).equal(expected)


def test_sharded_weights_are_read(tmp_path):
    reference = tiny_transformer("llama")
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(locate(str(tmp_path)).files) > 1
    logits = build(tmp_path, head="next-token")(TOKENS[:1])
    torch.testing.assert_close(logits, reference(input_ids=TOKENS[:1]).logits)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("distilbert", {"head": "next-token"}, "it is an encoder"),
        ("gpt2", {"inputs": ImageInput((3, 8, 8))}, "cannot classify images"),
        ("gpt2", {"inputs": TextInput(max_length=33)}, "takes at most 32"),
        ("gpt2", {"inputs": TextInput(vocabulary=500)}, "the model's own tokenizer"),
        ("gpt2", {"lora": {"targets": "c_attn,c_atn"}}, "Did you mean 'c_attn'"),
        ("gpt2", {"lora": 2, "freeze_embeddings": False}, "LoRA always freezes"),
        ("gpt2", {"lora": 2**40}, "GiB"),
        ("gpt2", {"revision": "main"}, "is no name on the hub"),
        ("gpt2", {"sha256": "0" * 64}, "has changed"),
    ],
)
def test_settings_that_cannot_work(tiny_model, family, settings, message):
    with pytest.raises(InputError, match=message):
        build(tiny_model(family), **settings)


def test_a_model_that_cannot_be_had(tmp_path):
    with pytest.raises(InputError, match=r"'nobody/nothing' is no folder here, and cannot be had"):
        build("nobody/nothing")  # The tests run with the hub switched off.
    with pytest.raises(InputError, match="does not exist"):
        build(tmp_path / "gone")


def test_a_missing_extra_is_named(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(MissingExtraError, match=r"needs peft.*\[text\]"):
        MODELS.build("pretrained", source=tiny_model(), lora=2).pinned()


def test_only_whole_safetensors_are_read(tiny_model, tmp_path):
    folder = with_config(tiny_model(), tmp_path / "model")
    file = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del weights["transformer.h.1.mlp.c_fc.bias"]
    save_file(weights, file)
    with pytest.raises(InputError, match=r"lack the tensor 'transformer\.h\.1\.mlp\.c_fc\.bias'"):
        build(folder)
    torch.save(weights, file)
    with pytest.raises(InputError, match="is no safetensors file"):
        build(folder)
    file.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors are read"):
        build(folder)


def test_code_that_comes_with_a_model_never_runs(tiny_model, tmp_path):
    classes = ("AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification")
    own = {"auto_map": dict.fromkeys(classes, "own.Own"), "attn_implementation": "someone/kernel"}
    known = with_config(tiny_model(), tmp_path / "known", **own)
    unknown = with_config(known, tmp_path / "unknown", model_type="own")
    for folder in (known, unknown):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert build(known).config._attn_implementation == "eager"
    with pytest.raises(InputError, match="is never run"):
        build(unknown)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "weights.pt"}},
            "names a checkpoint_path",
        ),
        ({"vocab_size": 10**12}, "GiB of memory"),
        ({"n_layer": 10**9}, "more than 1,000 layers"),
    ],
)
def test_a_config_can_neither_open_a_pickle_nor_fill_memory(tiny_model, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        build(with_config(tiny_model(), tmp_path / "model", **changes))


def test_distilgpt2_comes_from_the_hub_by_its_commit(distilgpt2):
    pinned = MODELS.resolve(f"hf:{distilgpt2}").pinned()
    assert len(pinned.revision) == 40
    model = build(**dict(pinned) | {"head": "next-token", "lora": 8}).eval()
    assert sum(weight.numel() for weight in trainable_parameters(model).values()) == 147_456
    the_united_states_of, america = torch.tensor([[464, 1578, 1829, 286]]), 2253
    assert model(the_united_states_of)[0, -1].argmax() == america
