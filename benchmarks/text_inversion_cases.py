"""The clients that benchmarks/text_inversion.py attacks: pretrained models on SST-2's sentences."""

import copy
import os
import random
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import nn

from harness import Channel, LocalTraining, Observation, TextExamples, TextInput
from harness.tasks.classification import Classification
from harness.tasks.next_token import NextToken
from harness.tasks.task import IGNORED, Task

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Condition:
    """A client. It holds `count` sentences, or as many as have at most `tokens` tokens in all.

    Attributes:
        later: LoRA has had ten steps of Adam on training sentences, so B is not zero.
        training: Its steps. None sends one gradient.
    """

    next_token: bool = False
    count: int = 8
    tokens: int | None = None
    source: str = GPT2
    rank: int | None = None
    later: bool = False
    embeddings: bool = False
    dropout: bool = False
    end_token: bool = True
    dtype: str = "float32"
    training: LocalTraining | None = None
    channel: Channel = field(default_factory=Channel)


def _steps(optimizer: str, rate: float, batch_size: int) -> LocalTraining:
    return LocalTraining(
        optimizer={"optimizer": optimizer, "learning_rate": rate}, batch_size=batch_size
    )


def _noise(std: float) -> Channel:
    return Channel(defences=[{"name": "noise", "std": std}])


def _top(ratio: float) -> Channel:
    return Channel(compressor={"name": "topk", "ratio": ratio})


CONDITIONS = {
    "One gradient, 700 tokens, classification": Condition(tokens=700),
    "One gradient, 700 tokens, next-token": Condition(True, tokens=700),
    "One gradient, next-token, no end token": Condition(True, end_token=False),
    "FedAvg, next-token, 4 steps of 2 at 1e-3": Condition(True, training=_steps("sgd", 1e-3, 2)),
    "FedAvg, next-token, 4 steps of 2 at 1e-2": Condition(True, training=_steps("sgd", 1e-2, 2)),
    "LoRA rank 64, first round, 55 tokens": Condition(tokens=55, rank=64),
    "LoRA rank 64, first round, 55 tokens, next-token": Condition(True, tokens=55, rank=64),
    "LoRA rank 64, later round, 55 tokens": Condition(tokens=55, rank=64, later=True),
    "LoRA rank 8, later round": Condition(rank=8, later=True),
    "LoRA rank 8, later round, next-token": Condition(True, rank=8, later=True),
    "LoRA rank 8, later round, bfloat16": Condition(rank=8, later=True, dtype="bfloat16"),
    "LoRA rank 8, later round, Adam": Condition(
        rank=8, later=True, training=_steps("adam", 2e-3, 2)
    ),
    "LoRA rank 8, first round": Condition(rank=8),
    "Trained embeddings, classification": Condition(embeddings=True),
    "Trained embeddings, next-token": Condition(True, embeddings=True),
    "DistilBERT": Condition(source=BERT),
    "SmolLM2, next-token": Condition(True, source=LLAMA),
    "One gradient, 1,500 tokens": Condition(tokens=1500),
    "Adam, 1 step of 8": Condition(training=_steps("adam", 5e-5, 8)),
    "Adam, 4 steps of 2": Condition(training=_steps("adam", 5e-5, 2)),
    "Adam, 4 steps of 2, next-token, trained embeddings": Condition(
        True, embeddings=True, training=_steps("adam", 5e-5, 2)
    ),
    "Dropout 0.1": Condition(dropout=True),
    "Noise 1e-4": Condition(channel=_noise(1e-4)),
    "Noise 1e-3": Condition(channel=_noise(1e-3)),
    "Top 10%": Condition(channel=_top(0.1)),
    "Top 1%": Condition(channel=_top(0.01)),
}


def message(condition: Condition, split: str, index: int) -> tuple[Observation, TextExamples]:
    """The same `index` gives the same sentences, whatever is done with them."""
    model = copy.deepcopy(_model(*_model_settings(condition))).train(condition.dropout)
    examples, task = examples_of(condition, split, index), _task(condition.next_token)
    inputs = TextInput(len(examples))
    sent: dict[str, Any] = {"loss_fn": task, "channel": condition.channel, "seed": index}
    torch.manual_seed(index)
    if condition.training is None:
        gradient = _gradient(model, examples, task)
        return Observation.from_gradient(model, gradient, inputs, **sent), examples
    client = copy.deepcopy(model)
    condition.training.run(client, examples, loss_fn=task)
    return Observation.from_weights(model, client, inputs, condition.training, **sent), examples


def examples_of(condition: Condition, split: str, index: int) -> TextExamples:
    tokenizer, rows = _sentences(condition.source, split)
    end = [tokenizer.eos_token_id] if condition.next_token and condition.end_token else []
    drawn = [(row + end, y) for row, y in random.Random(index).sample(rows, len(rows))]
    if condition.tokens is None:
        chosen = drawn[: condition.count]
    else:
        chosen, room = [], condition.tokens
        for row, label in drawn[:200]:
            if len(row) <= room:
                chosen.append((row, label))
                room -= len(row)
    longest = max(len(row) for row, _ in chosen)
    tokens = torch.tensor([row + [-1] * (longest - len(row)) for row, _ in chosen])
    if condition.next_token:
        return TextExamples.for_next_token(tokens)
    return TextExamples(tokens, torch.tensor([label for _, label in chosen]))


def _gradient(model: nn.Module, examples: TextExamples, task: Task) -> dict[str, Any]:
    """The whole batch's, from four sentences of like length at a time, to save on padding."""
    total = int((examples.labels != IGNORED).sum())
    for some in examples.lengths.argsort().split(4):
        tokens, targets = examples.batch(some)
        (task(model(tokens), targets) * int((targets != IGNORED).sum()) / total).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    return gradient


def _task(next_token: bool) -> Task:
    return NextToken() if next_token else Classification()


@lru_cache
def _sentences(source: str, split: str) -> tuple[Any, list[tuple[list[int], int]]]:
    path = Path(os.environ["METAMONKEY_DATA"], "sst2", f"{split}.tsv")
    rows = [line.split("\t") for line in path.read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer([text for text, _ in rows]).input_ids
    return tokenizer, [(own, int(row[1])) for own, row in zip(tokens, rows, strict=True)]


def _model_settings(condition: Condition) -> tuple[Any, ...]:
    names = ("source", "next_token", "rank", "later", "embeddings", "dtype")
    return tuple(getattr(condition, name) for name in names)


@lru_cache(maxsize=1)
def _model(
    source: str, next_token: bool, rank: int | None, later: bool, embeddings: bool, dtype: str
) -> nn.Module:
    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification
    auto: Any = transformers.AutoModelForCausalLM if next_token else classifier
    model = auto.from_pretrained(source, dtype=torch.float32, num_labels=2)
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.requires_grad_(embeddings)
    if rank is not None:
        task = "CAUSAL_LM" if next_token else "SEQ_CLS"
        config = peft.LoraConfig(task_type=task, r=rank, lora_alpha=16, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    model = TextInput().callable(model).eval()
    if later:
        public = examples_of(Condition(next_token, count=20, source=source), "train", 1000)
        _steps("adam", 2e-3, 2).run(model, public, loss_fn=_task(next_token))
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            weight.data = weight.data.to(getattr(torch, dtype))
    return model
