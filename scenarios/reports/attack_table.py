"""The scores of a run's attacks, as the terminal and the report both show them."""

from statistics import fmean

from attacks.modality import modality_named

from ..audits.messages import Row, by_kind
from ..audits.portfolio import attack_names
from ..audits.verdicts import FEW_BROKEN, INCONCLUSIVE, LEAKS, Tally, audit_names, tallies
from ..views.formats import MISSING
from ..views.table import Table
from ..views.view import Measure, view_named

CHOSEN_WEIGHTS = "on weights that the server chose"
_MEANING = (
    "A message is broken when it gave away clearly more than the baseline. It takes a study, with "
    "an undefended control, to say that a defence resisted."
)


def attack_table(results: list[Row]) -> Table:
    """A row for each attack, and a mean for each group of them with equal settings."""
    results = [
        r | {"variant": bracketed(n)} for r, n in zip(results, attack_names(results), strict=True)
    ]
    view = view_named(results[0]["modality"])
    columns = view.columns([result["scores"] or {} for result in results])
    named = [(r["observation"] + r["variant"] + _stopped(r), r["scores"] or {}) for r in results]
    groups: dict[str, list[Row]] = {}
    for kind, own in (kinds := by_kind(results)).items():
        which = f" of {kind.text(own)}{f' {CHOSEN_WEIGHTS}' * kind.crafted}" * (len(kinds) > 1)
        for result in own:
            groups.setdefault(f"mean{which}{result['variant']}", []).append(result["scores"] or {})
    if not any(map(_stopped, results)):
        named += [(name, view.summary(own)) for name, own in groups.items() if len(own) > 1]
    rows = [[name, *(cell(score) for cell in columns.values())] for name, score in named]
    return Table("Reconstructions", ["Message", *columns], rows, _notes(results))


def audit_table(results: list[Row]) -> Table:
    """A row for each audit and kind of message, with the figure of the attack that found a leak."""
    rows, notes = [], []
    for own in (own for audit in audit_names(results) for own in tallies(audit, results)):
        text = f"{own.text}{f' {CHOSEN_WEIGHTS}' * own.kind.crafted}"
        is_few = bool(own.broken and not own.leak)
        said = filter(None, [own.not_applicable, FEW_BROKEN * is_few, *own.caveats])
        notes += [(sentence, f"{own.audit} of {text}") for sentence in said]
        cells = [MISSING] * 3
        if own.attempts:
            title, figure, baseline = figures_of(own)
            cells = [title, f"{figure} ({baseline})", f"{own.broken}/{own.messages}"]
        verdict = LEAKS + bracketed(own.leak.name) if own.leak else INCONCLUSIVE
        rows.append([own.audit, text, *cells, verdict if own.attempts else "does not apply"])
    header = ["Audit", "Messages", "Measure", "Mean (baseline)", "Broken", "Verdict"]
    about = grouped(notes)
    explained = [
        f"On the {'; '.join(subjects)}: {sentence}" for sentence, subjects in about.items()
    ]
    return Table("Audits", header, rows, [*explained, _MEANING])


def figures_of(tally: Tally) -> tuple[str, str, str]:
    """The measure's title, and the means of the figure and of its baseline."""
    findings = tally.shown.findings
    measure = audit_measure(tally.measure, tally.shown.results[0]["modality"])
    figure, baseline = fmean(f.figure for f in findings), fmean(f.baseline for f in findings)
    return measure.title, measure.show(figure), measure.show(baseline)


def audit_measure(title: str, modality: str) -> Measure:
    """An audit with no title of its own uses the modality's main score."""
    leakage = getattr(modality_named(modality), "leakage", None)
    if title or leakage is None:
        return Measure(title or "Leakage")
    return view_named(modality).measure(leakage.main)


def bracketed(text: str | None) -> str:
    return f" ({text})" if text else ""


def grouped(notes: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Each sentence once, with all that it was said of."""
    about: dict[str, list[str]] = {}
    for sentence, subject in dict.fromkeys(notes):
        about.setdefault(sentence, []).append(subject)
    return about


def _notes(results: list[Row]) -> list[str]:
    """Why an attack did not apply, or what it ignored: once each, after its rows."""
    about = grouped(
        [
            (sentence, result["observation"] + result["variant"])
            for result in results
            for sentence in (result.get("not_applicable"), *result["details"].get("ignored", ()))
            if sentence
        ]
    )
    return [
        f"{'Each attack' if len(names) == len(results) > 1 else ', '.join(names)}: {sentence}"
        for sentence, names in about.items()
    ]


def _stopped(result: Row) -> str:
    return ", interrupted" if result["details"].get("interrupted") else ""
