"""The contracts of a `Defence` and a `Compressor`."""

import math
from collections.abc import Callable

import torch

from meta import Params

from ..channel.channel import Channel
from ..channel.compressor import COMPRESSORS, Compressor
from ..channel.defences import DEFENCES, TRAINING_STAGES, Defence
from ..core.randomness import torch_stream
from ..models.state import trainable_parameters
from ..privacy.distortion import Stage
from ..privacy.events import Clipping, GaussianNoising
from .promises import (
    alike,
    check_settings,
    copied,
    depends_on,
    promise,
    small_federation,
    true_guess,
    under_global_seed,
)


def check_defence(defence: Defence) -> None:
    """Check that a defence changes no argument, can be differentiated, and is as it declares."""
    check_settings(DEFENCES, defence)
    if defence.overrides("defend_model"):
        _check_model_stage(defence)
    if defence.overrides("defend_model", *TRAINING_STAGES):
        _check_training_stages(defence)
    if defence.overrides("apply"):
        _check_stage(defence, Channel(defences=[defence]), lambda _: defence.stand_in)


def check_compressor(compressor: Compressor) -> None:
    """Check that a compressor changes no argument, has a true stand-in, and is as it declares."""
    check_settings(COMPRESSORS, compressor)

    def stand_in(update: Params) -> Callable[[Params], Params]:
        payload = compressor.compress(update, torch_stream(0, "contract"))
        imitate = compressor.stand_in(payload)
        promise(
            not _has_stand_in(compressor)
            or alike(imitate(update), compressor.decompress(payload), 1e-4),
            "The stand-in must take the true update to the received one.",
        )
        return imitate

    _check_stage(compressor, Channel(compressor=compressor), stand_in)
    _check_parts_of_a_payload(compressor)


def _check_parts_of_a_payload(compressor: Compressor) -> None:
    generator = torch_stream(0, "contract")
    update = {f"{n}.weight": torch.randn(100, 100, generator=generator) for n in ("fc", "fc2")}
    payload = compressor.compress(update, generator)
    whole = compressor.decompress(payload)
    promise(
        alike(dict(compressor.decompress_from_state_dict(payload)), whole),
        "decompress_from_state_dict must yield what decompress returns.",
    )
    module = compressor.decompress_module_from_state_dict("fc", payload)
    promise(
        alike(module, {"fc.weight": whole["fc.weight"]}),
        "decompress_module_from_state_dict must return that module's part of what decompress does.",
    )


def _has_stand_in(compressor: Compressor) -> bool:
    names = "imitate", "imitate_all", "stand_in"
    return any(getattr(type(compressor), n) is not getattr(Compressor, n) for n in names)


def _check_stage(
    stage: Stage, channel: Channel, stand_in: Callable[[Params], Callable[[Params], Params]]
) -> None:
    generator = torch_stream(0, "contract")
    update = {
        "weight": torch.randn(100, 100, generator=generator),
        "bias": torch.randn(100, generator=generator),
    }
    given = copied(update)

    def through() -> Params:
        payload, _ = channel.send(update, origin="", seed=0)
        return channel.receive(payload, origin="", like=given)

    received = under_global_seed(0, through)
    promise(alike(update, given), "It must leave the update that it is given as it is.")
    promise(
        alike(received, under_global_seed(1, through)),
        "It must draw from the generator that it is given, and keep nothing between calls.",
    )
    guess = {name: tensor.clone().requires_grad_() for name, tensor in given.items()}
    promise(
        all(tensor.requires_grad for tensor in stand_in(given)(guess).values()),
        "The stand-in must be differentiable.",
    )
    _check_declarations(stage, _flat(given), _flat(received))


def _check_declarations(stage: Stage, sent: torch.Tensor, received: torch.Tensor) -> None:
    distortion, event = stage.distortion(), stage.privacy_event()
    if isinstance(event, Clipping):
        promise(received.norm() <= event.norm * (1 + 1e-5), "It must clip to the norm it declares.")
    if isinstance(event, GaussianNoising):
        std = float((received - sent).std())
        promise(math.isclose(std, event.std, rel_tol=0.05), "It must add the noise it declares.")
    if distortion.unknown or distortion.rounded or distortion.projected:
        return
    if distortion.masked:
        sent = sent * (received != 0)
    if distortion.scaled:
        sent = sent * (received @ sent / (sent @ sent)).clamp(min=0)
    left = float((received - sent).square().mean().sqrt())
    promise(
        math.isclose(left, distortion.noise, rel_tol=0.05, abs_tol=1e-2 * float(received.std())),
        f"It declares {distortion}, and did something else. Declare Distortion(unknown=True).",
    )


def _check_model_stage(defence: Defence) -> None:
    federation = small_federation(defences=[defence])
    inputs = federation.draw(0, 1).batch()[0]

    @torch.no_grad()
    def evaluate() -> Params:
        return {"outputs": federation.new_model().eval()(inputs)}

    promise(
        alike(under_global_seed(0, evaluate), under_global_seed(1, evaluate)),
        "Its model must be the same for one seed, and draw nothing in eval mode.",
    )


def _check_training_stages(defence: Defence) -> None:
    federation = small_federation(defences=[defence])
    examples, training = federation.draw(0, 1), federation.training
    given = copied(examples.truth())

    def train() -> Params:
        model, secret = federation.new_model(), torch_stream(0, "contract")
        training.run(model, examples, secret=secret, defences=[defence])
        return copied(trainable_parameters(model))

    weights = under_global_seed(0, train)
    promise(alike(examples.truth(), given), "It must leave the client's examples as they are.")
    promise(all(t.isfinite().all() for t in weights.values()), "Training with it must stay finite.")
    # Its layers draw from torch's own generator, which a client seeds.
    other_seed = 0 if defence.overrides("defend_model") else 1
    promise(
        alike(weights, under_global_seed(other_seed, train)),
        "It must draw from the generator that it is given, and keep nothing between steps.",
    )
    guess, inputs = true_guess(federation)
    replayed = training.replay(federation.new_model(), guess, defences=[defence])
    promise(
        depends_on(replayed, inputs),
        "An attacker must be able to differentiate through it, or it will look stronger than it "
        "is. Where it detaches, use `x + (defended - x).detach()`.",
    )


def _flat(tensors: Params) -> torch.Tensor:
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()
