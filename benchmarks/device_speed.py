"""A federation, an attack and the graph classifier on a device, beside the CPU.

python benchmarks/device_speed.py --device cuda
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import describe_machine, print_table

import attacks
import harness
import scenarios
from harness.core.devices import usable_device
from harness.models.copying import copy_model

PHOTOS = {"dataset": "photos", "model": "fedavg-cnn", "clients": 4}


def federation(rule: str, device: str, steps: int) -> float:
    config = harness.FederationConfig(
        **PHOTOS, rounds=max(steps // 20, 1), training={"rule": rule}, device=device
    )
    with tempfile.TemporaryDirectory() as folder:
        return scenarios.federate(config, folder).rounds()[-1]["loss"]


def attack(device: str, steps: int) -> float:
    data = harness.DATASETS["photos"]().load(Path())
    examples = data.test.subset(slice(None, None, 30)).to(torch.device(device))
    model = harness.MODELS.build("cnn").build(examples.inputs, len(data.class_names)).to(device)
    training, trained = harness.LocalTraining(batch_size=None), copy_model(model)
    training.run(trained, examples)
    seen = harness.Observation.from_weights(model, trained, examples.description(), training)
    found = attacks.invert(seen, method={"name": "matching", "iterations": 5 * steps})
    truth, mean = (examples.pixels(), examples.labels), data.train.mean_image()
    return attacks.score_images(found, *truth, mean_image=mean)["psnr"]


def classifier(device: str, steps: int) -> float:
    features, edges = torch.randn(10_000, 64), torch.randint(10_000, (2, 100_000))
    model = harness.GATClassifier(
        dropout=0, feature_dropout=0, epochs=steps, random_state=0, device=device
    )
    return model.fit(features, features[:, :4].argmax(1), edges).history_[-1]["loss"]


WORK: dict[str, Callable[[str, int], float]] = {
    "Federation: test loss": partial(federation, "plain"),
    "Federation with DP-SGD: test loss": partial(federation, "dp-sgd"),
    "Gradient matching: PSNR": attack,
    "`GATClassifier`: training loss": classifier,
}


def compare(name: str, device: str, steps: int) -> list[str]:
    seconds, results = [], []
    for place in ("cpu", device):
        WORK[name](place, 1)  # To warm up.
        torch.manual_seed(0)
        start = time.perf_counter()
        results.append(WORK[name](place, steps))  # A number, so the device has finished.
        seconds.append(time.perf_counter() - start)
    figures = *results, *seconds, seconds[0] / seconds[1]
    return [name, *(f"{figure:.4g}" for figure in figures)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="such as cuda or mps")
    parser.add_argument("--steps", type=int, default=100, help="scales all of the work")
    options = parser.parse_args()
    try:
        device = usable_device(options.device)
    except harness.InputError as error:
        parser.error(str(error))
    warnings.simplefilter("ignore")
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{describe_machine()}, {card}")
    header = ["", "CPU", "Device", "CPU, s", "Device, s", "Times as fast"]
    rows = [compare(name, str(device), options.steps) for name in WORK]
    print_table("The same work in both places", header, rows)
