"""An update of pure noise is called a leak no more often than the stated rate.

What an attack makes of noise does not depend on the client's data, but for any granted labels. So a
few real attacks are each scored against the data of many clients.
"""

from dataclasses import replace

import pytest
import torch
from scipy.stats import binom

import attacks
import harness
from attacks.modality import LUCK, modality_name
from harness.core.storage import with_prefix
from harness.federation.federation import Federation

CLIENTS, MESSAGES = 120, 2
SETTINGS = {
    "images": {"dataset": "digits", "model": "mlp"},
    "skewed": {
        "dataset": "digits",
        "model": "mlp",
        "partition": {"name": "dirichlet", "alpha": 0.1},
    },
    "table": {},
    "graph": {"dataset": "generated-graph", "partition": {"name": "neighbourhood", "nodes": 8}},
}
METHODS = {
    "images": {"name": "matching", "iterations": 20},
    "table": {"name": "table-matching", "iterations": 20, "restarts": 1},
    "graph": {"name": "graph-matching", "work": 0.1, "nodes": 8},
}


def from_noise(federation, examples, seed):
    model, inputs = federation.new_model(), examples.description()
    noise = {name: 0.01 * torch.randn_like(weight) for name, weight in model.named_parameters()}
    seen = harness.Observation.from_gradient(model, noise, inputs)
    return attacks.invert(seen, method=METHODS[modality_name(inputs)], seed=seed)


@pytest.mark.parametrize("kind", SETTINGS)
def test_noise_is_seldom_a_leak(kind, public_data):
    settings = SETTINGS[kind] or {
        "dataset": {"name": "table", "path": public_data("adult") / "adult.test", "target": -1}
    }
    federation = Federation(harness.FederationConfig(**settings, clients=12, max_examples=4))
    modality = attacks.MODALITIES.build(modality_name(federation.data.inputs))
    public, classes = federation.data.public_knowledge(), len(federation.data.class_names)
    active = [c for c in federation.active.tolist() if federation.training_count(c) >= 4]
    guesses = [from_noise(federation, federation.draw(active[0], 1), seed) for seed in range(4)]

    def case(at):
        examples = federation.draw(active[at % len(active)], at)
        truth = examples.truth() | with_prefix("public", public)
        found = replace(guesses[int(torch.randint(4, ()))], description=examples.description())
        return attacks.Case(
            truth, classes, modality, found=found, scores=modality.score(found, truth)
        )

    cases = [case(at) for at in range(CLIENTS)]
    for audit in map(attacks.AUDITS.build, ("content", "labels")):
        findings, scores = [audit.score(one) for one in cases], [one.scores for one in cases]
        groups = [slice(at, at + MESSAGES) for at in range(0, CLIENTS, MESSAGES)]
        series = [attacks.Series(findings[own], scores[own], classes, modality) for own in groups]
        assert sum(map(audit.leaks, series)) <= binom.ppf(0.99, len(series), LUCK)
        assert not audit.leaks(attacks.Series(findings, scores, classes, modality))
