from urllib.error import URLError

import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from attacks import Reconstruction, score_images
from attacks.images.perceptual import perceptual_metric
from harness import InputError


def test_scores_follow_a_one_to_one_matching():
    truth = torch.rand(3, 3, 8, 8)
    guess = (truth[[2, 0, 1]] + 0.05 * torch.randn(3, 3, 8, 8)).clamp(0, 1)
    found = Reconstruction(guess, torch.tensor([1, 1, 5]), "test", 0.0)
    scores = score_images(found, truth, torch.tensor([5, 1, 4]), mean_image=torch.tensor(0.5))
    assert [row["match"] for row in scores["images"]] == [1, 2, 0]
    first = scores["images"][0]
    for key, image in (("psnr", guess[1]), ("baseline_psnr", torch.full((3, 8, 8), 0.5))):
        expected = peak_signal_noise_ratio(truth[0].numpy(), image.numpy(), data_range=1)
        assert first[key] == pytest.approx(expected)
    assert scores["ssim"] > 0.9 > 0.1 > scores["baseline_ssim"]
    assert scores["label_accuracy"] == pytest.approx(2 / 3)


def test_normalised_truth_is_refused():
    found = Reconstruction(torch.rand(1, 1, 8, 8), torch.tensor([0]), "test", 0.0)
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        score_images(found, torch.randn(1, 1, 8, 8), found.labels, mean_image=torch.tensor(0.5))


def score(guess, truth, **options):
    labels = torch.zeros(len(truth), dtype=torch.long)
    found = Reconstruction(guess, labels, "test", 0.0)
    return score_images(found, truth, labels, mean_image=torch.tensor(0.5), **options)


def test_the_extremes_are_the_most_and_least_leaked_images():
    truth = 0.8 * torch.rand(2, 1, 8, 8)
    scores = score(truth + torch.tensor([0.1, 0.01]).view(2, 1, 1, 1), truth)
    found = [scores[key] for key in ("least_leaked_psnr", "psnr", "most_leaked_psnr")]
    assert found == pytest.approx([20, 30, 40])


def test_identification_leaves_the_victims_out_of_the_pool():
    everything = torch.randint(256, (10, 3, 8, 8), dtype=torch.uint8)
    truth = everything[:2] / 255
    scores = score(everything[[0, 5]] / 255, truth, pool=everything)
    assert [row["identified"] for row in scores["images"]] == [True, False]
    assert (scores["identified"], scores["pool_size"]) == (0.5, 8)
    assert score(truth, truth)["identified"] is None
    with pytest.raises(InputError, match="pool's images have shape"):
        score(truth, truth, pool=everything[:, :1])


def test_blind_guesses_are_identified_no_more_often_than_chance():
    runs = [
        score(torch.rand(4, 1, 2, 2), torch.rand(4, 1, 2, 2), pool=torch.rand(36, 1, 2, 2))
        for _ in range(200)
    ]
    share = sum(run["identified"] for run in runs) / len(runs)
    assert runs[0]["identified_chance"] == 0.1
    assert 0.05 < share < 0.12


@pytest.fixture
def offline(monkeypatch):
    """Downloads of weights fail, so that no test reaches the network."""

    def fail(*_, **__):
        raise URLError("no route")

    pytest.importorskip("torchmetrics")
    perceptual_metric.cache_clear()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", fail)
    yield
    perceptual_metric.cache_clear()


@pytest.mark.usefixtures("offline")
def test_lpips_with_a_randomly_initialised_backbone(monkeypatch):
    from torchvision.models import alexnet

    with torch.device("meta"):
        network = alexnet()
    for layer in network.features.to_empty(device="cpu"):
        getattr(layer, "reset_parameters", lambda: None)()
    monkeypatch.setattr("torchvision.models.alexnet", lambda **_: network)
    truth = torch.rand(2, 1, 8, 8)
    guess, generator = torch.stack([truth[0], truth[1] / 2]), torch.get_rng_state()
    scores = score(guess, truth, lpips=True)
    assert scores["most_leaked_lpips"] == 0 < scores["least_leaked_lpips"]
    assert scores["lpips"] < scores["baseline_lpips"]
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.usefixtures("offline")
def test_lpips_says_where_to_put_weights_that_cannot_be_fetched():
    with pytest.raises(InputError, match=r"alexnet.*\.pth into .*checkpoints"):
        score(torch.rand(1, 3, 8, 8), torch.rand(1, 3, 8, 8), lpips=True)
