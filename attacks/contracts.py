"""What an attack, a modality and an audit promise, as checks to run on one of your own.

Each raises an `AssertionError` that says which promise is broken. Give them a small message. A
`truth` is what `Examples.truth` returns, with public knowledge under the prefix `public/`.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from harness.core.randomness import borrowed_torch_generator
from harness.observation import Observation
from meta import Params

from .attack import Attack, Budget, Reconstruction
from .audits.audit import Audit, Case, Finding, Series
from .choice import invert
from .modality import Modality, NotApplicableError, modality_name, modality_named

__all__ = ["check_attack", "check_audit", "check_modality"]


def check_attack(attack: Attack, observation: Observation) -> None:
    """Check that an attack returns a well-formed result, repeats, and changes nothing.

    It runs twice with no time limit, so give it a small message and few iterations.

    Raises:
        AssertionError: It names the promise that is broken.
    """
    _checked_run(attack.run, observation)


def check_modality(modality: Modality, observation: Observation, truth: Params) -> None:
    """Check a modality's attack, its scores and its rule for a leak, on one small message.

    The true examples must score above the baseline in any order and count as a leak, and a guess of
    zeros must not.

    Args:
        modality: The one to check.
        observation: A message of its kind of data.
        truth: The examples behind that message, as `Modality.score` takes them.

    Raises:
        AssertionError: It names the promise that is broken.
    """
    try:
        found = _checked_run(modality.attack, observation)
    except NotApplicableError:
        _promise(
            modality.no_reconstruction != Modality.no_reconstruction,
            "A modality with no attack must say why, in no_reconstruction.",
        )
        return
    _promise(hasattr(modality, "leakage"), "It must say which scores stand for leakage.")
    main, worst, second = asdict(modality.leakage).values()
    copy = replace(
        found, inputs=truth["inputs"], labels=truth["labels"], edge_index=truth.get("edge_index")
    )
    with _unchanged(lambda: truth, "Scoring must leave the truth as it is."):
        scores, exact = modality.score(found, truth), modality.score(copy, truth)
    _promise(_is_json(scores) and _is_json(exact), "The scores must be finite JSON values.")
    for key in (main, worst, second, f"baseline_{main}", f"baseline_{second}"):
        _promise(key in scores, f"The scores must hold {key!r}.")
    _promise(exact[main] > exact[f"baseline_{main}"], "The truth must score above the baseline.")
    _promise(
        math.isclose(scores[f"baseline_{main}"], exact[f"baseline_{main}"]),
        "The baseline must not depend on the reconstruction.",
    )
    _promise(
        math.isclose(modality.score(_reversed(copy), truth)[main], exact[main]),
        "The scores must not depend on the order of the rebuilt examples.",
    )
    _promise(
        modality.is_broken(exact) and modality.leaks([exact], 2),
        "An exact reconstruction must count as broken, and as a leak.",
    )
    blank = replace(copy, inputs=torch.zeros_like(copy.inputs))
    _promise(
        not modality.leaks([modality.score(blank, truth)], 2), "A guess of zeros must be no leak."
    )


def check_audit(
    audit: Audit,
    observation: Observation,
    truth: Params,
    unrelated: Params,
    classes: int,
    question: Params | None = None,
) -> None:
    """Check that an audit finds a plain leak, and finds none against another client's data.

    Args:
        audit: The one to check.
        observation: A small message that gives the answer away.
        truth: The examples behind that message, as in `Case.truth`.
        unrelated: The same for another client.
        classes: How many classes the data has.
        question: What `Audit.answer` is shown, if it needs candidates.

    Raises:
        AssertionError: It names the promise that is broken.
    """
    modality = modality_named(modality_name(observation.inputs))
    try:
        found = invert(observation)
    except NotApplicableError:
        found = None

    def examine(against: Params) -> Series:
        with _left_alone(observation), borrowed_torch_generator(0):
            guess = audit.answer(observation, question or {}, 0)
        scores = None if found is None else modality.score(found, against)
        granted = observation.labels is not None
        with _unchanged(lambda: against, "Scoring must leave the truth as it is."):
            finding = audit.score(Case(against, classes, modality, granted, guess, found, scores))
        _promise(isinstance(finding, Finding), "score must return a Finding.")
        _promise(_is_json(asdict(finding)), "A finding must hold finite JSON values.")
        return Series([finding], [scores] if scores else [], classes, modality)

    own = examine(truth)
    _promise(own.findings == examine(truth).findings, "One seed must give one finding.")
    (finding,) = own.findings
    _promise(
        finding.figure > finding.baseline and finding.broken and audit.leaks(own),
        "A message that gives the answer away must beat the baseline, be broken, and leak.",
    )
    _promise(not audit.leaks(examine(unrelated)), "Another client's data must not count as leaked.")


def _checked_run(
    run: Callable[[Observation, Budget, int], Reconstruction], observation: Observation
) -> Reconstruction:
    def once() -> Reconstruction:
        with _left_alone(observation), borrowed_torch_generator(0):
            return run(observation, Budget(None), 0)

    found = once()
    _promise(isinstance(found, Reconstruction), "An attack must return a Reconstruction.")
    count, inputs = observation.inputs.known_count, found.inputs
    _promise(count in (None, len(inputs)), f"It must return all {count} examples.")
    _promise(len(found.labels) == len(inputs), "It must return a label for each example.")
    _promise(inputs.isfinite().all(), "The rebuilt examples must be finite.")
    _promise(not inputs.requires_grad, "The rebuilt examples must be detached.")
    _promise(_is_json([found.mismatch, found.details]), "mismatch and details must be JSON values.")
    _promise(once().inputs.equal(inputs), "With no time limit, one seed must give one result.")
    return replace(found, description=observation.inputs)


def _reversed(found: Reconstruction) -> Reconstruction:
    edges = None if found.edge_index is None else len(found.inputs) - 1 - found.edge_index
    inputs, labels = found.inputs.flip(0), found.labels.flip(0)
    return replace(found, inputs=inputs, labels=labels, edge_index=edges)


def _left_alone(observation: Observation) -> Any:
    def tensors() -> Params:
        update = {f"update/{name}": tensor for name, tensor in observation.update.items()}
        return observation.model.state_dict() | update

    return _unchanged(tensors, "The Observation must be left as it is.")


@contextmanager
def _unchanged(tensors: Callable[[], Params], sentence: str) -> Iterator[None]:
    before = {name: tensor.clone() for name, tensor in tensors().items()}
    yield
    after = tensors()
    same = after.keys() == before.keys() and all(t.equal(after[n]) for n, t in before.items())
    _promise(same, sentence)


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _promise(is_kept: object, sentence: str) -> None:
    if not is_kept:
        raise AssertionError(sentence)
