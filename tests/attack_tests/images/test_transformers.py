from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from victims import gain, gradient_victim, score, small_cnn, training_victim

import attacks
from attacks.images.patches import find_patch_embedding, solve_patches
from harness import Channel, ImageInput, InputError, LocalTraining, OptimizerConfig
from harness.models.architecture import MODELS

INPUTS = ImageInput((3, 8, 8))


def vit(**settings):
    settings = {"patch": 2, "width": 48, "depth": 2} | settings
    return MODELS.build("vit", **settings).build(INPUTS, 4)


def of_torchvision():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(8, 2, 2, 2, 48, 96, num_classes=4)
    model.heads.head.reset_parameters()  # It starts at zero, and lets no gradient through.
    return model


class OfHuggingFace(nn.Module):
    def __init__(self):
        super().__init__()
        library = pytest.importorskip("transformers")
        sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 2}
        config = library.ViTConfig(
            image_size=8, patch_size=2, num_hidden_layers=2, num_labels=4, **sizes
        )
        self.network = library.ViTForImageClassification(config)

    def forward(self, images):
        return self.network(images).logits


class FlatPatches(nn.Module):
    """A linear layer on patches in another order, a table added in place, and no class token."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 32))
        self.embed, self.head = nn.Linear(12, 32), nn.Linear(32, 4)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.2, batch_first=True)

    def forward(self, images):
        patches = images.unflatten(2, (4, 2)).unflatten(4, (4, 2)).permute(0, 4, 2, 3, 5, 1)
        tokens = self.embed(patches.reshape(-1, 16, 12))
        tokens += self.table
        return self.head(self.block(tokens).mean(1))


def solved(seen):
    return solve_patches(seen, find_patch_embedding(seen.model, seen.inputs))


@pytest.mark.parametrize(
    "build", [vit, lambda: vit(patch=3), of_torchvision, OfHuggingFace, FlatPatches]
)
def test_one_image_is_solved_without_a_search(build):
    seen, images, labels = gradient_victim(build(), 1)
    found = attacks.invert(seen)
    assert found.details["patches_solved"]
    assert found.details["iterations"] == 0
    assert score(found, images) > 55
    assert found.labels.equal(labels)


def test_the_solution_survives_local_steps_weight_decay_and_clipping():
    optimizer = OptimizerConfig(optimizer="sgd", learning_rate=0.02, weight_decay=0.01)
    seen, images, _ = training_victim(vit(), 1, LocalTraining(optimizer=optimizer, epochs=3))
    torch.testing.assert_close(solved(seen).float(), images, atol=0.02, rtol=0)
    clipped = Channel(defences=[{"name": "clip", "norm": 0.01}])
    seen, images, _ = gradient_victim(vit(), 1, channel=clipped)
    torch.testing.assert_close(solved(seen).float(), images, atol=0.002, rtol=0)


def test_the_targets_of_another_loss_are_searched_around_the_solution():
    targets = torch.tensor([[1.0, -2.0, 0.5, 0.0]])
    seen, images, _ = gradient_victim(vit(depth=1), 1, labels=targets, loss_fn=mse_loss)
    found = attacks.invert(seen, method={"name": "matching", "iterations": 100})
    assert score(found, images) > 55
    torch.testing.assert_close(found.labels, targets, atol=0.2, rtol=0)


@pytest.mark.parametrize("std", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1.0])
def test_under_noise_a_solution_is_close_or_is_not_given(std):
    noisy = Channel(defences=[{"name": "noise", "std": std}])
    seen, images, _ = gradient_victim(vit(), 1, channel=noisy)
    pixels = solved(seen)
    assert pixels is not None or std > 1e-6
    assert pixels is None or (pixels - images).square().mean().sqrt() < 0.04


def test_equations_that_do_not_fix_the_image_give_no_solution():
    assert solved(gradient_victim(vit(), 2)[0]) is None
    assert solved(gradient_victim(vit(width=12), 1)[0]) is None
    assert solved(gradient_victim(vit(), 1, channel=Channel(compressor="sign"))[0]) is None
    two = gradient_victim(vit(), 2)[0]
    assert solved(replace(two, inputs=two.inputs.with_count(1))) is None


def test_both_embeddings_must_be_trained():
    assert find_patch_embedding(small_cnn(), INPUTS) is None
    for name in ("positions", "patches.weight"):
        model = vit()
        model.get_parameter(name).requires_grad_(False)
        assert find_patch_embedding(model, INPUTS) is None


def test_a_batch_is_matched_by_position():
    seen, images, labels = training_victim(vit(), 2, LocalTraining())
    found = attacks.invert(seen, method={"name": "matching", "iterations": 100})
    assert gain(found, images) > 6
    assert sorted(found.labels.tolist()) == sorted(labels.tolist())
    assert "where a patch lay" in found.details["ignored"][0]


def test_heads_must_divide_the_width():
    with pytest.raises(InputError, match="5 heads do not divide"):
        vit(heads=5)
