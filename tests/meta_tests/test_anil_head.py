"""ANIL's default head on models that carry adapters."""

import peft
import pytest
import torch
import torch.nn.functional as F
from meta_tests.test_inputs import tiny_bert
from meta_tests.zoo import Custom
from torch import nn

import meta


def anil(model, **options):
    return meta.ANIL(model, lambda out, y: F.cross_entropy(out.logits, y), lr=1, steps=1, **options)


@pytest.mark.parametrize("lora", [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["classifier"]}])
def test_the_saved_classifier_adapts_and_the_factors_are_learned(lora):
    model = tiny_bert(target_modules=["value"], **lora)
    learner, task = anil(model), ({"input_ids": torch.randint(20, (2, 4))}, torch.arange(2))
    adapted = learner.adapt(task)
    moved = [n for n, p in model.named_parameters() if not torch.equal(p, adapted[n])]
    prefix = "base_model.model.classifier.modules_to_save.default"
    assert moved == [f"{prefix}.weight", f"{prefix}.bias"]
    learner.backward([task], [task])
    assert all(p.grad.any() for n, p in model.named_parameters() if "lora_B" in n)


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"bias": "all"}])
def test_a_head_that_is_registered_before_the_encoder_is_found(lora):
    encoder = tiny_bert(target_modules=["value", "classifier", "word_embeddings"], **lora)
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "encoder": encoder})
    assert anil(model).head == ("head.weight", "head.bias")


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["value"]),
        peft.LoraConfig(target_modules=["classifier"], bias="lora_only"),
        peft.IA3Config(target_modules=["value"], feedforward_modules=[]),
    ],
)
def test_a_frozen_head_is_refused_unless_something_is_named(config):
    model = peft.get_peft_model(tiny_bert(), config)
    with pytest.raises(ValueError, match=r"no trainable head.*modules_to_save"):
        anil(model)
    name = next(name for name, p in model.named_parameters() if p.requires_grad)
    assert anil(model, head=name).head == (name,)


def test_hand_written_factors_are_known_by_their_names():
    factors = {name: nn.Parameter(torch.ones(2, 2)) for name in ("lora_A", "lora_b")}
    model = nn.ModuleDict({"lora_body": nn.Linear(2, 2), "last": Custom(None, **factors)})
    assert anil(model).head == ("lora_body.weight", "lora_body.bias")


@pytest.mark.parametrize(
    "factors",
    [
        {"A": nn.Parameter(torch.ones(2, 1)), "B": nn.Parameter(torch.ones(1, 2))},
        {"down": nn.Linear(2, 1), "up": nn.Linear(1, 2)},
    ],
)
def test_hand_written_factors_are_known_by_their_class(factors):
    class LoRALayer(Custom):
        pass

    model = nn.ModuleDict({"head": nn.Linear(2, 2), "last": LoRALayer(None, **factors)})
    assert anil(model).head == ("head.weight", "head.bias")
