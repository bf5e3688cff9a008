"""Text recovery on pretrained models and SST-2's test sentences.

    METAMONKEY_DATA=DATA python benchmarks/text_inversion.py --results DIR [--messages 3]

Each finished trial is stored in DIR, and a second call resumes. The tables cover all that DIR
holds. Times are CPU time on one thread.

The attack was tuned on the training split, and has no time limit. "Exact" counts the sentences that
are right in every token, and "Verified" counts messages. The other scores are means over messages,
and their brackets hold the score of as many sentences from the public training split. Recall and
precision are those of the set of distinct tokens.

A row with a number of tokens takes random sentences while they fit. LoRA adapts the attention's
input projection, and before a later round it has had ten steps of Adam on training sentences. Noise
has its standard deviation on each entry, and top-k keeps its share of all the entries together.
"""

import argparse
import json
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from text_inversion_cases import CONDITIONS, Condition, examples_of, message
from timing import describe_machine, print_table

import attacks

SCORES = {
    "ROUGE-1": "rouge1",
    "ROUGE-2": "rouge2",
    "Token recall": "token_recall",
    "Token precision": "token_precision",
}
Trial = dict[str, Any]


def run_trial(condition: Condition, index: int) -> Trial:
    observation, examples = message(condition, "test", index)
    start = time.process_time()
    found = attacks.invert(observation)
    seconds = time.process_time() - start
    public = Condition(condition.next_token, 500, None, condition.source)
    pool, truth = examples_of(public, "train", 0).tokens, examples.truth()
    scores = attacks.score_text(found, truth["inputs"], truth["labels"], pool=pool)
    kept = [*SCORES.values(), *(f"baseline_{key}" for key in SCORES.values()), "label_accuracy"]
    return {key: scores[key] for key in kept} | {
        "sentences": len(examples),
        "exact": round(scores["exact_sentences"] * len(examples)),
        "tokens": int(examples.lengths.sum()),
        "verified": found.details["verified"],
        "seconds": seconds,
    }


def row(name: str, trials: list[Trial]) -> list[str]:
    def total(key: str) -> int:
        return sum(trial[key] for trial in trials)

    def mean(key: str) -> float:
        return statistics.fmean(trial[key] for trial in trials)

    return [
        name,
        str(len(trials)),
        f"{total('exact')} of {total('sentences')}",
        *(f"{mean(key):.2f} ({mean(f'baseline_{key}'):.2f})" for key in SCORES.values()),
        str(total("verified")),
        f"{max(trial['seconds'] for trial in trials):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--messages", type=int, default=3, help="for each client")
    parser.add_argument("--only", default="", help="a regular expression for the clients' names")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    options.results.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, condition in CONDITIONS.items():
        stem = re.sub(r"\W+", "-", name.lower())
        for index in range(options.messages if re.search(options.only, name) else 0):
            if not (path := options.results / f"{stem}.{index}.json").exists():
                partial = path.with_suffix(".partial")
                partial.write_text(json.dumps(run_trial(condition, index)))
                partial.replace(path)
        if paths := sorted(options.results.glob(f"{stem}.*.json")):
            rows.append(row(name, [json.loads(path.read_text()) for path in paths]))
    header = ["Client", "Messages", "Exact", *SCORES, "Verified", "Most seconds"]
    print_table(describe_machine(), header, rows)


if __name__ == "__main__":
    main()
