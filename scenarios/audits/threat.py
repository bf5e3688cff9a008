"""An Observation's threat model, in plain words."""

from torch.nn.functional import cross_entropy

from attacks.replay import approximations
from attacks.stand_in import unmodelled
from harness.algorithms.algorithm import ALGORITHMS
from harness.channel.compressor import COMPRESSORS
from harness.channel.defences import DEFENCES, Defence
from harness.observation import Observation
from harness.tasks.task import TASKS, Task
from harness.training.rules import RULES

from ..views.formats import component_text, counted

_STAGES = {
    "defend_model": "the model",
    "defend_batch": "each batch",
    "defend_gradient": "each gradient",
    "apply": "its update",
}
_SERVERS = {
    False: "The attacker is a server that follows the protocol.",
    True: "The attacker is a server that chooses the weights, and leaves the architecture alone.",
}
_SIDE_MESSAGE = "That is a side message, which the client's own code made and no aggregator used."


def threat_model(observation: Observation) -> list[str]:
    """Sentences on what the attacker knew, and what it did not."""
    channel = observation.channel
    sentences = [
        f"{_SERVERS[observation.crafted]} It knows the model and the weights that it sent, and "
        f"reads one message of {len(observation.payload):,} bytes.",
        *[_SIDE_MESSAGE] * (observation.probe or observation.crafted),
        _client(observation),
        f"The client's loss is {_loss(observation)}.",
    ]
    if (algorithm := observation.algorithm) is not None:
        text = component_text(ALGORITHMS.describe(algorithm))
        sentences.append(f"The client ran the algorithm {text}, whose code the attacker knows.")
    if observation.clients is not None:
        sentences.append(
            f"The message is the weighted sum of {counted(len(observation.clients), 'client')}, as "
            "under secure aggregation, and the attacker sees none of their own. It knows how they "
            f"share those {observation.inputs.noun}s ({', '.join(map(str, observation.clients))}). "
            "Each trained and applied any defence by itself."
        )
    stages = [_defence(defence) for defence in channel.defences]
    sentences.append(
        f"The client applied {', then '.join(stages) or 'no defence'}, and encoded the result "
        f"as {component_text(COMPRESSORS.describe(channel.compressor))}."
    )
    if observation.statistics is not None:
        sentences.append("The attacker has the BatchNorm statistics that the client's steps left.")
    is_told = observation.labels is not None
    sentences.append(f"The attacker is {'also' if is_told else 'not'} told the labels.")
    sentences.append("It never sees the client's data or random numbers.")
    sentences += unmodelled(observation)
    reasons = approximations(observation)
    return [*sentences, "Its replay may be approximate.", *reasons] if reasons else sentences


def _loss(observation: Observation) -> str:
    loss_fn = observation.loss_fn
    if isinstance(loss_fn, Task):
        return f"that of the task {component_text(TASKS.describe(loss_fn))}"
    if loss_fn is cross_entropy:
        return "cross-entropy"
    return getattr(loss_fn, "__name__", type(loss_fn).__name__)


def _defence(defence: Defence) -> str:
    targets = " and ".join(text for stage, text in _STAGES.items() if defence.overrides(stage))
    return f"{component_text(DEFENCES.describe(defence))} to {targets}"


def _client(observation: Observation) -> str:
    inputs, training = observation.inputs, observation.training
    count = inputs.known_count
    data = counted(count, inputs.noun) if count else f"some number of {inputs.noun}s"
    mode = "train mode" if observation.model.training else "eval mode"
    if others := sum(m.training != observation.model.training for m in observation.model.modules()):
        mode += f" but for {counted(others, 'module')}"
    if training is None:
        return f"It knows that the message is one gradient on {data}, taken in {mode}."
    batches = f"in batches of up to {training.batch_size}" if training.batch_size else "at once"
    rule = RULES.describe(training.rule)
    return (
        f"It knows that the client trained on {data}, {batches}, in {mode}, for "
        f"{counted(training.epochs, 'epoch')} of {training.optimizer.optimizer} at rate "
        f"{training.optimizer.learning_rate:g}"
        + ("." if rule["name"] == "plain" else f", following {component_text(rule)}.")
    )
