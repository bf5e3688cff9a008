"""Telling a message that hides its data from a search that failed."""

import pytest
import torch
from victims import examples_of, gradient_victim, small_cnn

import harness
from attacks.explanation import FAR_BETTER, Explanation
from harness.modalities.images.examples import ImageExamples


class NoiseOnTheHead(harness.Defence):
    def apply(self, update, generator):
        head = update["3.weight"]
        return update | {"3.weight": head + 100 * torch.randn(head.shape, generator=generator)}

    def distortion(self):
        return harness.Distortion(noise=100)


def explained(**channel):
    seen, images, labels = gradient_victim(small_cnn(), 2, channel=harness.Channel(**channel))
    truth = ImageExamples(images, labels, seen.inputs)
    return Explanation(seen, truth), truth


@pytest.mark.parametrize(
    "channel",
    [{}, {"compressor": {"name": "topk", "ratio": 0.1}}, {"defences": [NoiseOnTheHead()]}],
    ids=["dense", "top-k", "one tensor drowned"],
)
def test_where_the_message_holds_the_data_a_wrong_guess_is_a_failed_search(channel):
    explanation, truth = explained(**channel)
    assert explanation.is_modelled()
    assert explanation.truth_advantage(examples_of(2)) > FAR_BETTER
    assert explanation.truth_advantage(None) > FAR_BETTER
    assert explanation.truth_advantage(truth) == 1


def test_under_strong_noise_the_truth_explains_no_more_than_any_guess():
    explanation, _ = explained(defences=[{"name": "noise", "std": 5}])
    assert explanation.is_modelled()
    assert explanation.truth_advantage(examples_of(2)) < 1.01


def test_a_client_that_did_something_else_is_not_modelled_behind_a_little_noise():
    channel = harness.Channel(defences=[{"name": "noise", "std": 1e-4}])
    seen, _, _ = gradient_victim(small_cnn(), 2, channel=channel)
    assert not Explanation(seen, examples_of(2, labels=torch.tensor([0, 1]))).is_modelled()
