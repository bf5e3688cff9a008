"""Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018."""

from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from ...modalities.inputs import Inputs
from ...privacy.distortion import Distortion
from ...tasks.mixed import MixedTargets
from .defence import DEFENCES, Defence
from .requirements import require_numbers


@DEFENCES.register("mixup")
class Mixup(Defence):
    """Train on a blend of each batch with a shuffled copy of itself, and blend their losses alike.

    It works on images and tables, under any task, and does nothing to a batch of one example. It
    guarantees nothing. With it DP-SGD has no epsilon, since one example enters two gradients.

    Args:
        alpha: The blend's weight is drawn from Beta(`alpha`, `alpha`), once for each batch. A
            larger value gives more even blends.

    Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018.
    """

    fewest_examples = 2

    alpha: PositiveFloat = 1.0

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        require_numbers(inputs, "mixup blends examples")

    def defend_batch(self, inputs: Any, targets: Tensor, generator: torch.Generator) -> Any:
        if len(inputs) < self.fewest_examples:
            return inputs, targets
        # torch's Beta distribution takes no generator.
        draws = np.random.default_rng(torch.randint(2**62, (4,), generator=generator).tolist())
        weight = float(draws.beta(self.alpha, self.alpha))
        partners = torch.randperm(len(inputs), generator=generator)
        blended = inputs[partners].lerp(inputs, weight)
        return blended, MixedTargets(targets, targets[partners], weight)

    def distortion(self) -> Distortion:
        return Distortion(mixed=True)
