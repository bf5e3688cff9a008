"""What the stages of a client declare that they do to its message."""

from functools import reduce

import torch

from harness.algorithms.algorithm import ALGORITHMS, ClientAlgorithm
from harness.channel.compressor import COMPRESSORS, Compressor
from harness.channel.defences import DEFENCES, TRAINING_STAGES, Defence
from harness.channel.messages import joined
from harness.observation import Observation
from harness.privacy.distortion import Distortion, Stage
from harness.training.rules import RULES, Rule
from meta import Params

from .derived import Derived


def stages(observation: Observation) -> list[Stage]:
    """All that lies between the client's examples and its message."""
    rule, channel = observation.training and observation.training.rule, observation.channel
    found = rule, observation.algorithm, *channel.defences, channel.compressor
    return [stage for stage in found if isinstance(stage, Stage)]


def distortion_of(observation: Observation) -> Distortion:
    local = (s for s in stages(observation) if not isinstance(s, Defence | Compressor))
    declared = [*(stage.distortion() for stage in local), observation.channel.distortion()]
    return reduce(Distortion.then, declared)


def alters_training(stage: Stage) -> bool:
    """Whether it adds code to the client's `LocalTraining`, which sees the examples."""
    if isinstance(stage, Defence):
        return stage.overrides(*TRAINING_STAGES)
    return isinstance(stage, ClientAlgorithm)


def described(stage: Stage) -> str:
    """Such as "the defence 'clip'"."""
    if isinstance(stage, Derived):
        return stage.source
    if isinstance(stage, Defence):
        return f"the defence {DEFENCES.name_of(stage)!r}"
    if isinstance(stage, Compressor):
        return f"the compressor {COMPRESSORS.name_of(stage)!r}"
    if isinstance(stage, Rule):
        return f"the rule {RULES.name_of(stage)!r}"
    assert isinstance(stage, ClientAlgorithm)
    return f"the client algorithm {ALGORITHMS.name_of(stage)!r}"


def compression_error(observation: Observation) -> dict[str, float]:
    """The root mean square by which compression moves each tensor's entries, found by trial."""
    compressor = observation.channel.compressor
    generator = torch.Generator().manual_seed(0)
    similar = _similar(observation.update, generator)
    passed = compressor.decompress(compressor.compress(similar, generator))
    errors = {name: passed[name].to(t) - t for name, t in similar.items()}
    if observation.channel.distortion().masked and compressor.distortion().masked:
        errors = {name: error[passed[name] != 0] for name, error in errors.items()}
    return {name: rms(error) if error.numel() else 0.0 for name, error in errors.items()}


def channel_error(observation: Observation) -> dict[str, float]:
    """The same for the whole channel, which a decoding defence makes more than its stages' sum."""
    channel, generator = observation.channel, torch.Generator().manual_seed(0)
    similar = _similar(joined(observation.update, observation.extras), generator)
    passed = channel.receive(channel.send(similar, origin="", seed=0)[0], origin="", like=similar)
    return {name: rms(passed[name].to(t) - similar[name]) for name, t in observation.update.items()}


def _similar(update: Params, generator: torch.Generator) -> Params:
    """A similar update suffers a similar loss. The received one itself would pass unchanged."""
    return {
        name: t + 0.1 * rms(t) * torch.randn(t.shape, generator=generator).to(t)
        for name, t in update.items()
    }


def rms(tensor: torch.Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())
