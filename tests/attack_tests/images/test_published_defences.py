"""The default attack knows how each published defence is broken."""

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn.functional import one_hot

import attacks
from attacks.images.matching.cut import find_cut
from attacks.images.matching.mixed import unblended
from attacks.images.scoring import psnr
from attacks.informed import informed
from attacks.replay import Replay
from harness import Channel, ImageExamples, ImageInput, LocalTraining, Observation
from harness.core.randomness import torch_stream
from harness.models.architecture import Blueprint
from harness.models.copying import copy_model

INPUTS = ImageInput((3, 8, 8), mean=(0.5,) * 3, std=(0.25,) * 3)
PRECODE = {"name": "precode", "size": 16}


def smooth_images(count):
    coarse = torch.rand(count, 3, 3, 3)
    return nn.functional.interpolate(coarse, (8, 8), mode="bilinear")


def victim(defences, labels, model="cnn", batch_size=None, grant=False, **channel):
    examples = ImageExamples(smooth_images(len(labels)), torch.tensor(labels), INPUTS)
    channel = Channel(defences=defences, **channel)
    start = Blueprint(architecture=model, inputs=INPUTS, classes=5, defences=defences).build()
    training = LocalTraining(optimizer={"learning_rate": 0.01}, batch_size=batch_size)
    trained = copy_model(start)
    training.run(trained, examples, defences=channel.defences, secret=torch_stream(1, "client"))
    granted = examples.labels if grant else None
    return examples, Observation.from_weights(
        start, trained, examples.description(), training, channel=channel, labels=granted
    )


def attack(examples, seen, iterations=100):
    """The mean PSNR, whether each image came with its own label, and the reconstruction."""
    found = attacks.invert(seen, method={"name": "matching", "iterations": iterations})
    table = torch.stack([psnr(found.inputs, image) for image in examples.pixels()])
    rows, columns = linear_sum_assignment(table, maximize=True)
    return table[rows, columns].mean(), found.labels[columns].equal(examples.labels), found


@pytest.mark.parametrize(
    "options",
    [{}, {"grant": True, "batch_size": 1}, {"compressor": {"name": "topk", "ratio": 0.5}}],
    ids=["one step", "two steps", "top-k"],
)
def test_precode_is_cut_off_at_its_encoder(options):
    decibels, has_labels, found = attack(*victim([PRECODE], [3, 0], **options))
    assert decibels > 30
    assert has_labels
    assert "after the model's private noise" in found.details["ignored"][0]


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(192, 9), nn.Linear(9, 9), nn.Linear(9, 5)

    def forward(self, images):
        hidden = self.first(images.flatten(1))
        return self.head(self.second(hidden)) + hidden[:, :5]


def test_a_tensor_that_also_acts_around_the_cut_is_left_out():
    cut = find_cut(victim([PRECODE], [1], model=Skipping)[1])
    assert {name.rpartition(".")[0] for name in cut.tensors} == {"second", cut.layer}
    assert cut.layer == "head.bottleneck.encoder"


@pytest.mark.parametrize("grant", [False, True])
def test_mixup_is_undone_from_its_soft_labels(grant):
    examples, seen = victim(["mixup"], [3, 0, 1, 4], grant=grant)
    blends, _ = seen.channel.defences[0].defend_batch(
        examples.pixels(), examples.labels, torch_stream(1, "client")
    )
    nearest = torch.stack([psnr(blends, image).max() for image in examples.pixels()])
    decibels, has_labels, found = attack(examples, seen, 150)
    assert decibels > nearest.mean() + 8
    assert has_labels
    assert not found.details["ignored"]


def test_partners_of_one_class_are_told_apart_by_their_edges():
    images, labels = torch.rand(6, 3, 16, 16), one_hot(torch.tensor([0, 0, 0, 1, 1, 2])).float()
    mixing = 0.7 * torch.eye(6) + 0.3 * torch.eye(6)[[1, 3, 2, 5, 0, 4]]
    found = unblended(torch.tensordot(mixing, images, 1), mixing @ labels)
    assert psnr(found, images).min() > 40


def test_soft_labels_that_lead_to_impossible_images_change_nothing():
    images = torch.rand(2, 3, 8, 8)
    assert unblended(images, torch.tensor([[0.6, 0.4], [0.4, 0.6]])).equal(images)


def test_soteria_is_replayed_with_the_mask_that_the_message_shows():
    examples, seen = victim(["soteria"], [2, 4])
    torch.testing.assert_close(Replay(informed(seen))(examples), seen.update)
    assert not Replay(seen)(examples)["6.weight"].allclose(seen.update["6.weight"], atol=1e-6)
    assert attack(examples, seen)[0] > 22


@pytest.mark.parametrize("labels", [[2], [2, 4, 1]])
@pytest.mark.parametrize("widths", [[128], [128, 64]])
def test_pixels_that_soteria_hid_are_never_called_verified(labels, widths):
    _, seen = victim(["soteria"], labels, model={"name": "mlp", "widths": widths})
    assert not attacks.invert(seen, method="closed-form").details["verified"]


@pytest.mark.parametrize("later", [[], [{"name": "noise", "std": 1e-9}]], ids=["alone", "noise"])
def test_the_layer_after_soteria_gives_the_images(later):
    examples, seen = victim(
        ["soteria", *later], [2, 4, 1], model={"name": "mlp", "widths": [128, 64]}
    )
    found = attacks.invert(seen, method="closed-form")
    assert found.details["from_features"]
    for image in examples.pixels():
        assert psnr(found.inputs, image).max() > psnr(torch.full_like(found.inputs, 0.5), image)[0]


def test_soteria_on_a_later_layer_leaves_the_first_one_verified():
    later = {"name": "soteria", "layer": "3"}
    examples, seen = victim([later], [2, 4, 1], model={"name": "mlp", "widths": [128, 64]})
    found = attacks.invert(seen)
    assert found.details["verified"]
    assert min(psnr(found.inputs, image).max() for image in examples.pixels()) > 60


def test_a_mask_that_noise_hides_is_not_read():
    _, seen = victim(["soteria", "noise"], [2])
    assert informed(seen) is seen


def test_pruning_is_matched_under_its_mask():
    assert attack(*victim(["prune"], [2]))[0] > 30
