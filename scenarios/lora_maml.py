"""MAML on a language model's LoRA weights, to read and copy: `python scenarios/lora_maml.py FILE`.

FILE is CLINC150's `data_full.json` (Larson et al., 2019). A task is to tell a few intents apart
from one request of each. The intents that are tested are never trained on.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import meta

Pair = tuple[transformers.BatchEncoding, Tensor]
WAYS, QUERIES, STEPS = 5, 2, 2
INNER_RATES = 0.03, 0.1, 0.3


class Classifier(nn.Module):
    """A frozen encoder with LoRA factors, and a head on the mean of its tokens."""

    def __init__(self, source: str) -> None:
        super().__init__()
        base = transformers.AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, use_kernels=False
        )
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        self.encoder = peft.get_peft_model(base, lora)
        self.head = nn.Linear(base.config.hidden_size, WAYS, bias=False)
        nn.init.zeros_(self.head.weight)  # Each task numbers its intents anew.

    def forward(self, attention_mask: Tensor, **tokens: Tensor) -> Tensor:
        states = self.encoder(attention_mask=attention_mask, **tokens).last_hidden_state
        mask = attention_mask[..., None]
        return self.head((states * mask).sum(1) / mask.sum(1))


def draw_tasks(
    intents: list[list[str]], count: int, tokenizer: Any, rng: random.Random
) -> tuple[list[Pair], list[Pair]]:
    """Lists of support and of query sets, since their sentences differ in length."""

    def pair(requests: list[list[str]]) -> Pair:
        texts = [text for own in requests for text in own]
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        return tokens, torch.arange(WAYS).repeat_interleave(len(requests[0]))

    tasks = [
        [rng.sample(own, 1 + QUERIES) for own in rng.sample(intents, WAYS)] for _ in range(count)
    ]
    support = [pair([own[:1] for own in task]) for task in tasks]
    return support, [pair([own[1:] for own in task]) for task in tasks]


def accuracies(maml: meta.MAML, support: list[Pair], query: list[Pair]) -> Tensor:
    outputs = maml.predict(support, [tokens for tokens, _ in query])
    guesses, labels = torch.stack(outputs).argmax(2), torch.stack([own for _, own in query])
    return (guesses == labels).float().mean(1)


def train_and_test(file: Path, source: str, iterations: int, test_tasks: int, seed: int) -> None:
    requests = defaultdict(list)
    for text, intent in json.loads(file.read_text("utf-8"))["train"]:
        requests[intent].append(text)
    rng = random.Random(seed)
    intents = rng.sample(list(requests.values()), len(requests))
    fifth = len(intents) // 5
    unseen, validation, seen = intents[:fifth], intents[fifth : 2 * fifth], intents[2 * fifth :]

    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    model = Classifier(source).eval()  # Without dropout.

    # The rate is the one that suits the unadapted start best, so that the comparison is fair.
    trial = draw_tasks(validation, max(1, test_tasks // 4), tokenizer, rng)
    learners = [
        meta.MAML(model, cross_entropy, lr=lr, steps=STEPS, chunk_size=1) for lr in INNER_RATES
    ]
    maml = max(learners, key=lambda learner: float(accuracies(learner, *trial).mean()))
    test = draw_tasks(unseen, test_tasks, tokenizer, rng)
    before = accuracies(maml, *test)

    factors = [weight for weight in model.encoder.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(factors, lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for iteration in range(1, iterations + 1):
        maml.zero_grad()
        loss = maml.backward(*draw_tasks(seen, 2, tokenizer, rng))
        nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        schedule.step()
        if iteration % max(1, iterations // 10) == 0:
            print(f"Iteration {iteration}: query loss {loss:.3f}", flush=True)

    after = accuracies(maml, *test)
    print(f"Accuracy on unseen intents after {STEPS} steps at rate {maml.lr}, with 95% intervals:")
    for name, own in {"unadapted start": before, "MAML": after, "gain": after - before}.items():
        print(f"  {name}: {own.mean():.3f} +/- {1.96 * own.std() / len(own) ** 0.5:.3f}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", dest="source", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--test-tasks", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args(arguments)
    if not settings.file.is_file():
        parser.error(f"There is no file {settings.file}.")
    if settings.iterations < 1 or settings.test_tasks < 2:
        parser.error("It takes at least one iteration and two test tasks.")
    train_and_test(**vars(settings))


if __name__ == "__main__":
    main()
