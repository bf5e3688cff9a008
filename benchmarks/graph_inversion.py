"""Graph recovery on subgraphs of citation graphs, beside plain gradient matching in equal time.

    METAMONKEY_DATA=DATA python benchmarks/graph_inversion.py --results DIR

Each finished trial is stored in DIR, and a second call resumes. Times are CPU time on one thread.

The victims are breadth-first subgraphs with every node labelled, around odd-numbered roots in a
fixed order. The attack was tuned on even roots and other model seeds, though neighbourhoods can
overlap. It runs with its defaults and no time limit. Scores are means over graphs, after matching
nodes one to one.

With nearly as many nodes as the layer has units, the hidden rows no longer single out
neighbourhoods, and duplicate nodes are often wrong. Rounding hides weak nodes. Under dropout no
result is verified, even an exact one. A verified graph may still have wrong labels that give the
same gradient.
"""

import argparse
import json
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from graph_inversion_cases import CONDITIONS, Cases
from sklearn.metrics import roc_auc_score
from timing import describe_machine, print_table

from attacks import Attack, GraphMatching, GraphRecovery, node_membership, score_graph
from attacks.attack import Budget
from harness.core.randomness import borrowed_torch_generator

SCORES = {
    "Exact nodes": "exact_nodes",
    "Feature F1": "feature_f1",
    "Edge F1": "edge_f1",
    "Edge AUC": "edge_auc",
    "Labels": "label_accuracy",
    "Whole graph": "exact_graph",
}
LEAKS = {"Word F1": "word_f1", "Membership AUC": "membership_auc", "Class overlap": "class_overlap"}
METHODS = {
    "recovery": "Graph recovery",
    "matching": "Gradient matching, for as long as recovery took on the same graph",
    "matching-30s": "Gradient matching, for 30 s",
}
Trial = dict[str, Any]


class Trials:
    def __init__(self, results: Path, cases: Cases) -> None:
        self._results, self._cases = results, cases

    def get(self, name: str, method: str, index: int) -> Trial:
        path = self._results / f"{_stem(name, method)}{index}.json"
        if not path.exists():
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(self._run(name, method, index)))
            partial.replace(path)
        return json.loads(path.read_text())

    def _run(self, name: str, method: str, index: int) -> Trial:
        condition = CONDITIONS[name]
        whole = self._cases.whole(condition)
        observation, graph = self._cases.build(condition, index)
        attack: Attack = GraphRecovery()
        seconds = None
        if method != "recovery":
            attack = GraphMatching(nodes=condition.nodes)
            seconds = self.get(name, "recovery", index)["seconds"] if method == "matching" else 30
        budget = Budget(seconds, None, clock=time.process_time)
        with borrowed_torch_generator(0):
            found = attack.run(observation, budget, seed=0)
        trial: Trial = {"seconds": budget.elapsed(), "verified": found.details["verified"]}
        truth = graph.features, graph.batch()[1], graph.edge_index
        trial |= score_graph(found, *truth, mean_features=whole.features.mean(0))
        if method == "recovery":
            used = set(graph.features.any(0).nonzero()[:, 0].tolist())
            said = set(found.details["words_in_use"])
            candidates = whole.features[whole.features.any(1)]
            inside = torch.cdist(candidates, graph.features, p=1).amin(1) == 0
            scores = node_membership(observation, candidates)
            counts = graph.labels.bincount(minlength=len(whole.class_names))
            guessed = torch.tensor(found.details["class_counts"])
            trial |= {
                "word_f1": 2 * len(used & said) / (len(used) + len(said)),
                "membership_auc": float(roc_auc_score(inside, scores)),
                "class_overlap": float(counts.minimum(guessed).sum() / counts.sum()),
            }
        return trial


def report(results: Path) -> None:
    print(describe_machine())
    for method, title in METHODS.items():
        rows = [
            [
                name,
                str(len(trials)),
                *_means(trials, [*SCORES.values(), "verified"]),
                _times(trials),
            ]
            for name, trials in _stored(results, method).items()
        ]
        print_table(title, ["Condition", "Graphs", *SCORES, "Verified", "Median s (most)"], rows)
    recovered = _stored(results, "recovery").items()
    chance = [f"baseline_{key}" for key in SCORES.values()]
    print_table("Chance", ["Condition", *SCORES], [[n, *_means(t, chance)] for n, t in recovered])
    leaks = [[name, *_means(trials, list(LEAKS.values()))] for name, trials in recovered]
    print_table("What leaks besides", ["Condition", *LEAKS], leaks)


def _stem(name: str, method: str) -> str:
    return f"{re.sub(r'[^a-z0-9]+', '-', name)}_{method}_"


def _stored(results: Path, method: str) -> dict[str, list[Trial]]:
    paths = {name: sorted(results.glob(f"{_stem(name, method)}*.json")) for name in CONDITIONS}
    return {name: [json.loads(p.read_text()) for p in own] for name, own in paths.items() if own}


def _means(trials: list[Trial], keys: list[str]) -> list[str]:
    return [f"{statistics.fmean(t[k] for t in trials if t[k] is not None):.3f}" for k in keys]


def _times(trials: list[Trial]) -> str:
    seconds = [trial["seconds"] for trial in trials]
    return f"{statistics.median(seconds):.1f} ({max(seconds):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=os.environ.get("METAMONKEY_DATA"))
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--graphs", type=int, help="The most graphs a condition.")
    parser.add_argument("--matching", type=int, default=50, help="Graphs matched in equal time.")
    parser.add_argument("--long-matching", type=int, default=0, help="Graphs matched for 30 s.")
    parser.add_argument("--report", action="store_true", help="Print what is stored, and stop.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.report:
        if options.data is None:
            parser.error("Give the folder that holds Cora, by --data or METAMONKEY_DATA.")
        options.results.mkdir(parents=True, exist_ok=True)
        trials = Trials(options.results, Cases(options.data))
        most = {"matching": options.matching, "matching-30s": options.long_matching}
        # Graph by graph, so that an unfinished run covers every condition.
        for index in range(options.graphs or max(c.graphs for c in CONDITIONS.values())):
            for name in options.conditions:
                for method in METHODS:
                    if index < min(CONDITIONS[name].graphs, most.get(method, index + 1)):
                        trials.get(name, method, index)
    report(options.results)


if __name__ == "__main__":
    main()
