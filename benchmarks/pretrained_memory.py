"""Memory and file sizes of a LoRA run on distilgpt2, and of holding all of its Observations.

The clients train for one round, and every message is captured. The process then opens each
Observation and copies its model, as an attack does. Memory is the process's resident set.
"""

import argparse
import random
import resource
import tempfile
from pathlib import Path

import pandas as pd
import peft  # noqa: F401  So that the libraries' own memory counts in the first figure.
import psutil

import scenarios
from harness import FederationConfig, Observation
from harness.models.copying import copy_model

WORDS = ["the", "film", "was", "not", "very", "good", "bad", "long", "and", "quite", "dull"]


def report(what: str, size: float) -> None:
    print(f"{what}: {size / 1e6:,.1f} MB")


def resident() -> int:
    return psutil.Process().memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--clients", type=int, default=16)
    options, draw = parser.parse_args(), random.Random(0)

    def texts(count: int) -> pd.DataFrame:
        rows = [(" ".join(draw.choices(WORDS, k=8)), "ab"[at % 2]) for at in range(count)]
        return pd.DataFrame(rows, columns=["text", "label"])

    train, test = texts(2 * options.clients), texts(4)
    config = FederationConfig(
        dataset={"name": "text", "train": train, "test": test, "target": "label"},
        model={"name": "hf:distilbert/distilgpt2", "lora": 8, "dtype": options.dtype},
        clients=options.clients,
        rounds=1,
        capture={"rounds": [1], "clients": list(range(options.clients))},
    )
    report("Resident before the run", resident())
    with tempfile.TemporaryDirectory() as folder:
        run = scenarios.federate(config, Path(folder) / "run")
        report("Peak of the run", 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        before = resident()
        seen = [Observation.load(file) for file in run.observations()]
        copies = [copy_model(one.model) for one in seen]
        report(f"Added by {len(seen)} Observations and {len(copies)} copies", resident() - before)
        report("One model's weights", sum(weight.nbytes for weight in copies[0].parameters()))
        seen[0].save(alone := Path(folder) / "alone.safetensors")
        for file in (run.path / "model.safetensors", run.observations()[0], alone):
            report(file.name, file.stat().st_size)


if __name__ == "__main__":
    main()
