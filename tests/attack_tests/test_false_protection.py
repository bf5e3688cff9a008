"""Defences that only look like noise, or that say what they do not do."""

from typing import Any

import pytest
import torch
from own_defences import Each, drawn, public
from victims import gradient_victim, small_cnn

from attacks.explanation import Explanation
from attacks.stand_in import undone, unmodelled
from harness import Channel, Defence, Distortion, ImageExamples
from harness.channel.compressor import Compressor


class Declared(Each):
    says: Any = Distortion(noise=1.0)

    def distortion(self):
        return self.says


class FalseStandIn(Compressor):
    compression_param_names = ("values",)

    def encode(self, tensor, generator):
        return {"values": tensor * public(tensor).sign()}

    def decode(self, parts, shape):
        return parts["values"]

    def imitate(self, encoded):
        return lambda tensor: tensor


def victim(**channel):
    torch.manual_seed(0)
    return gradient_victim(small_cnn(), 2, channel=Channel(**channel))


def of_rank_one(tensor, generator):
    left, right = drawn(tensor.reshape(len(tensor), -1)[:, :1], generator), tensor[0].flatten()
    return (left * drawn(right, generator)).view(tensor.shape)


def laplace(tensor, generator):
    sizes = torch.empty_like(tensor).exponential_(generator=generator)
    return sizes * drawn(tensor, generator).sign() / 2**0.5


@pytest.mark.parametrize(
    "channel",
    [
        {"defences": [Declared(change=lambda t, _: t + public(t))]},
        {"compressor": FalseStandIn()},
    ],
    ids=["noise with a fixed seed", "a false stand-in"],
)
def test_a_false_declaration_is_seen_through(channel):
    found = undone(victim(**channel)[0]).update
    torch.testing.assert_close(found, victim()[0].update, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", [Each, Declared])
@pytest.mark.parametrize(
    ("noise", "pattern"),
    [
        (lambda t, g: drawn(t, g).sign(), "few values"),
        (lambda t, g: drawn(t, g) * (drawn(t, g) > 0) * 2**0.5, "spares some"),
        (lambda t, g: drawn(t, g) * (drawn(t, g) > -2), "spares some"),
        (lambda t, g: drawn(t, g) / drawn(t, g), "far weaker"),
        (of_rank_one, "correlated"),
        (drawn, None),
        (laplace, None),
        (lambda t, g: (torch.rand(t.shape, generator=g) - 0.5) * 12**0.5, None),
    ],
)
def test_only_noise_without_a_pattern_is_taken_for_noise(kind, noise, pattern):
    said = unmodelled(victim(defences=[kind(change=lambda t, g: t + noise(t, g))])[0])
    assert [pattern in sentence for sentence in said] == ([True] if pattern else [])


def test_one_secret_seed_for_all_tensors_is_noticed():
    class Reseeded(Defence):
        def apply(self, update, generator):
            seed = int(torch.randint(2**62, (), generator=generator))
            return {n: t + drawn(t, torch.Generator().manual_seed(seed)) for n, t in update.items()}

    (sentence,) = unmodelled(victim(defences=[Reseeded()])[0])
    assert "from one tensor to another" in sentence


def test_the_error_of_a_stand_in_does_not_pass_for_noise():
    class Misleading(Declared):
        def stand_in(self, update):
            return {name: -tensor for name, tensor in update.items()}

        def distortion(self):
            return Distortion(rounded=True)

    seen, images, labels = victim(defences=[Misleading(change=lambda t, _: t.half().float())])
    assert not Explanation(seen, ImageExamples(images, labels, seen.inputs)).is_modelled()
