"""The default attack on transformers, adaptive optimizers, signs, Per-FedAvg and BatchNorm.

    python benchmarks/inversion_clients.py --data CIFAR10_FOLDER --results FOLDER

Each finished trial is stored in the results folder with a picture, and a second run resumes.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from inversion_cases import Case, Cifar, Victim
from inversion_quality import Trial, load, matched_psnr, store
from safetensors.torch import load_file
from timing import describe_machine, print_table
from torchvision.utils import save_image

import scenarios
from attacks.attack import Budget
from attacks.images.matching import GradientMatching
from harness import Channel, FederationConfig, LocalTraining, Observation, OptimizerConfig

SGD = LocalTraining(optimizer=OptimizerConfig(optimizer="sgd", learning_rate=0.01), batch_size=4)
ADAM = LocalTraining(optimizer=OptimizerConfig(optimizer="adam", learning_rate=1e-3), batch_size=4)
TWO_STEPS = ADAM.model_copy(update={"batch_size": 2})
CNN = partial(Case, count=4, trials=4, model="cnn")
CASES = {
    "vit-1": Case("`vit`, 1 image", 1, 10, "vit", training=SGD),
    "vit-4": Case("`vit`, 4 images", 4, 4, "vit", training=SGD),
    "sign": CNN("`cnn`, signs", training=SGD, channel=Channel(compressor="sign")),
    "adam": CNN("`cnn`, one step of Adam", training=ADAM),
    "adam-steps": CNN("`cnn`, Adam, 2 steps of 2", training=TWO_STEPS),
    "per-fedavg": CNN("`cnn`, Per-FedAvg in a federation", trials=12),
    "resnet": Case("`resnet20`, train mode", 4, 2, "resnet20", train_mode=True, training=SGD),
}
ITERATIONS = {"per-fedavg": 300}
USUAL_ITERATIONS = 200


def per_fedavg_victim(trial: int, options: argparse.Namespace) -> Victim:
    """Each seed's federation gives two messages of its first round and two of its last."""
    seed, message = divmod(trial, 4)
    folder = options.results / f"federation-{seed}"
    if len(list(folder.glob("truth/*"))) < 4:
        config = FederationConfig(
            dataset=str(options.data.resolve()),
            model="cnn",
            partition={"name": "dirichlet", "alpha": 0.5},
            clients=50,
            clients_per_round=8,
            max_examples=4,
            rounds=120,
            rate_decay=0.99,
            evaluate_every=120,
            training={
                "batch_size": 4,
                "optimizer": {"optimizer": "sgd", "learning_rate": 0.1},
                "rule": {"name": "per-fedavg", "inner_lr": 0.02},
            },
            capture={"rounds": [1, 120], "count": 2},
            seed=seed,
        )
        scenarios.federate(config, folder)
    file = sorted(folder.glob("observations/*"))[message]
    truth = load_file(folder / "truth" / file.name)
    return Victim(Observation.load(file), truth["inputs"], truth["labels"])


def attack(victim: Victim, iterations: int, picture: Path) -> Trial:
    budget = Budget(None, clock=time.process_time)
    found = GradientMatching(iterations=iterations).run(victim.observation, budget, 0)
    seconds, truth = budget.elapsed(), victim.images
    save_image(torch.cat([truth, found.inputs]), picture, nrow=len(truth))
    grey = matched_psnr(torch.full_like(truth, 0.5), truth)
    return {"seconds": seconds, "psnr": matched_psnr(found.inputs, truth), "grey": grey}


def run_case(name: str, cifar: Cifar, options: argparse.Namespace) -> list[str]:
    """The naive attack takes what arrived for a plain gradient."""
    case, folder = CASES[name], options.results / name
    iterations = ITERATIONS.get(name, USUAL_ITERATIONS)
    for trial in range(min(case.trials, options.trials or case.trials)):
        is_federated = name == "per-fedavg"
        victim = per_fedavg_victim(trial, options) if is_federated else cifar.victim(case, trial)
        victims = {"ours": victim}
        if name in ("sign", "adam"):
            seen = victim.observation
            plain = Observation.from_gradient(seen.model, seen.update, seen.inputs)
            victims["naive"] = replace(victim, observation=plain)
        for key, one in victims.items():
            path = folder / f"{key}-{trial}.json"
            store(path, partial(attack, one, iterations, path.with_suffix(".png")))
    ours, naive = (list(load(folder, key).values()) for key in ("ours", "naive"))
    means = [mean(trial["psnr"]) for trial in ours]
    return [
        case.title,
        str(len(ours)),
        f"{mean(means):.1f} dB",
        f"{min(means):.1f} dB",
        f"{mean(mean(trial['psnr']) for trial in naive):.1f} dB" if naive else "",
        f"{mean(mean(trial['grey']) for trial in ours):.1f} dB",
        f"{mean(trial['seconds'] for trial in ours):.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds train/CLASS/ and test/CLASS/")
    add("--results", type=Path, required=True)
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--trials", type=int, help="at most this many for each case")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cifar = Cifar(options.data, options.results)
    rows = [run_case(name, cifar, options) for name in options.cases]
    print(describe_machine())
    header = ["Case", "Messages", "PSNR", "Worst message", "Naive", "Flat grey", "Time"]
    print_table("Mean PSNR", header, rows)


if __name__ == "__main__":
    main()
