"""Image models of three libraries, on the path that language models take."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import scenarios
from harness import MODELS, FederationConfig, ImageInput, InputError, Observation
from harness.federation.federation import Federation
from harness.models.architecture import Blueprint
from harness.models.state import trainable_parameters


def hugging_face(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, **sizes)
    config.num_labels = 10
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder)
    return model, {}


def from_timm(folder):
    import timm

    sizes = {"channels": [4, 4, 8, 8]}
    model = timm.create_model("resnet10t", num_classes=10, **sizes)
    model(torch.randn(8, 3, 8, 8))  # So that its running statistics are not the initial ones.
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "resnet10t", "model_args": sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return model, {}


def from_torchvision(folder):
    import torchvision

    model = torchvision.models.shufflenet_v2_x0_5(num_classes=10)
    save_file(model.state_dict(), folder / "model.safetensors")
    return model, {"torchvision": "shufflenet_v2_x0_5"}


LIBRARIES = pytest.mark.parametrize("library", [hugging_face, from_timm, from_torchvision])


def build(folder, shape=(3, 8, 8), classes=10, **settings):
    architecture = MODELS.build("pretrained", source=folder, **settings)
    return Blueprint(architecture=architecture, inputs=ImageInput(shape), classes=classes).build()


def logits_of(model, pixels):
    output = model.eval()(pixels)
    return getattr(output, "logits", output)


@LIBRARIES
def test_a_run_with_lora_leaves_an_adapter_for_the_librarys_own_model(library, tmp_path):
    import peft

    original, settings = library(tmp_path)
    model = {"name": "pretrained", "source": tmp_path, "lora": 2, **settings}
    config = FederationConfig(
        model=model, clients=2, rounds=1, max_examples=8, capture={"rounds": [1], "clients": [0]}
    )
    run, grey = scenarios.federate(config, tmp_path / "run"), torch.rand(4, 1, 8, 8)
    seen, colour = Observation.load(run.observations()[0]), grey.expand(-1, 3, -1, -1)
    assert seen.statistics is None
    before = logits_of(original, colour)
    torch.testing.assert_close(logits_of(seen.model, grey), before)

    final = Federation(config).new_model()
    final.load_state_dict(load_file(run.path / "model.safetensors"), strict=False)
    after = logits_of(peft.PeftModel.from_pretrained(original, run.path / "adapter"), colour)
    torch.testing.assert_close(logits_of(final, grey), after)
    assert not torch.allclose(before, after)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("library", [hugging_face, from_timm])
def test_a_new_head_on_bfloat16(library, lora, tmp_path):
    _, settings = library(tmp_path)
    model = build(tmp_path, classes=3, lora=lora, dtype="bfloat16", **settings)
    logits = model(torch.rand(4, 3, 8, 8))
    assert (logits.shape, logits.dtype) == ((4, 3), torch.float32)
    logits.sum().backward()
    assert {w.grad.dtype for w in trainable_parameters(model).values()} == {torch.float32}


def test_weights_and_images_that_do_not_fit(tmp_path):
    (timm := tmp_path / "timm").mkdir()
    from_timm(timm)
    hugging_face(tmp_path / "vit")
    with pytest.raises(InputError, match=r"fails on images of 16x16.*Give the dataset the size"):
        build(tmp_path / "vit", (3, 16, 16))
    with pytest.raises(InputError, match="name that, as in torchvision="):
        build(timm / "model.safetensors")
    with pytest.raises(InputError, match="that the network lacks"):
        build(timm, torchvision="shufflenet_v2_x0_5")
    with pytest.raises(InputError, match="no table of embeddings"):
        build(timm, freeze_embeddings=True)
