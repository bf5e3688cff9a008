"""Find a vision transformer's patch and position embeddings, and solve their update for one image.

A position embedding is added to each token, so its gradient is the error at that token. The patch
embedding's gradient is `errors^T patches`, in which only the patches are then unknown. The attack
finds both embeddings by a trial on a made-up image, whatever their names. Both must be trained.

For one image with no more patches than the model is wide, least squares gives the patches with no
search, and `details["patches_solved"]` is set. Dropout, clipping and several steps of SGD do no
harm. The solution is kept only if the spare equations put its error below about 0.03 a pixel.

For several images, only the two embeddings and the head are matched, with a variance for each
position and without L-BFGS. Vivid images come back less sharp than flat ones, because layer norm
shrinks their errors. Under an adaptive optimizer, or a channel that spoils the solution, every
tensor is matched, as for any model.

Lu, Zhang, Zhao, He and Cheng, "APRIL: Finding the Achilles' Heel on Privacy for Vision
Transformers", 2022, solve the first attention layer from the same errors.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from harness.core.randomness import borrowed_torch_generator
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.observation import Observation

from .errors import heads_of, joined
from .gradients import mean_gradient, unshifted_update
from .head import Call, parameter_names, trace

_MOST_PIXEL_ERROR = 0.03
"""About 30 dB. A solution that is less sure than this is left to matching."""


@dataclass(frozen=True, eq=False)
class PatchEmbedding:
    """A first layer that makes a token of each patch, and the table that is added to the tokens.

    Attributes:
        weight: The name of the layer's weight.
        positions: The name of the table.
        rows: The table's rows that belong to patches. Others belong to class tokens.
        sources: For each value of each patch, its place in the flat image, or -1 for padding.
    """

    weight: str
    positions: str
    rows: slice
    sources: Tensor

    def errors(self, table: Tensor) -> Tensor:
        """From the table's gradient, a row for each patch, summed over the images."""
        return table.flatten(0, -2)[self.rows]


@torch.enable_grad()
def find_patch_embedding(model: nn.Module, inputs: ImageInput) -> PatchEmbedding | None:
    """Found by trial on a made-up image, so names play no part."""
    layers = (module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d))
    in_layers = {id(weight) for layer in layers for weight in layer.parameters()}
    trained = trainable_parameters(model)
    tables = [name for name, t in trained.items() if t.dim() > 1 and id(t) not in in_layers]
    if not tables:
        return None
    model = copy_model(model).eval()
    model = model if trained[tables[0]].element_size() >= 4 else model.float()
    like, size = model.get_parameter(tables[0]), torch.Size(inputs.shape).numel()
    with borrowed_torch_generator(0, like.device):
        # No two values are alike, so each one that the layer takes names its own place.
        image = ((1 + torch.randperm(size)) / size).view(1, *inputs.shape).to(like)
        calls = trace(model, image)[0]
        if not calls or (weight := parameter_names(model, calls[0].name)[0]) not in trained:
            return None
        if (sources := _sources(calls[0], image.flatten())) is None:
            return None
        errors, gradients = _errors_at(calls[0].name, model, image, tables)
    for name, gradient in zip(tables, gradients, strict=True):
        if gradient.shape[-1] == errors.shape[1] and errors.any():
            table = gradient.flatten(0, -2)
            for first in range(len(table) - len(errors) + 1):
                rows = slice(first, first + len(errors))
                if (table[rows] - errors).norm() < 1e-3 * errors.norm():
                    return PatchEmbedding(weight, name, rows, sources)
    return None


def solve_patches(seen: Observation, embedding: PatchEmbedding) -> Tensor | None:
    """The pixels of a client's only image, or None unless the equations fix them closely."""
    inputs, sources = seen.inputs, embedding.sources.cpu()
    assert isinstance(inputs, ImageInput)
    update = unshifted_update(seen)
    errors = embedding.errors(mean_gradient(seen, embedding.positions, 1, update)).cpu()
    gradient = mean_gradient(seen, embedding.weight, 1, update).flatten(1).cpu()
    (count, width), is_pixel = errors.shape, sources >= 0
    left, values, right = torch.linalg.svd(errors.T, full_matrices=False)
    if inputs.count != 1 or count > width or not values[-1] > 0:
        return None
    patches = right.T @ (left.T @ gradient / values[:, None])
    flat = patches.new_zeros(torch.Size(inputs.shape).numel())
    flat.scatter_reduce_(0, sources[is_pixel], patches[is_pixel], "mean", include_self=False)
    black, white = (inputs.normalise(flat.new_full((1, *inputs.shape), at)) for at in (0, 1))
    pixels = (flat.view_as(black) - black) / (white - black)
    # The equations that are left over show the noise, and the smallest values magnify it.
    spare = max(width - count, 1) * gradient.shape[1]
    noise = (errors.T @ patches - gradient).norm() / spare**0.5
    doubt = noise * values.pow(-2).mean().sqrt() / (white - black).min()
    outside = (pixels - pixels.clamp(0, 1)).square().mean().sqrt()
    # Noise in the errors lifts their smallest values, and so hides itself from `doubt`.
    is_clear = noise * width**0.5 < values[-1] * patches.square().mean().sqrt() * count**0.5
    return pixels.clamp(0, 1) if is_clear and doubt + outside < _MOST_PIXEL_ERROR else None


def _sources(call: Call, image: Tensor) -> Tensor | None:
    """None unless the layer takes all of the flat `image` as it is, in several patches."""
    layer, taken = call.layer, call.input.detach()
    if isinstance(layer, nn.Conv2d):
        if layer.groups > 1 or isinstance(layer.padding, str) or layer.padding_mode != "zeros":
            return None
        taken = unfold(taken, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
    patches = taken.reshape(-1, taken.shape[-1])
    values, places = image.sort()
    at = torch.searchsorted(values, patches.contiguous()).clamp(max=len(image) - 1)
    sources = places[at].where(patches != 0, -1)
    is_copied = (values[at] == patches) | (patches == 0)
    is_whole = len(sources[sources >= 0].unique()) == len(image)
    return sources if len(patches) > 1 and is_copied.all() and is_whole else None


def _errors_at(
    name: str, model: nn.Module, image: Tensor, tables: list[str]
) -> tuple[Tensor, list[Tensor]]:
    """Under a random loss, a row for each token that the layer makes, and the tables' gradients."""
    layer, made = model.get_submodule(name), []

    def keep(_: nn.Module, __: object, output: Tensor) -> Tensor:
        made.append(output)
        return output.clone()  # The positions may be added in place.

    with layer.register_forward_hook(keep):
        outputs = joined(heads_of(model(image), 1))
    wanted = [made[0], *map(model.get_parameter, tables)]
    errors, *gradients = torch.autograd.grad(
        outputs, wanted, torch.randn_like(outputs), materialize_grads=True
    )
    errors = errors.movedim(-3, -1) if isinstance(layer, nn.Conv2d) else errors
    return errors.flatten(0, -2), gradients
