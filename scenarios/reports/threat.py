"""An Observation's threat model, in plain words."""

from typing import Any

from attacks.replay import approximations
from harness.channel.compressor import COMPRESSORS
from harness.channel.defences import DEFENCES
from harness.observation import Observation
from harness.training.rules import RULES


def threat_model(observation: Observation) -> list[str]:
    """Sentences on what the attacker knew, and what it did not."""
    channel = observation.channel
    sentences = [
        "The attacker is a server that follows the protocol. It knows the model and the weights "
        f"that it sent, and reads one message of {len(observation.payload):,} bytes.",
        _client(observation),
    ]
    if observation.clients is not None:
        sentences.append(
            f"The message is the weighted sum of {counted(len(observation.clients), 'client')}, as "
            "under secure aggregation, and the attacker sees none of their own. It knows how they "
            f"share those {observation.inputs.noun}s ({', '.join(map(str, observation.clients))}). "
            "Each trained and applied any defence by itself."
        )
    stages = [component_text(DEFENCES.describe(defence)) for defence in channel.defences]
    sentences.append(
        f"The client applied {', then '.join(stages) or 'no defence'}, and encoded the result "
        f"as {component_text(COMPRESSORS.describe(channel.compressor))}."
    )
    granted = {"the labels": observation.labels, "the BatchNorm statistics": observation.statistics}
    told = " and ".join(name for name, value in granted.items() if value is not None)
    if told:
        sentences.append(f"The attacker is also told {told}.")
    if observation.labels is None:
        sentences.append("The attacker is not told the labels.")
    sentences.append("It never sees the client's data or random numbers.")
    reasons = approximations(observation)
    return [*sentences, "Its replay may be approximate.", *reasons] if reasons else sentences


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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def component_text(described: dict[str, Any]) -> str:
    """Such as `topk (ratio 0.1)`."""
    settings = [f"{k} {v}" for k, v in described.items() if k != "name" and v is not None]
    return described["name"] + (f" ({', '.join(settings)})" if settings else "")
