"""A cell's row: figures with intervals over seeds, and its verdicts."""

import math
from statistics import fmean
from typing import Any

from attacks.audits.content import CONTENT
from attacks.modality import Leakage, modality_named

from ..audits.messages import Row
from ..audits.settings import AuditSettings
from ..audits.verdicts import INCONCLUSIVE, LEAKS, RESISTED
from ..views.formats import metric_names
from .cells import Cell
from .intervals import interval
from .jobs import Job, Outcome
from .plan import Plan
from .verdicts import Evidence, judged

_OF_LEAKAGE = ("leakage", "baseline", "worst", "second", "second_baseline", "by_round")
_OF_CONTENT = ("messages", "broken", "not_applicable", "caveats", "verdict", "why")
_BROKEN_BY_ANOTHER = "These messages leak to another attack in this study."


def summarise(plan: Plan, outcomes: dict[Job, dict[str, Outcome]]) -> list[Row]:
    """A row for each cell, numbered from 1. Controls must come before their cells."""
    rows: dict[Cell, Row] = {}
    evidence: dict[Cell, Evidence] = {}
    for number, (cell, jobs) in enumerate(plan.jobs.items(), 1):
        own = {job: outcomes[job][cell.title] for job in jobs}
        row = rows[cell] = {"cell": number, "labels": cell.labels, "implied": sorted(cell.implied)}
        row |= {"modality": plan.modalities[cell], **_training(own), "audits": {}}
        if cell.attack is None:
            continue
        evidence[cell] = Evidence.of(_results(own), bool(row["failures"]))
        ours, control = evidence[cell], evidence[cell.control or cell]
        row["control"] = rows[cell.control or cell]["cell"]
        row["attack"] = AuditSettings(**cell.attack).of_attack(naive=False)
        _add_content(row, ours, control)
        row["audits"] = {question: judged(question, ours, control) for question in ours.questions}
    _heed_other_attacks([rows[cell] for cell in evidence])
    for cell in evidence:
        rows[cell] |= {key: rows[cell]["audits"][CONTENT][key] for key in _OF_CONTENT}
    return list(rows.values())


def _heed_other_attacks(rows: list[Row]) -> None:
    """Cells that differ only in the attack share their messages, and so their leaks."""
    audits = [
        ((*row["runs"].values(), question), own)
        for row in rows
        for question, own in row["audits"].items()
    ]
    leaked = {(key, k["on"]) for key, own in audits for k in own["kinds"] if k["verdict"] == LEAKS}
    for key, own in audits:
        broken = [kind for kind in own["kinds"] if (key, kind["on"]) in leaked]
        for judgement in (own, *broken) if broken else ():
            if judgement["verdict"] == RESISTED:
                judgement |= {"verdict": INCONCLUSIVE, "why": _BROKEN_BY_ANOTHER}


def _results(outcomes: dict[Job, Outcome]) -> list[Row]:
    return [
        {"run": job.key, "seed": job.seed, "round": int(result["observation"].split("-")[1])}
        | result
        for job, outcome in outcomes.items()
        for result in outcome.attacks
    ]


def _training(outcomes: dict[Job, Outcome]) -> Row:
    histories = [outcome.rounds for outcome in outcomes.values()]
    failures = {str(job.seed): o.error for job, o in outcomes.items() if o.error}
    return {
        "runs": {str(job.seed): job.key for job in outcomes},
        "failures": failures,
        "replies_left_out": sum(len(line["failures"]) for lines in histories for line in lines),
        "batch_size": next((o.batch_size for o in outcomes.values() if not o.error), None),
        # A mean of the seeds that survived would flatter the cell.
        "figures": None if failures else _costs(histories) | _checked_epsilon(outcomes),
    }


def _add_content(row: Row, cell: Evidence, control: Evidence) -> None:
    """The figures are the chosen attack's, since only a verdict may pick by the truth."""
    shown = cell.shown(CONTENT, control)
    scored = shown.attempts[0].results if shown and shown.attempts else []
    measure = modality_named(row["modality"]).leakage if scored else None
    leaked = [own.leak.results for own in cell.questions[CONTENT] if own.leak]
    pictured = shown.shown.results if shown and shown.leak else next(iter(leaked), scored)
    described = scored or cell.results
    row |= {
        "threat_model": described[-1]["threat_model"] if described else [],
        "examples": _examples(pictured, measure) if measure else [],
        "measures": [measure.main, measure.second] if measure else None,
        "methods": sorted({result["method"] for result in scored}),
    }
    if row["figures"]:
        row["figures"] |= _leakage(scored, measure) if measure else dict.fromkeys(_OF_LEAKAGE)


def _costs(histories: list[list[Row]]) -> Row:
    finals = [lines[-1] for lines in histories]
    spent = max(finals, key=lambda line: math.inf if line["epsilon"] is None else line["epsilon"])
    central = [line["central_epsilon"] for line in finals if "central_epsilon" in line]
    metric = metric_names(finals[0])[0]
    keys = {"utility": metric, "accuracy": "accuracy"}
    keys |= {f"personal_{name}": f"personal_{key}" for name, key in keys.items()}
    return {
        "metric": metric,
        **{name: interval([line.get(key) for line in finals]) for name, key in keys.items()},
        "bytes_up": interval([sum(line["bytes_up"] for line in lines) for lines in histories]),
        **{key: spent.get(key) for key in ("epsilon", "delta", "privacy_unit", "no_epsilon")},
        "central_epsilon": max(central, default=None),
    }


def _checked_epsilon(outcomes: dict[Job, Outcome]) -> Row:
    checks = [one.epsilon_check for one in outcomes.values() if "estimated" in one.epsilon_check]
    unchecked = (one.epsilon_check.get("not_applicable") for one in outcomes.values())
    caveats = [*filter(None, unchecked), *(said for check in checks for said in check["caveats"])]
    return {
        "epsilon_caveats": list(dict.fromkeys(caveats)),
        "estimated_epsilon": _mean([check["estimated"] for check in checks]) if checks else None,
        "epsilon_faults": list(dict.fromkeys(f for check in checks for f in check["faults"])),
    }


def _leakage(messages: list[Row], measure: Leakage) -> Row:
    def means(key: str, by: str) -> dict[Any, float | None]:
        groups = sorted({message[by] for message in messages})
        return {g: _mean([m["scores"][key] for m in messages if m[by] == g]) for g in groups}

    def over_seeds(key: str) -> Row | None:
        return interval(list(means(key, "seed").values()))

    perceptual = ("lpips", "baseline_lpips") if "lpips" in messages[0]["scores"] else ()
    return {
        **{key: over_seeds(key) for key in perceptual},
        "leakage": over_seeds(measure.main),
        "baseline": over_seeds(f"baseline_{measure.main}"),
        "worst": max(message["scores"][measure.worst] for message in messages),
        "second": over_seeds(measure.second),
        "second_baseline": over_seeds(f"baseline_{measure.second}"),
        "by_round": {str(number): mean for number, mean in means(measure.main, "round").items()},
    }


def _examples(messages: list[Row], measure: Leakage) -> list[Row]:
    """Of each captured round, the message that leaked most."""
    ranked = sorted(
        messages, key=lambda message: (message["round"], message["scores"][measure.worst])
    )
    most = {message["round"]: message for message in ranked}
    return [{key: m[key] for key in ("run", "seed", "round", "folder")} for m in most.values()]


def _mean(values: list[Any]) -> float | None:
    return None if None in values else fmean(values)
