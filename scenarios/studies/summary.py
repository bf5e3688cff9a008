"""A cell's row: figures with intervals over seeds, and a verdict."""

import math
from statistics import fmean, stdev
from typing import Any

from scipy.stats import t as student

from attacks.audits.content import CONTENT
from attacks.modality import Leakage, modality_named

from ..audits.verdicts import (
    LEAKS,
    RESISTED,
    Row,
    audit_names,
    findings_of,
    tally,
    why_inconclusive,
)
from ..views.formats import metric_names
from .cells import Cell
from .jobs import Job, Outcome
from .plan import Plan

_OF_LEAKAGE = ("leakage", "baseline", "worst", "second", "second_baseline", "by_round")
_OF_CONTENT = ("broken", "not_applicable", "caveats", "verdict")


def summarise(plan: Plan, outcomes: dict[Job, Outcome]) -> list[Row]:
    """A row for each cell, numbered from 1. Controls must come before their cells."""
    rows: dict[Cell, Row] = {}
    for number, (cell, own) in enumerate(plan.jobs.items(), 1):
        row = rows[cell] = {"cell": number, "labels": cell.labels}
        control = rows[cell.control or cell]
        row["control"] = control["cell"]
        row["modality"] = plan.modalities[cell]
        row |= _figures({job: outcomes[job] for job in own}, row["modality"])
        attacks = [outcomes[job].attacks for job in own]
        row["audits"] = {}
        for name in dict.fromkeys([CONTENT, *audit_names([a for seed in attacks for a in seed])]):
            _add_audit(name, attacks, row, control)
        row |= {key: row["audits"][CONTENT][key] for key in _OF_CONTENT}
    return list(rows.values())


def _add_audit(name: str, by_seed: list[list[Row]], row: Row, control: Row) -> None:
    own = row["audits"][name] = tally(name, [result for results in by_seed for result in results])
    findings = [findings_of(name, results) for results in by_seed]
    for key in ("figure", "baseline"):
        own[key] = _interval([_mean([getattr(f, key) for f in seed]) for seed in findings])
    own["why"] = None
    if own["verdict"] != LEAKS:
        theirs = control["audits"].get(name, tally(name, []))
        own["why"] = why_inconclusive(row | own, control | theirs)
        own["verdict"] = own["verdict"] if own["why"] else RESISTED


def _figures(outcomes: dict[Job, Outcome], modality_name: str) -> Row:
    messages: list[Row] = [
        {"run": job.key, "seed": job.seed, "round": int(result["observation"].split("-")[1])}
        | result
        for job, outcome in outcomes.items()
        for result in outcome.attacks
    ]
    modality, scored = modality_named(modality_name), [m for m in messages if m["scores"]]
    histories = [outcome.rounds for outcome in outcomes.values()]
    row: Row = {
        "runs": {str(job.seed): job.key for job in outcomes},
        "failures": {str(job.seed): o.error for job, o in outcomes.items() if o.error},
        "replies_left_out": sum(len(line["failures"]) for lines in histories for line in lines),
        "messages": len(messages),
        "threat_model": messages[-1]["threat_model"] if messages else [],
        "examples": _examples(scored, modality.leakage) if scored else [],
        "measures": [modality.leakage.main, modality.leakage.second] if scored else None,
        "figures": None,
    }
    # A mean of the seeds that survived would flatter the cell.
    if not row["failures"]:
        row["figures"] = _costs(histories) | dict.fromkeys(_OF_LEAKAGE)
        if scored and len(scored) == len(messages):
            row["figures"] |= _leakage(list(outcomes.values()), messages, modality.leakage)
    return row


def _costs(histories: list[list[Row]]) -> Row:
    finals = [lines[-1] for lines in histories]
    spent = max(finals, key=lambda line: math.inf if line["epsilon"] is None else line["epsilon"])
    central = [line["central_epsilon"] for line in finals if "central_epsilon" in line]
    metric = metric_names(finals[0])[0]
    keys = {"utility": metric, "accuracy": "accuracy"}
    keys |= {f"personal_{name}": f"personal_{key}" for name, key in keys.items()}
    return {
        "metric": metric,
        **{name: _interval([line.get(key) for line in finals]) for name, key in keys.items()},
        "bytes_up": _interval([sum(line["bytes_up"] for line in lines) for lines in histories]),
        **{key: spent.get(key) for key in ("epsilon", "delta", "privacy_unit", "no_epsilon")},
        "central_epsilon": max(central, default=None),
    }


def _leakage(outcomes: list[Outcome], messages: list[Row], measure: Leakage) -> Row:
    def over_seeds(key: str) -> Row | None:
        return _interval([_mean([a["scores"][key] for a in o.attacks]) for o in outcomes])

    rounds = sorted({message["round"] for message in messages})
    return {
        "leakage": over_seeds(measure.main),
        "baseline": over_seeds(f"baseline_{measure.main}"),
        "worst": max(message["scores"][measure.worst] for message in messages),
        "second": over_seeds(measure.second),
        "second_baseline": over_seeds(f"baseline_{measure.second}"),
        "by_round": {
            str(r): fmean(m["scores"][measure.main] for m in messages if m["round"] == r)
            for r in rounds
        },
    }


def _examples(messages: list[Row], measure: Leakage) -> list[Row]:
    """Of each captured round, the message that leaked most."""
    ranked = sorted(
        messages, key=lambda message: (message["round"], message["scores"][measure.worst])
    )
    most = {message["round"]: message for message in ranked}
    return [{key: m[key] for key in ("run", "seed", "round", "folder")} for m in most.values()]


def _mean(values: list[Any]) -> float | None:
    return None if None in values or not values else fmean(values)


def _interval(values: list[Any]) -> Row | None:
    """The mean, and the half-width of Student's 95% interval, which one seed does not give."""
    if None in values:
        return None
    count = len(values)
    width = float(student.ppf(0.975, count - 1)) * stdev(values) / count**0.5 if count > 1 else None
    return {"mean": fmean(values), "ci95": width}
