"""LPIPS, from torchmetrics.

Zhang et al., "The Unreasonable Effectiveness of Deep Features as a Perceptual Metric", 2018.
"""

import pickle
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from harness.core.errors import InputError, import_extra
from harness.core.randomness import borrowed_torch_generator

_LEAST_SIDE = 64
"""The size of the patches that LPIPS was fitted on. AlexNet cannot take much less."""


@cache
def perceptual_metric() -> nn.Module:
    """Loads the network once. torchvision downloads AlexNet's weights if it does not have them."""
    library = import_extra("torchmetrics.image.lpip", "lpips", "LPIPS")
    try:
        with borrowed_torch_generator(0):
            return library.LearnedPerceptualImagePatchSimilarity("alex", normalize=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        from torchvision.models import AlexNet_Weights

        raise InputError(
            f"LPIPS needs AlexNet's weights, which could not be downloaded or read: {error}. "
            f"Put {AlexNet_Weights.DEFAULT.url} into {torch.hub.get_dir()}/checkpoints, "
            "or score without LPIPS."
        ) from None


@torch.no_grad()
def perceptual_distance(images: Tensor, truth: Tensor) -> Tensor:
    """Of each pair of images, for pixels in [0, 1]."""
    metric = perceptual_metric()
    pairs = zip(_prepared(images).split(1), _prepared(truth).split(1), strict=True)
    distances = torch.stack([metric(*pair) for pair in pairs])
    metric.reset()  # type: ignore[operator]
    return distances


def _prepared(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        images = images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    factor = max(1, -(-_LEAST_SIDE // min(images.shape[2:])))
    return interpolate(images.float(), scale_factor=factor, mode="bilinear").clamp(0, 1)
