"""Membership from one local epoch, by `attacks.membership` and by a raw gradient cosine.

    python benchmarks/membership.py [--cases ...] [--models FOLDER] [--tuning]

The data is under $METAMONKEY_DATA: cifar10-jpeg, adult and Cora. Victims come from the first half
of each federation's clients. `--tuning` takes the second half, on which settings were chosen.

A message is one local epoch from a trained model, and is tested against up to 1,000 non-members.
The CIFAR-10 models are trained centrally on members and non-members alike, and the others by a
federation. The sums are of the same ten clients, in other orders and with other candidates. The raw
cosine compares each candidate's gradient with the update, without whitening. A graph has only about
a hundred non-members, so `cora-noise` shows how far a TPR strays by luck.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from membership_cases import CASES, Case, Models
from timing import describe_machine, print_table
from torch import Tensor

import attacks
import harness
from attacks.membership_inference.kind import kind_of
from attacks.membership_inference.roc import summary
from harness.core.storage import under_prefix
from harness.federation.candidates import membership_trial
from harness.models.copying import copy_model
from meta import Params


def messages(
    case: Case, models: Models, victims: int, tuning: bool
) -> Iterator[tuple[harness.Observation, Params]]:
    """Each victim's message, with its trial."""
    federation, model = models.of(case)
    half = len(federation.shards) // 2
    for victim in range(victims):
        clients = [half * tuning + (victim + at) % half for at in range(case.summed)]
        drawn = [federation.draw(client, victim + 1) for client in clients]
        trial = membership_trial(federation, clients, drawn[0].joined(drawn), victim + 1)
        if not trial:
            continue
        if case.is_control:  # The sender's own examples are no candidates.
            sender = federation.draw(half * tuning + (victim + 1) % half, 1)
            asked = trial["question/candidates/inputs"].flatten(1)
            drawn = [sender.subset(torch.cdist(sender.pixels().flatten(1), asked).amin(1) > 0.5)]
        sent = []
        for examples in drawn:
            after = copy_model(model)
            torch.manual_seed(victim)
            federation.training.run(after, examples)
            known = examples.description(), federation.training
            sending = {"channel": harness.Channel(**case.channel), "seed": victim}
            sent.append(harness.Observation.from_weights(model, after, *known, **sending))
        yield harness.Observation.from_sum(sent) if case.summed > 1 else sent[0], trial


def raw_cosine(observation: harness.Observation, candidates: Params) -> Tensor:
    kind = kind_of(observation.inputs)(observation)
    shown, model = kind.shown(kind.pair_of(candidates), "candidates"), kind.model()
    weights = [model.get_parameter(name) for name in observation.update]
    update = torch.cat([tensor.flatten() for tensor in observation.update.values()])
    scores = []
    for at in range(len(shown)):
        inputs, target = shown.batch(slice(at, at + 1))
        loss = observation.loss_fn(model(inputs).double(), target)
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        scores.append(gradient @ update / gradient.norm().clamp(min=1e-30))
    return torch.stack(scores)


def measure(observation: harness.Observation, trial: Params) -> dict[str, Any]:
    audit, question = attacks.AUDITS.build("membership"), under_prefix("question", trial)
    start = time.process_time()
    guess = audit.answer(observation, question, 0)
    seconds = time.process_time() - start
    found = audit.score(attacks.Case(trial, 0, attacks.Modality(), guess=guess)).details
    raw = raw_cosine(observation, under_prefix("candidates", question)).numpy()
    is_member = trial["membership/is_member"].numpy()
    return found | {"raw": summary(raw[is_member], raw[~is_member]), "seconds": seconds}


def spread(found: list[dict[str, Any]], key: str) -> str:
    values = [own[key] for own in found]
    return f"{fmean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def rows_of(name: str, found: list[dict[str, Any]]) -> Iterator[list[str]]:
    def cells(own: list[dict[str, Any]]) -> list[str]:
        members = f"{fmean(one['members'] for one in own):.0f}"
        return [str(len(own)), members, spread(own, "auc"), spread(own, "tpr")]

    raw = " / ".join(f"{fmean(own['raw'][key] for own in found):.2f}" for key in ("auc", "tpr"))
    yield [name, *cells(found), raw, f"{fmean(own['seconds'] for own in found):.1f}"]
    if edges := [own["edges"] for own in found if "edges" in own]:
        yield [f"{name}: edges", *cells(edges), "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--victims", type=int, default=5)
    parser.add_argument("--models", type=Path, help="Keeps trained weights between calls.")
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        models = Models(options.models or Path(scratch))
        for name in options.cases:
            sent = messages(CASES[name], models, options.victims, options.tuning)
            rows += rows_of(name, [measure(*message) for message in sent])
    print(describe_machine())
    header = ["Case", "Messages", "Members", "AUC", "TPR at 1% FPR", "Raw cosine", "CPU seconds"]
    print_table("Membership", header, rows)


if __name__ == "__main__":
    main()
