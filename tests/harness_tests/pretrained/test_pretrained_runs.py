"""What a run on a pretrained base stores, shares and exports."""

import csv
import json
import shutil

import pytest
import torch
from language_models import save_tiny, sentences, tiny_transformer
from safetensors import safe_open
from safetensors.torch import load_file

import scenarios
from harness import (
    FederationConfig,
    InputError,
    LocalTraining,
    Observation,
    TextExamples,
    TextInput,
)
from harness.core import storage
from harness.core.sharing import same_memory
from harness.federation.federation import Federation
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.pretrained.snapshot import locate
from scenarios.runs.captures import load_observation, load_truth
from scenarios.victims.config import VictimsConfig
from scenarios.victims.observe import observe_victims

TOKENS = torch.tensor([[5, 6, 7, 8, 9], [10, 11, 12, -1, -1]])


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    file = tmp_path_factory.mktemp("texts") / "texts.csv"
    rows = [(text, "ab"[len(text) % 2]) for text in sentences(40)]
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *rows])
    return file


@pytest.fixture
def settings(texts):
    def config(source, target=None, model=None, **others):
        sgd = {"batch_size": 4, "optimizer": {"optimizer": "simple", "learning_rate": 0.5}}
        usual = {"clients": 2, "rounds": 2, "max_examples": 8, "training": sgd}
        return FederationConfig(
            dataset={"name": "text", "path": texts, "text": "text", "target": target},
            model={"name": "pretrained", "source": source, "lora": 2} | (model or {}),
            **usual | {"capture": {"rounds": [2], "clients": [0, 1]}} | others,
        )

    return config


def final_model(config, run):
    model = Federation(config).new_model().eval()
    model.load_state_dict(load_file(run.path / "model.safetensors"), strict=False)
    return model


def replay_error(run, file):
    seen, (truth, _) = Observation.load(file), load_truth(run, file.stem)
    replayed = seen.replay(TextExamples(truth["inputs"], truth["labels"]))
    error = sum((replayed[name] - sent).square().sum() for name, sent in seen.update.items())
    return (error / sum(sent.square().sum() for sent in seen.update.values())).sqrt()


@pytest.mark.parametrize(
    ("family", "target", "model"),
    [
        ("gpt2", None, {}),
        ("gpt2", "label", {"lora": {"rank": 2, "freeze_a": True}}),
        ("llama", None, {"dtype": "bfloat16"}),
        ("distilbert", "label", {}),
    ],
)
def test_the_adapter_gives_the_runs_logits(tiny_model, settings, tmp_path, family, target, model):
    import peft
    import transformers

    config = settings(tiny_model(family), target, model)
    run = scenarios.federate(config, tmp_path)
    auto = "AutoModelForSequenceClassification" if target else "AutoModelForCausalLM"
    base = getattr(transformers, auto).from_pretrained(
        tiny_model(family), dtype=model.get("dtype", "float32"), attn_implementation="eager"
    )
    loaded = peft.PeftModel.from_pretrained(base, run.path / "adapter")
    logits = loaded(input_ids=TOKENS[:1]).logits.float()
    torch.testing.assert_close(final_model(config, run)(TOKENS[:1]), logits)
    assert (Federation(config).new_model()(TOKENS[:1]) - logits).abs().max() > 0.01
    assert replay_error(run, run.observations()[0]) < (0.05 if "dtype" in model else 1e-3)


@pytest.mark.parametrize("model", [{}, {"lora": None, "freeze_embeddings": True}])
def test_a_run_names_its_base_and_holds_none_of_it(tiny_model, settings, tmp_path, model):
    run = scenarios.federate(settings(tiny_model(), model=model), tmp_path)
    named = {"source": str(tiny_model()), "revision": None}
    named["sha256"] = locate(named["source"]).sha256
    assert named.items() <= run.settings["model"].items()
    for file, kind in ((run.observations()[0], "observation"), ("model.safetensors", "model")):
        header = storage.load_tensors(run.path / file, kind)[1]
        assert (header["format_version"], header["base"]) == (2, named)
    frozen = ("wte", "wpe", "lm_head") + (() if model else ("base_layer", "mlp", "ln_"))
    for file in run.path.rglob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            assert not [name for name in stored.offset_keys() if any(p in name for p in frozen)]
    assert (run.path / "adapter").exists() == (not model)
    assert replay_error(run, run.observations()[0]) < 1e-3


def test_clients_observations_and_their_copies_hold_one_base(tiny_model, settings, tmp_path):
    config = settings(tiny_model(), "label", {"dtype": "bfloat16"})
    run = scenarios.federate(config, tmp_path / "run")
    seen = [Observation.load(file) for file in run.observations()]
    seen.append(Observation.from_sum(seen))
    seen[0].save(tmp_path / "alone")
    client = Federation(config).new_model()
    base = [name for name, w in client.named_parameters() if w.dtype == torch.bfloat16]
    assert len(base) == 28
    for model in (*(one.model for one in seen), copy_model(seen[0].model)):
        assert all(same_memory(model.get_parameter(n), client.get_parameter(n)) for n in base)


def test_a_users_own_model_is_observed_and_left_as_it_was(tiny_model):
    import peft
    import transformers

    base = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model("llama"))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    labels = torch.tensor([1])
    model(input_ids=TOKENS[:1], labels=labels).loss.backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    seen = Observation.from_gradient(model, gradient, TextInput())
    torch.testing.assert_close(seen.replay(TextExamples(TOKENS[:1], labels)), seen.update)
    assert model(TOKENS[:1]).logits.shape == (1, 2)
    assert model.config.pad_token_id is None
    assert same_memory(next(seen.model.parameters()), next(copy_model(seen.model).parameters()))


@pytest.mark.parametrize("pad", [None, -1])
def test_a_users_language_model_needs_no_loss_fn(pad, tmp_path):
    model, is_token = tiny_transformer("llama", pad_token_id=pad), TOKENS >= 0
    labels = TOKENS.where(is_token, -100)
    model(input_ids=TOKENS.clamp(min=0), attention_mask=is_token, labels=labels).loss.backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    Observation.from_gradient(model, gradient, TextInput(2)).save(tmp_path / "seen")
    seen = Observation.load(tmp_path / "seen", model=model)
    torch.testing.assert_close(seen.replay(TextExamples.for_next_token(TOKENS)), gradient)


def test_a_reply_may_be_an_adapter_as_peft_saves_it():
    import peft

    lora = peft.LoraConfig(task_type="SEQ_CLS")
    model = peft.get_peft_model(tiny_transformer("llama", classes=2), lora)
    saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    after = {name: weight - 1 for name, weight in saved.items()}
    seen = Observation.from_weights(model, after, TextInput(), LocalTraining())
    ones = {name: torch.ones_like(weight) for name, weight in trainable_parameters(model).items()}
    torch.testing.assert_close(seen.update, ones)


def test_victims_start_from_a_runs_model_on_its_own_base_only(settings, tiny_model, tmp_path):
    config = settings(tiny_model(), "label")
    run = scenarios.federate(config, tmp_path / "run")

    def observed(source):
        model = {"name": "pretrained", "source": source, "lora": 2}
        weights = run.path / "model.safetensors"
        victims = VictimsConfig(dataset=config.dataset, model=model, weights=weights)
        return Observation.load(observe_victims(victims, tmp_path / source.name).observations()[0])

    assert observed(tiny_model()).model(TOKENS).equal(final_model(config, run)(TOKENS))
    with pytest.raises(InputError, match="base is another"):
        observed(save_tiny(tmp_path / "bases" / "other", seed=1))


def test_a_torch_that_cannot_share_weights_still_runs(settings, tmp_path, monkeypatch):
    monkeypatch.delattr(torch._C, "_is_cow_tensor")
    monkeypatch.setattr("harness.core.sharing._can_share", lambda: False)
    run = scenarios.federate(settings(save_tiny(tmp_path / "base", seed=2)), tmp_path / "run")
    assert replay_error(run, run.observations()[0]) < 1e-3


def test_overwriting_a_run_leaves_none_of_its_private_words(settings, tiny_model, tmp_path):
    config = settings(tiny_model(), rounds=1, max_examples=1, capture={"rounds": [1]}, clients=1)
    scenarios.audit(scenarios.federate(config, tmp_path).path)
    assert list(tmp_path.glob("attacks/*/comparison.json"))
    scenarios.federate(config, tmp_path, overwrite=True)
    assert not (tmp_path / "attacks").exists()


def test_a_base_that_changed_moved_or_is_gone(settings, tmp_path):
    base = save_tiny(tmp_path / "base")
    config = settings(base, "label")
    run = scenarios.federate(config, tmp_path / "run")
    file, moved = run.observations()[0], shutil.copytree(base, tmp_path / "moved")
    seen = Observation.load(file)
    seen.save(tmp_path / "alone")

    save_tiny(base, seed=1)
    with pytest.raises(InputError, match=f"{base} has changed"):
        Observation.load(file)
    with pytest.raises(InputError, match=f"{base} has changed"):
        scenarios.federate(settings(base, "label", rounds=3), run.path, resume=True)
    assert (run.path / "adapter" / "adapter_model.safetensors").exists()

    shutil.rmtree(base)
    with pytest.raises(InputError, match="pass its folder"):
        Observation.load(file)
    Observation.load(tmp_path / "alone").save(tmp_path / "again", standalone=False)
    found = [Observation.load(file, base=moved), load_observation(file, f"hf:{moved}")]
    assert {one.inputs.tokenizer for one in found} == {str(moved)}
    found.append(Observation.load(file, base=moved, model=seen.model))
    for one in (*found, Observation.load(tmp_path / "again")):
        assert one.model(TOKENS).equal(seen.model(TOKENS))
        torch.testing.assert_close(one.update, seen.update)


def test_a_frozen_weight_that_differs_from_the_base_is_stored(tiny_model, settings, tmp_path):
    seen = Observation.load(scenarios.federate(settings(tiny_model()), tmp_path).observations()[0])
    seen.model.get_input_embeddings().weight.mul_(2)
    seen.save(tmp_path / "changed", standalone=False)
    assert Observation.load(tmp_path / "changed").model(TOKENS).equal(seen.model(TOKENS))


def test_a_resumed_run_ends_where_an_unbroken_one_does(tiny_model, settings, tmp_path):
    def config(rounds):
        return settings(tiny_model(dropout=0.1), "label", rounds=rounds)

    scenarios.federate(config(3), tmp_path / "whole")
    scenarios.federate(config(2), tmp_path / "parts")
    scenarios.federate(config(3), tmp_path / "parts", resume=True)
    for name in (
        "model.safetensors",
        "adapter/adapter_model.safetensors",
        "adapter/adapter_config.json",
    ):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    adapter = json.loads((tmp_path / "whole" / "adapter" / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(tiny_model(dropout=0.1))
    scenarios.federate(FederationConfig(rounds=1, clients=2), tmp_path / "whole", overwrite=True)
    assert not (tmp_path / "whole" / "adapter").exists()


@pytest.mark.parametrize("freeze_a", [False, True])
def test_what_averaging_does_to_the_product(tiny_model, settings, tmp_path, freeze_a):
    """The mean of the products, less the product of the means, is the factors' covariance."""
    config = settings(tiny_model(), model={"lora": {"rank": 2, "freeze_a": freeze_a}})
    run = scenarios.federate(config, tmp_path)
    final = final_model(config, run)
    b = next(name for name in trainable_parameters(final) if "lora_B" in name)
    a, seen = b.replace("lora_B", "lora_A"), list(map(Observation.load, run.observations()))
    all_a, all_b = (
        torch.stack([one.model.get_parameter(name) - one.update.get(name, 0) for one in seen])
        for name in (a, b)
    )
    wanted = (all_b @ all_a).mean(0)
    gap = wanted - final.get_parameter(b) @ final.get_parameter(a)
    covariance = ((all_b - all_b.mean(0)) @ (all_a - all_a.mean(0))).mean(0)
    assert (gap - covariance).norm() < 1e-5 * wanted.norm()
    assert (gap.norm() < 1e-5 * wanted.norm()) == freeze_a
    assert (a in seen[0].update) != freeze_a


def test_no_adapter_stands_for_a_model_that_a_defence_changed(tiny_model, settings, tmp_path):
    with pytest.warns(UserWarning, match="No adapter is written"):
        run = scenarios.federate(settings(tiny_model(), "label", defences=["precode"]), tmp_path)
    assert not (run.path / "adapter").exists()
    assert Observation.load(run.observations()[0]).model(TOKENS).shape == (2, 2)


def test_an_encoder_cannot_predict_the_next_token(tiny_model, settings, tmp_path):
    with pytest.raises(InputError, match="it is an encoder"):
        scenarios.federate(settings(tiny_model("distilbert")), tmp_path / "run")
    assert not (tmp_path / "run").exists()
