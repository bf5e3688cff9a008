"""Sentences on what a study's tables leave out of their columns."""

from collections.abc import Iterable

from .attack_table import bracketed, grouped
from .study_columns import Row, axis_title, question_title, questions, title_of, varying_axes

MEANINGS = (
    "Leaks: the attack learned more than luck explains once in 100 times. Resisted: no attack did, "
    "though they broke the undefended control and could model the defence; a stronger attack may "
    "still succeed. Inconclusive: neither can be said."
)
SCORES = (
    "Baseline: the same scores for an attacker with no update. Worst: the first score, on the "
    "example that leaked most. Broken: the messages that gave away clearly more than the baseline."
)


def caption(rows: list[Row]) -> str:
    """For a table that has every column."""
    audited = [attack(rows), *sources(rows, questions(rows))] if questions(rows) else []
    return " ".join(filter(None, [*setup(rows), *guarantees(rows), *audited]))


def setup(rows: list[Row]) -> list[str]:
    """What all cells share."""
    fixed = [
        f"{axis_title(axis).lower()} {text}"
        for axis, text in rows[0]["labels"].items()
        if all(row["labels"][axis] == text for row in rows)
    ]
    return [*[f"Every cell has {', '.join(fixed)}."] * bool(fixed), batches(rows), seeds(rows)]


def seeds(rows: list[Row]) -> str:
    count = len(rows[0]["runs"])
    return f"Means over {count} seeds, with 95% intervals." if count > 1 else "One seed."


def batches(rows: list[Row]) -> str:
    sizes = [row["batch_size"] for row in rows if "batch_size" in row and row["figures"]]
    named = _either(str(size or "all of a client's examples") for size in sizes)
    return named and f"The batch size is {named}."


def attack(rows: list[Row]) -> str:
    """Its name and its budget."""
    settings = [row["attack"] for row in rows if "attack" in row]
    used = sorted(
        {m for row in rows for m in row.get("methods", ()) if not row["attack"]["method"]}
    )
    default = "the strongest that applies" + bracketed(", ".join(used))
    names = _either(_method(own["method"]) if own["method"] else default for own in settings)
    budgets = _either(map(_budget, settings))
    return names and f"The attack is {names}, with {budgets} for each message."


def sources(rows: list[Row], asked: list[str]) -> list[str]:
    """Which messages the figures are of."""
    axes, sentences = varying_axes(rows), []
    for question in asked:
        audits = {title_of(row, axes): row["audits"].get(question, {}) for row in rows}
        measured = {title: own for title, own in audits.items() if own.get("on") and own["figure"]}
        said = grouped([(_messages(own), title) for title, own in measured.items()])
        if said:
            usual, *others = sorted(said, key=lambda text: -len(said[text]))
            title, measure = question_title(question), next(iter(measured.values()))["measure"]
            name = measure if measure.startswith(title) else title + bracketed(measure.lower())
            sentences.append(f"{name}: measured on {usual}.")
            sentences += [f"For {'; '.join(said[text])}, on {text}." for text in others]
    return sentences


def guarantees(rows: list[Row]) -> list[str]:
    """Whom each epsilon that the table shows holds against."""
    meanings = {
        "epsilon": "The local epsilon is for delta {:g} and the unit shown. It covers the messages "
        "alone, and holds against the server.",
        "central_epsilon": "The central epsilon is for delta {:g}. It covers the global models, "
        "against anyone who does not know which clients took part. It gives nothing against the "
        "server, whose view the attacks have.",
    }
    figures = [row["figures"] for row in rows if row["figures"]]
    return [
        meaning.format(delta)
        for key, meaning in meanings.items()
        for delta in sorted({own["delta"] for own in figures if own.get(key) is not None})
    ]


def _messages(audit: Row) -> str:
    if audit.get("is_probe") or not audit.get("examples"):
        return audit["on"]
    return f"{audit['on']}, at a client size of {audit['examples']:,.0f}"


def _method(method: Row) -> str:
    work = [f"{method[key]:g} {key}" for key in ("iterations", "work") if method.get(key)]
    return method["name"] + bracketed(", ".join(work))


def _budget(settings: Row) -> str:
    if settings["seconds"] is None:
        return "a fixed amount of work"
    return f"{settings['seconds']:g} s of {'CPU' if 'clock' in settings else 'wall'} time"


def _either(texts: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(texts))
