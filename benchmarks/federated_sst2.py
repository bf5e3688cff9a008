"""distilgpt2 with LoRA of rank 8 on SST-2, among four clients: accuracy, CPU time and memory.

python benchmarks/federated_sst2.py FOLDER_WITH_TRAIN_AND_DEV_TSV

The files have a sentence, a tab and a label on each line. To try other settings, pass --tune,
which scores on 400 training sentences that no client holds, and leaves dev.tsv unread.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from timing import describe_machine, print_table

import harness
import scenarios

HELD_OUT = 400
STEPS = 10


def sources(folder: Path, scratch: Path, tune: bool) -> dict[str, Path]:
    if not tune:
        return {"path": folder / "train.tsv", "test": folder / "dev.tsv"}
    lines = (folder / "train.tsv").read_text(encoding="utf-8").splitlines()
    step = len(lines) // HELD_OUT
    held_out = lines[::step][:HELD_OUT]
    parts = {"path": [line for line in lines if line not in held_out], "test": held_out}
    for name, own in parts.items():
        (scratch / f"{name}.tsv").write_text("\n".join(own), encoding="utf-8")
    return {name: scratch / f"{name}.tsv" for name in parts}


def main(options: argparse.Namespace, scratch: Path) -> None:
    files = sources(options.folder, scratch, options.tune)
    lora = {"rank": 8, "targets": options.targets}
    optimizer = {"optimizer": options.optimizer, "learning_rate": options.lr}
    config = harness.FederationConfig(
        dataset={"name": "text", "text": 0, "target": 1, **files},
        model={"lora": lora, "dtype": options.dtype, "dropout": options.dropout},
        clients=4,
        rounds=options.rounds,
        max_examples=STEPS * options.batch,
        training={"batch_size": options.batch, "optimizer": optimizer},
        evaluate_every=options.rounds,
        capture={"rounds": [1, options.rounds], "probes": [8]} if options.out else {},
        seed=options.seed,
    )
    start = time.perf_counter()
    rounds = scenarios.federate(config, options.out or scratch / "run").rounds()
    figures = [
        f"{rounds[-1]['accuracy']:.1%}",
        ", ".join(f"{row['train_loss']:.2f}" for row in rounds),
        f"{time.process_time():.0f}",
        f"{time.perf_counter() - start:.0f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f}",
    ]
    header = ["Accuracy", "Training loss", "CPU s, with imports", "Wall s", "Peak GB"]
    print(describe_machine())
    print_table(
        "SST-2, held-out training rows" if options.tune else "SST-2, dev", header, [figures]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--targets", default="all", help="The layers that LoRA adapts.")
    parser.add_argument("--optimizer", default="adam")
    parser.add_argument("--lr", type=float, default=1.5e-3)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dropout", action="store_true", help="Keep the model's own.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="Keep the run here, with captured messages.")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
