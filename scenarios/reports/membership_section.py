"""The findings of the membership audit, beside what an epsilon allows."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from attacks.audits.audit import Finding
from attacks.membership_inference.roc import FPR
from harness.privacy.epsilon import most_tpr

from ..views.figures import COLOURS, new_axes
from ..views.formats import rounded_up
from ..views.table import Table

Details = dict[str, Any]

BEATS_EPSILON = (
    "The membership test did better than the local epsilon allows, so check that the mechanism "
    "does what it declares."
)
_LOWEST_RATE = 1e-3


def membership_table(
    groups: dict[str, list[Finding]], epsilon: float | None, delta: float | None
) -> Table:
    """A row for each group of messages. Give `epsilon` only if it covers those messages."""
    header = ["Messages", "Count", "Members", "Non-members", "AUC", f"TPR at {FPR:.0%} FPR"]
    rows = [
        [
            name,
            *(f"{count:,}" for count in (len(found), *_totals(found))),
            "{:.3f} ({:.3f} to {:.3f})".format(*_pooled(found, "auc")),
            "{:.1%} ({:.1%} to {:.1%})".format(*_pooled(found, "tpr")),
        ]
        for name, found in _series(groups)
    ]
    notes = [
        "Non-members have the same labels as the members. Each figure is the mean over a row's "
        "messages, with a 95% interval for the choice of candidates."
    ]
    if any("edges" in finding.details for found in groups.values() for finding in found):
        notes.append(
            "Edges are told from pairs of the client's nodes with the same classes and equally "
            "similar features."
        )
    rows.append(["Chance", "", "", "", "0.500", f"{FPR:.1%}"])
    if epsilon is not None:
        most = f"{_most_auc(epsilon, delta or 0):.3f}", f"{most_tpr(epsilon, delta or 0, FPR):.1%}"
        rows.append([f"The most that epsilon {rounded_up(epsilon)} allows", "", "", "", *most])
    return Table("Membership", header, rows, notes)


def beats_epsilon(found: list[Details], epsilon: float, delta: float | None) -> bool:
    """Whether the whole interval of their mean AUC lies above what any test can reach."""
    _, low, _ = _pooled(found, "auc")
    return low > _most_auc(epsilon, delta or 0)


def roc_figure(
    groups: dict[str, list[Finding]], epsilon: float | None, delta: float | None
) -> Figure:
    """Each group's mean ROC curve on logarithmic axes, as far down as its non-members reach."""
    figure, axes = new_axes("False positive rate", "True positive rate")
    figure.set_size_inches(6.8, 3.6)
    for at, (name, found) in enumerate(_series(groups)):
        curves = [own["roc"] for own in found]
        fpr = np.geomspace(max(own[0][0] for own in curves), 1, 100)
        tpr = np.mean([np.interp(fpr, *own) for own in curves], axis=0)
        style = ("-", "-.", (0, (5, 1)))[at // len(COLOURS) % 3]
        axes.plot(fpr, tpr, label=name.replace("$", r"\$"), linestyle=style)
    rates = np.geomspace(_LOWEST_RATE, 1, 200)
    axes.plot(rates, rates, color="grey", linestyle=":", label="Chance")
    if epsilon is not None:
        most = [most_tpr(epsilon, delta or 0, rate) for rate in rates]
        axes.plot(rates, most, "k--", linewidth=1, label=f"Bound at epsilon {rounded_up(epsilon)}")
    axes.set(xscale="log", yscale="log", xlim=(_LOWEST_RATE, 1), ylim=(_LOWEST_RATE, 1.15))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}%"))
        axis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return figure


def _series(groups: dict[str, list[Finding]]) -> Iterator[tuple[str, list[Details]]]:
    for name, findings in groups.items():
        if findings:
            yield name, [finding.details for finding in findings]
        if edges := [own.details["edges"] for own in findings if "edges" in own.details]:
            yield f"{name}: edges", edges


def _totals(found: list[Details]) -> list[int]:
    return [sum(own[key] for own in found) for key in ("members", "non_members")]


def _pooled(found: list[Details], key: str) -> tuple[float, float, float]:
    """The mean and its interval, each of whose arms adds the messages' own in quadrature."""
    mean = fmean(own[key] for own in found)
    below, above = (
        math.hypot(*(own[f"{key}_interval"][end] - own[key] for own in found)) / len(found)
        for end in (0, 1)
    )
    return mean, max(mean - below, 0), min(mean + above, 1)


def _most_auc(epsilon: float, delta: float) -> float:
    """The area under `most_tpr`, whose straight pieces meet at these rates."""
    rates = [0, (1 - delta) / (1 + math.exp(min(epsilon, 700))), 1 - delta, 1]
    return float(np.trapezoid([most_tpr(epsilon, delta, rate) for rate in rates], rates))
