"""One picture of an attack's result, whatever it rebuilt."""

from typing import Any

from attacks import Reconstruction
from attacks.modality import modality_name
from harness.core.errors import InputError
from meta import Params

from .view import Comparison, view_named


def comparison_png(
    found: Reconstruction, truth: Params | None = None, scores: dict[str, Any] | None = None
) -> bytes:
    """A PNG of the private data beside its reconstruction, or of the latter alone.

    Args:
        found: The attack's result.
        truth: What the true examples' `truth()` returns.
        scores: Such as those of `attacks.score_images` or `attacks.score_graph`.
    """
    modality = _modality(found, truth or {})
    truth = truth and {name: tensor.detach().cpu() for name, tensor in truth.items()}
    picture = view_named(modality).picture(Comparison(found.to("cpu"), truth, scores))
    if picture is None:
        raise InputError(f"The modality {modality!r} has no picture. A run's report shows it.")
    return picture


def _modality(found: Reconstruction, truth: Params) -> str:
    if found.description is not None:
        return modality_name(found.description)
    if found.edge_index is not None or "edge_index" in truth:
        return "graph"
    if found.inputs.dim() == 4:
        return "images"
    raise InputError(
        "This Reconstruction does not say what kind of data it holds. Give it the Observation's "
        "inputs as its description."
    )
