"""How close a reconstruction is to the truth, beside what an attacker with no update gets."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from skimage.metrics import structural_similarity
from torch import Tensor

from harness.core.errors import InputError
from harness.core.memory import check_memory

from ..attack import UNKNOWN_LABEL, Reconstruction
from .perceptual import perceptual_distance

MAX_PSNR = 120.0
"""Stands for an exact match, whose PSNR is infinite."""
_TIE = 1e-13


def psnr(images: Tensor, truth: Tensor) -> Tensor:
    """Of each image, in dB, for pixels in [0, 1]."""
    error = (images.double() - truth.double()).square().mean((-3, -2, -1))
    return (-10 * error.log10()).clamp(max=MAX_PSNR)


def ssim(image: Tensor, truth: Tensor) -> float | None:
    """scikit-image's SSIM, with a 7-pixel window or the largest that fits. None below 3 pixels."""
    side = min(7, *truth.shape[1:])
    if side < 3:
        return None
    pair = image.double().numpy(), truth.double().numpy()
    window = side - 1 + side % 2
    return float(structural_similarity(*pair, win_size=window, data_range=1, channel_axis=0))


def score_images(
    reconstruction: Reconstruction,
    images: Tensor,
    labels: Tensor,
    *,
    mean_image: Tensor,
    pool: Tensor | None = None,
    lpips: bool = False,
) -> dict[str, Any]:
    """Score rebuilt images against the true ones, beside the mean public image.

    Images are matched one to one, for the highest total PSNR. A low score shows that this attack
    failed, not that the images are private. The result holds these JSON values:

    - `psnr`: the mean peak signal-to-noise ratio in dB, where higher is closer. It stops at 120.
    - `ssim`: the mean structural similarity, from scikit-image, where 1 is identical.
    - `lpips`, if asked for: the mean distance between AlexNet's features, where lower is closer.
    - Each of those with the prefix `baseline_`, for the mean public image, and with `most_leaked_`
      and `least_leaked_`, for the extremes of the batch.
    - `label_accuracy`: the share of the labels that was found, in any order, or None unless they
      are whole numbers. A row of several labels counts if all are right. An even guess does well on
      a large, balanced batch.
    - `target_error`, for floating-point targets: their mean absolute error, image by image.
    - `identified`: the share of reconstructions that are nearer to their own original than to any
      other image of the pool or the batch. Blind guesses get at most `identified_chance`, which is
      the batch's size over that of the batch and the pool. `pool_size` is the size of the pool.
    - `images`: the scores of each true image, and the index of its match.

    Args:
        reconstruction: The attack's result.
        images: The true pixels, in [0, 1].
        labels: The true labels.
        mean_image: The mean public image, which is what an attacker with no update would guess.
        pool: Public images, as bytes or in [0, 1]. Copies of the true ones are left out.
        lpips: Add LPIPS, which needs the `lpips` extra. Images under 64 pixels are enlarged first,
            and torchvision downloads AlexNet's weights on first use.
    """
    guess, images = reconstruction.inputs.detach().cpu(), images.detach().cpu()
    if guess.shape != images.shape:
        raise InputError(f"The truth has shape {tuple(images.shape)}, not {tuple(guess.shape)}.")
    if len(labels) != len(images):
        raise InputError(f"There are {len(labels)} true labels for {len(images)} images.")
    if not guess.isfinite().all():
        raise InputError("The reconstruction holds NaN or infinity.")
    _check_pixels(images, "true")
    check_memory(
        8 * (3 * len(images) ** 2 + 6 * images.numel()),
        f"Scoring {len(images):,} images",
        "Score a smaller message: --max-examples in a federation, or --examples.",
    )
    costs = _squared_errors(images, guess).clamp_(min=10 ** (-MAX_PSNR / 10)).log10_()
    matches = linear_sum_assignment(costs.numpy())[1].tolist()
    guess, baseline = guess[matches], mean_image.cpu().expand_as(images)

    columns: dict[str, list[Any]] = {}
    for prefix, candidates in (("", guess), ("baseline_", baseline)):
        columns[f"{prefix}psnr"] = psnr(candidates, images).tolist()
        columns[f"{prefix}ssim"] = list(map(ssim, candidates, images))
        if lpips:
            columns[f"{prefix}lpips"] = perceptual_distance(candidates, images).tolist()
    scores: dict[str, Any] = {key: _reduced(fmean, values) for key, values in columns.items()}
    for key, most, least in (("psnr", max, min), ("ssim", max, min), ("lpips", min, max)):
        if key in columns:
            scores[f"most_leaked_{key}"] = _reduced(most, columns[key])
            scores[f"least_leaked_{key}"] = _reduced(least, columns[key])
    scores |= _label_scores(reconstruction.labels, labels, matches)

    others = images[:0] if pool is None else _without(pool.cpu(), images)
    scores |= {"identified": None, "identified_chance": None, "pool_size": len(others)}
    if len(others):
        columns["identified"] = _identified(guess, images, others).tolist()
        scores["identified"] = fmean(columns["identified"])
        # Matching hands a blind guess to whichever true image it happens to lie nearest to.
        scores["identified_chance"] = len(images) / (len(images) + len(others))
    rows = [
        {"match": match} | {key: values[index] for key, values in columns.items()}
        for index, match in enumerate(matches)
    ]
    return scores | {"images": rows}


def _check_pixels(images: Tensor, kind: str) -> None:
    if not ((images > -1e-4) & (images < 1 + 1e-4)).all():
        raise InputError(f"The {kind} pixels must lie in [0, 1]. Pass them before normalisation.")


def _reduced(reduce: Callable[[list[Any]], float], values: list[Any]) -> float | None:
    return None if None in values else reduce(values)


def _label_scores(found: Tensor, labels: Tensor, matches: list[int]) -> dict[str, float | None]:
    """Whole numbers are labels, which are found or not. Other targets are missed by some amount."""
    found, labels = (t.detach().cpu().reshape(len(labels), -1) for t in (found, labels))
    if found.shape[1] > 1 == labels.shape[1]:
        found = found.argmax(1, keepdim=True)
    elif labels.shape[1] > 1 == found.shape[1] and (labels.sum(1) == 1).all():
        labels = labels.argmax(1, keepdim=True)
    scores: dict[str, float | None] = {"label_accuracy": None}
    is_unknown = not found.is_floating_point() and (found == UNKNOWN_LABEL).all()
    if found.shape != labels.shape or (is_unknown and labels.is_floating_point()):
        return scores
    if labels.is_floating_point():
        scores["target_error"] = float((found[matches] - labels).abs().double().mean())
    if (labels.double() == labels.double().round()).all():
        own, true = (Counter(map(tuple, t.double().round().tolist())) for t in (found, labels))
        scores["label_accuracy"] = (own & true).total() / len(labels)
    return scores


def _squared_errors(images: Tensor, others: Tensor) -> Tensor:
    """The mean for each pair, as one matrix product. Doubles keep it within `_TIE`."""
    own, other = images.flatten(1).double(), others.flatten(1).double()
    return torch.cdist(own, other, compute_mode="use_mm_for_euclid_dist").square_() / own.shape[1]


def _without(pool: Tensor, images: Tensor) -> Tensor:
    if pool.shape[1:] != images.shape[1:]:
        shapes = tuple(pool.shape[1:]), tuple(images.shape[1:])
        raise InputError("The pool's images have shape {}, not {}.".format(*shapes))
    pool = pool / 255 if pool.dtype == torch.uint8 else pool
    _check_pixels(pool, "pool's")
    return pool[(_squared_errors(pool, images) > 1e-12).all(1)]


def _identified(guess: Tensor, images: Tensor, others: Tensor) -> Tensor:
    to_batch = _squared_errors(guess, images)
    own = to_batch.diagonal()
    return (own <= to_batch.amin(1) + _TIE) & (own + _TIE < _squared_errors(guess, others).amin(1))
