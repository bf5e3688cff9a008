"""Sun et al., "Soteria: Provable Defense against Privacy Leakage in Federated Learning from
Representation Perspective", 2021."""

from collections.abc import Iterator

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import meta
from meta import Params

from ...core.errors import InputError
from ...core.float64 import float64_on_cpu
from ...modalities.inputs import Inputs
from ...privacy.distortion import Distortion
from .defence import DEFENCES, Defence, Step
from .dense_layers import LayerName, calls_of, dense_layers, named_dense_layers
from .prune import Sparsity, lowest
from .requirements import require_numbers


@DEFENCES.register("soteria")
class Soteria(Defence):
    """Prune the representation r that a dense layer takes, in the gradient of that layer's weight.

    A dense layer's gradient shows its input almost plainly. So in every step, Soteria removes the
    entries of r with the largest `|r_i| / ||dr_i / dx||`, which stand for the largest change of the
    example x. The bias and all other layers keep their gradients. It works on images and tables,
    and guarantees nothing. With it DP-SGD has no epsilon, since its mask comes from the batch.

    It differs from the authors' code in two ways. That code takes a backward pass for each entry of
    r, where this estimates all the norms from a few random directions. And for a batch, that code
    sums the examples' ratios, where this takes each norm over the batch, which stays finite where a
    ReLU is off.

    Args:
        sparsity: The fraction of the representation that is pruned.
        layer: The name of the `nn.Linear`. By default it is the first with a trained weight.
        probes: How many random directions estimate the norms, at about one forward pass each. None
            computes them exactly, with a pass for each number of an example.

    Sun et al., "Soteria: Provable Defense against Privacy Leakage in Federated Learning from
    Representation Perspective", 2021.
    """

    sparsity: Sparsity = 0.8
    layer: LayerName = None
    probes: PositiveInt | None = 16

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        require_numbers(inputs, "soteria differentiates by the examples")
        if not self._weights(model).keys() & dense_layers(model, inputs, self.layer, "soteria"):
            raise InputError("defences: soteria needs a dense layer that trains its own weight.")

    def defend_gradient(self, gradient: Params, step: Step) -> Params:
        layers = self._weights(step.model)
        with torch.enable_grad(), calls_of(step.model, layers) as calls:
            inputs = step.inputs.detach().requires_grad_()
            weights = {name: weight.detach() for name, weight in step.weights.items()}
            meta.functional_forward(step.model, weights, inputs.clone())
            layer, representation = calls[0]
            with float64_on_cpu(inputs.device):
                slopes = self._squared_slopes(representation, inputs, step.generator)
                scores = _squares(representation.detach()) / slopes.clamp(min=1e-30)
        name, pruned = layers[layer], lowest(-scores, self.sparsity).to(inputs.device)
        return gradient | {name: gradient[name].masked_fill(pruned, 0)}

    def distortion(self) -> Distortion:
        return Distortion(masked=True)

    def _weights(self, model: nn.Module) -> dict[str, str]:
        """For each layer that it may defend, the name of its weight."""
        trained = {id(w): name for name, w in model.named_parameters() if w.requires_grad}
        layers = named_dense_layers(model, self.layer, "soteria").items()
        return {name: trained[id(m.weight)] for name, m in layers if id(m.weight) in trained}

    def _squared_slopes(self, outputs: Tensor, inputs: Tensor, draws: torch.Generator) -> Tensor:
        """Up to a factor, each column's squared norm of the Jacobian J (Hutchinson, 1989)."""
        # The gradient of v . J^T u by u is J v, for any model that has a second derivative.
        pull = torch.zeros_like(outputs, requires_grad=True)
        (back,) = torch.autograd.grad(outputs, inputs, pull, create_graph=True)
        directions = self._directions(inputs.detach(), draws)
        pushed = (torch.autograd.grad(back, pull, v, retain_graph=True)[0] for v in directions)
        return sum(map(_squares, pushed), outputs.new_zeros((), dtype=torch.float64))

    def _directions(self, like: Tensor, draws: torch.Generator) -> Iterator[Tensor]:
        size = like[0].numel()
        if self.probes is None or size <= self.probes:
            for at in range(size):
                axis = torch.arange(size) == at
                yield axis.view(like.shape[1:]).to(like).expand_as(like)
        else:
            for _ in range(self.probes):
                yield (2 * torch.randint(2, like.shape, generator=draws) - 1).to(like)


def _squares(rows: Tensor) -> Tensor:
    """Summed over the batch."""
    return rows.reshape(-1, rows.shape[-1]).double().square().sum(0)
