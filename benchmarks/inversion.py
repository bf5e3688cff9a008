"""The default attack on images beside breaching, in equal CPU time on one thread.

    python benchmarks/inversion.py --data CIFAR10_FOLDER --results FOLDER

Each finished attack is stored in the results folder with a picture, and a second run resumes.

Install the peer without its own pins:

    pip install --no-deps breaching hydra-core omegaconf antlr4-python3-runtime==4.9.3 lmdb

Our settings were chosen on training images and generated ones. Our attack gets no labels, and its
time includes finding them and all preparation. The naive attack is ours, but takes what arrived for
a plain gradient. The budget is CPU time, so a slower processor gives lower figures.

breaching gets the true labels in their true order. Each preset runs for as many iterations as fill
the time, and the table has the best by PSNR. Its warm-up takes at most a fifth of the iterations.
The feature prior of `modern` is off on several steps, where it raises an error, and under signs and
Adam, which hide the features. On ResNet-20 it also runs `seethroughgradients`, with the batch's
statistics. Its `april_analytic` does not apply to `vit`: it needs timm's layout, and a first block
without its norm and residual connection.
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from inversion_cases import CASES, Case, Cifar, Victim, in_order_of, matched_psnr
from timing import describe_machine, print_table
from torch import Tensor
from torchvision.utils import save_image

from attacks.attack import Budget
from attacks.images.modality import Images
from harness import Observation

OURS, NAIVE = "ours", "naive"
Trial = dict[str, Any]


def contenders(case: Case) -> list[str]:
    return [OURS, *([NAIVE] if case.naive else []), *case.presets]


def attack(contender: str, victim: Victim, seconds: float, seed: int) -> tuple[Tensor, Trial]:
    """The naive attack takes what arrived for a plain gradient."""
    if contender not in (OURS, NAIVE):
        from inversion_peer import iterations_in, prepare

        iterations = iterations_in(seconds, contender, victim)
        run, start = prepare(contender, victim, iterations, seed), time.process_time()
        return run(), {"seconds": time.process_time() - start, "iterations": iterations}
    seen = victim.observation
    if contender == NAIVE:
        seen = Observation.from_gradient(seen.model, seen.update, seen.inputs)
    budget = Budget(seconds, clock=time.process_time)
    found = Images().attack(seen, budget, seed)
    right = Counter(found.labels.tolist()) & Counter(victim.labels.tolist())
    labels = right.total() / len(victim.labels)
    return found.inputs, {"seconds": budget.elapsed(), "labels": labels, "method": found.method}


def run_case(case: Case, cifar: Cifar, folder: Path, only: list[str] | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for trial in range(case.trials):
        paths = {name: folder / f"{name}-{trial}.json" for name in contenders(case)}
        due = [name for name in paths if name in (only or paths) and not paths[name].exists()]
        victim = cifar.victim(case, trial) if due else None
        for name in due:
            truth = victim.images
            images, result = attack(name, victim, case.seconds, trial)
            rows = torch.cat([truth[:32], in_order_of(truth, images)[:32]])
            save_image(rows, paths[name].with_suffix(".png"), nrow=len(rows) // 2)
            result["psnr"] = mean(matched_psnr(images, truth))
            result["grey"] = mean(matched_psnr(torch.full_like(truth, 0.5), truth))
            unfinished = paths[name].with_suffix(".part")
            unfinished.write_text(json.dumps(result))
            unfinished.replace(paths[name])


def row(case: Case, folder: Path) -> list[str]:
    """Only a contender that has attacked all the case's messages is shown."""
    means: dict[str, dict[str, float]] = {}
    for name in contenders(case):
        paths = [folder / f"{name}-{trial}.json" for trial in range(case.trials)]
        if all(path.exists() for path in paths):
            trials = [json.loads(path.read_text()) for path in paths]
            means[name] = {k: mean(t[k] for t in trials) for k in trials[0] if k != "method"}

    def cell(name: str | None) -> str:
        found = means.get(name)
        return f"{found['psnr']:.1f} dB in {found['seconds']:.0f} s" if found else ""

    presets = [name for name in case.presets if name in means]
    best = max(presets, key=lambda name: means[name]["psnr"], default=None)
    ours = means.get(OURS)
    return [
        *(case.title, str(case.trials), cell(OURS), cell(best), f"`{best}`" if best else ""),
        cell(NAIVE),
        *((f"{ours['grey']:.1f} dB", f"{ours['labels']:.0%}") if ours else ("", "")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds train/CLASS/ and test/CLASS/")
    add("--results", type=Path, required=True)
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--trials", type=int, help="messages for each case, in place of its own number")
    add("--only", nargs="+", help=f"run only these: {OURS}, {NAIVE}, or presets")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Imported now, so that the first trial does not pay for it. breaching's imports are free too.
    from torch.fx.experimental.proxy_tensor import make_fx

    make_fx(torch.neg)(torch.ones(1))
    cifar, rows = Cifar(options.data, options.results), []
    for name in options.cases:
        case = replace(CASES[name], trials=options.trials or CASES[name].trials)
        run_case(case, cifar, options.results / name, options.only)
        rows.append(row(case, options.results / name))
    print(describe_machine())
    header = ["Case", "Messages", "MetaMonkey", "breaching", "Best preset", "Naive", "Flat grey"]
    print_table("Mean PSNR", [*header, "Labels found"], rows)


if __name__ == "__main__":
    main()
