"""Images: their default attack, their scores, and when they count as leaked."""

from statistics import fmean

import torch
from scipy.stats import binom

from harness.observation import Observation
from meta import Params

from ..attack import Budget, Reconstruction
from ..layers.strongest import strongest
from ..modality import LUCK, MODALITIES, Leakage, Modality, Scores
from . import domain  # noqa: F401
from .matching import GradientMatching
from .scoring import score_images

_DECIBELS_OVER, _SSIM_OVER = 3.0, 0.2
_NEAR_COPY_DECIBELS = 30.0


@MODALITIES.register("images")
class Images(Modality):
    """Images, scored by PSNR and SSIM beside the mean public image.

    A message is broken if one reconstruction is nearer to its original than to any other image of
    the batch or the public pool, and also beats the mean public image by 3 dB of PSNR or 0.2 of
    SSIM. The pool is up to 500 test images and 8 MiB, with no copy of a private one.

    A class's mean image sometimes passes that test, and labels often leak where images do not. So
    messages leak only if one such reconstruction reaches 30 dB, or if labels and luck would seldom
    give so many. That is a binomial test over all their images, each with the chance `r / (r +
    pool)`, where `r` is the number of classes plus the message's images, minus one. With a tiny
    pool, only 30 dB counts.
    """

    leakage = Leakage("psnr", "most_leaked_psnr", "ssim")
    scale_invariant = "inverting-gradients"

    def attack(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        return strongest(observation, budget, seed, GradientMatching())

    def score(self, found: Reconstruction, truth: Params) -> Scores:
        return _score(found, truth, lpips=False)

    def score_with_lpips(self, found: Reconstruction, truth: Params) -> Scores:
        return _score(found, truth, lpips=True)

    def is_broken(self, scores: Scores) -> bool:
        return bool(likenesses(scores))

    def leaks(self, messages: list[Scores], classes: int, luck: float = LUCK) -> bool:
        found = [image for scores in messages for image in likenesses(scores)]
        if any(image["psnr"] >= _NEAR_COPY_DECIBELS for image in found):
            return True
        # A class's mean image has only that class's share of the pool to beat.
        chances = [
            (rivals := max(classes, 1) - 1 + len(scores["images"])) / (rivals + scores["pool_size"])
            for scores in messages
            for _ in scores["images"]
        ]
        return bool(found and binom.sf(len(found) - 1, len(chances), fmean(chances)) < luck)

    def without_victims_in_public(self, truth: Params) -> Params:
        if "public/pool" not in truth:
            return truth
        pool = truth["public/pool"].cpu()
        pixels = (pool / 255 if pool.dtype == torch.uint8 else pool).flatten(1).float()
        victims = truth["inputs"].cpu().flatten(1).float()
        # Only images of equal brightness are compared, since a client may hold thousands.
        rows, alike = ((pixels.mean(1)[:, None] - victims.mean(1)).abs() < 1e-5).nonzero().T
        is_public = torch.ones(len(pool), dtype=torch.bool)
        for row in rows.unique():
            is_public[row] = ((victims[alike[rows == row]] - pixels[row]).abs() > 1e-6).any(1).all()
        return truth | {"public/pool": pool[is_public]}


def _score(found: Reconstruction, truth: Params, lpips: bool) -> Scores:
    mean, pool = truth["public/mean_image"], truth.get("public/pool")
    images, labels = truth["inputs"], truth["labels"]
    return score_images(found, images, labels, mean_image=mean, pool=pool, lpips=lpips)


def likenesses(scores: Scores) -> list[Scores]:
    """The scores of the images that make a message count as broken."""
    return [
        image
        for image in scores["images"]
        if image.get("identified", True)
        and (
            image["psnr"] >= image["baseline_psnr"] + _DECIBELS_OVER
            or (image["ssim"] or 0) >= (image["baseline_ssim"] or 0) + _SSIM_OVER
        )
    ]
