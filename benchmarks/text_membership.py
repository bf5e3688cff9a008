"""Membership of sentences in one update of distilgpt2, under Adam, dropout, noise and top-k.

    python benchmarks/text_membership.py [--cases ...] [--messages N]

The data is $METAMONKEY_DATA/clinc150/data_full.json. The test's settings were chosen on the first
15 intents' training sentences and on validation sentences, and the clients here hold neither.

The model has frozen embeddings, and has had one round on other sentences. A client's sentences are
tested against as many non-members of the same labels or, for next-token prediction, the same
lengths. With so few candidates the intervals are wide, and `--messages` averages over more clients.
"""

import argparse
import json
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from timing import describe_machine, print_table
from torch import Tensor, nn

import harness
from attacks.membership_inference.roc import summary
from attacks.membership_inference.text import Texts, TokenReader
from attacks.replay import without_randomness
from harness.data.dataset import data_root
from harness.federation.federation import Federation
from harness.models.copying import copy_model
from harness.models.state import for_training

INTENTS, MEMBERS, NOISE = slice(15, 30), 64, 3.0
MODELS = {"lora": {"lora": {"rank": 8}}, "whole": {"freeze_embeddings": True}}
CASES = [f"{model}-{task}" for model in MODELS for task in ("classification", "next-token")]


def federation_of(case: str) -> Federation:
    model, task = case.split("-", 1)
    splits = json.loads((data_root() / "clinc150" / "data_full.json").read_text())
    intents = sorted({intent for _, intent in splits["train"]})[INTENTS]
    train, test = (
        pd.DataFrame([row for row in splits[name] if row[1] in intents], columns=["text", "label"])
        for name in ("train", "test")
    )
    dataset = {"name": "text", "train": train.drop_duplicates("text"), "test": test}
    return Federation(
        harness.FederationConfig(
            dataset=dataset | ({} if task == "next-token" else {"target": "label"}),
            model={"name": "pretrained", "source": "distilbert/distilgpt2", **MODELS[model]},
            task=task,
        )
    )


def groups(federation: Federation, seed: int) -> list[Tensor]:
    """Four sets of rows that share none, and have the same labels or, for next-token, lengths."""
    traits = federation.task.traits(federation.data.row_labels)
    order = torch.randperm(len(traits), generator=torch.Generator().manual_seed(seed))
    alike = (order[traits[order] == trait] for trait in traits.unique())
    fours = torch.cat([rows[: len(rows) // 4 * 4].view(-1, 4) for rows in alike])
    chosen = torch.randperm(len(fours), generator=torch.Generator().manual_seed(seed))
    return list(fours[chosen[:MEMBERS]].T)


def measure(federation: Federation, seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    earlier, members, outside, strangers = map(federation.data.shard, groups(federation, seed))
    training, loss_fn = federation.training, federation.task.loss_fn

    def trained(model: nn.Module, examples: Any, dropout: bool = True) -> nn.Module:
        model = for_training(copy_model(model))
        torch.manual_seed(seed)
        ordered = examples.in_batches(training.schedule(MEMBERS), torch.Generator())
        training.run(model if dropout else without_randomness(model), ordered, loss_fn=loss_fn)
        return model

    def sent(after: nn.Module, **channel: Any) -> harness.Observation:
        known = {"loss_fn": loss_fn, "channel": harness.Channel(**channel), "seed": seed}
        return harness.Observation.from_weights(
            start, after, members.description(), training, **known
        )

    def messages() -> Iterator[tuple[str, harness.Observation]]:
        yield "Adam", sent(trained(start, members, dropout=False))
        yield "Dropout", plain
        size = torch.cat([tensor.flatten() for tensor in plain.update.values()]).square().mean()
        yield "Noise", sent(after, defences=[{"name": "noise", "std": NOISE * float(size.sqrt())}])
        yield "Top 10%", sent(after, compressor={"name": "topk", "ratio": 0.1})
        yield "No member", sent(trained(start, strangers))

    start = trained(federation.new_model(), earlier)
    after = trained(start, members)
    plain = sent(after)
    # As `attacks.membership` does, but with one pass over the public texts for all five messages.
    kind, began = Texts(plain), time.process_time()
    public = kind.shown(federation.data.test_examples().batch(), "public")
    reader = TokenReader(kind.model(), loss_fn, public)
    reading = time.process_time() - began
    candidates = kind.shown(members.joined([members, outside]).batch(), "candidates")
    for name, message in messages():
        began = time.process_time()
        with torch.no_grad():
            scores = reader.answer(message, candidates).scores.numpy()
        seconds = reading + time.process_time() - began
        yield name, summary(scores[:MEMBERS], scores[MEMBERS:]) | {"seconds": seconds}


def cell(found: list[dict[str, Any]]) -> str:
    """The mean AUC, with the mean ends of the messages' 95% intervals."""
    low, high = (fmean(own["auc_interval"][end] for own in found) for end in (0, 1))
    return f"{fmean(own['auc'] for own in found):.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--messages", type=int, default=1)
    options = parser.parse_args()
    print(describe_machine())
    for case in options.cases:
        federation = federation_of(case)
        found = [dict(measure(federation, seed)) for seed in range(options.messages)]
        cells = [cell([own[name] for own in found]) for name in found[0]]
        seconds = fmean(own["Adam"]["seconds"] for own in found)
        print_table(case, [*found[0], "CPU seconds"], [[*cells, f"{seconds:.0f}"]])


if __name__ == "__main__":
    main()
