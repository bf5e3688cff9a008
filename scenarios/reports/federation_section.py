"""The part of a report that shows how training went."""

from itertools import accumulate
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..runs.folder import RunFolder
from ..views.figures import Series, data_uri, line_chart, new_axes
from ..views.formats import component_text, counted, metric_names, metric_title
from .tables import Table, federation_table

_MEASURED_ON = {
    "test set": "",
    "own data, unadapted": "unadapted_",
    "own data, adapted": "personal_",
}
_RELATIONS = {
    "replace": "replacing all of one client's data by as many other examples",
    "zero-out": "replacing one example by one that has no gradient. Replacing it by any other is "
    "two such steps, and no client's number of examples is hidden",
}


def _privacy_notes(last: dict[str, Any]) -> list[str]:
    notes = []
    if last["epsilon"] is not None:
        relation = "replace" if last["privacy_unit"] == "client" else "zero-out"
        notes.append(
            "The local epsilon holds for clients' messages, and so for the model, against a server "
            f"that reads them all. It is for {_RELATIONS[relation]}."
        )
    elif why := last.get("no_epsilon"):
        notes.append(f"There is no privacy guarantee against the server: {why}")
    if "central_epsilon" in last:
        notes.append(
            "The central epsilon holds for the global models, against anyone who does not know "
            "which clients took part. It is for one client's data being there or not. It gives "
            "nothing against the server, which reads each message before it adds the noise, nor "
            "against a reader of observations, of the checkpoint, which records who took part, or "
            "of a round's counts of clients and bytes."
        )
    if last["epsilon"] is None and "central_epsilon" not in last:
        return notes
    uncovered = [
        "the seed in config.json, which gives the noise away",
        "the hash of the data in provenance.json",
        "partition.safetensors, checkpoint/clients, truth, questions and attacks",
        "anything granted to an attacker",
        "clients' failures, and the losses and scores on their own data",
    ]
    if "cut_edges" in last:
        uncovered.append("the counts of edges, and the test scores, which clients' nodes shape")
    return [*notes, f"It does not cover {'; '.join(uncovered)}."]


def _charts(rounds: list[dict[str, Any]]) -> dict[str, Figure]:
    main, numbers = metric_names(rounds[-1])[0], [row["round"] for row in rounds]
    title, is_share = metric_title(main), main == "accuracy"

    def lines(keys: dict[str, str]) -> dict[str, Series]:
        known = {name: [r for r in rounds if r.get(key) is not None] for name, key in keys.items()}
        return {
            name: ([row["round"] for row in rows], [row[keys[name]] for row in rows])
            for name, rows in known.items()
            if rows
        }

    scores = lines({label: prefix + main for label, prefix in _MEASURED_ON.items()})
    losses = lines({"test set": "loss", "clients' training steps": "train_loss"})
    sent = {
        label: (numbers, list(accumulate(row.get(key, 0) / 1e6 for row in rounds)))
        for label, key in {"by clients": "bytes_up", "by the server": "bytes_down"}.items()
        if key in rounds[0]
    }
    charts = {
        f"{title} by round": line_chart(scores, "Round", title, percent=is_share),
        "Loss by round": line_chart(losses, "Round", "Loss"),
        "Bytes sent": line_chart(sent, "Round", "Sent so far, MB"),
    }
    if spread := rounds[-1].get("client_scores"):
        caption = f"Each client's {main} on its own data, held out where it holds any out"
        charts[caption] = _histogram(spread, title, is_share)
    return charts


def _histogram(spread: dict[str, list[float | None]], title: str, is_share: bool) -> Figure:
    figure, axes = new_axes(title, "Clients")
    scores = [[score for score in own if score is not None] for own in spread.values()]
    labels = ["adapted" if name.startswith("personal_") else "global model" for name in spread]
    axes.hist(scores, 20, range=(0, 1) if is_share else None, label=labels)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if is_share:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if len(spread) > 1:
        axes.legend(frameon=False)
    return figure


def _graph_notes(last: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    notes = [
        f"Under {component_text(settings['partition'])}, clients held {last['held_nodes']:,} of "
        f"{last['nodes']:,} nodes. {last['cut_edges']:,} of {last['edges']:,} edges were cut: no "
        "client held both their ends. Test nodes were scored in the whole graph."
    ]
    if last["shared_nodes"]:
        notes.append(f"Several clients held {last['shared_nodes']:,} of the nodes.")
    if last["shared_nodes"] and (last["epsilon"] is not None or "central_epsilon" in last):
        notes.append(
            "Epsilon covers one client's messages. It does not cover a node that another client "
            "holds too, since that client's messages also depend on it."
        )
    return notes


def federation_section(run: RunFolder) -> dict[str, Any] | None:
    rounds, settings = run.rounds(), run.settings
    if not rounds:
        return None
    failures = [
        [str(row["round"]), client, why]
        for row in rounds
        for client, why in row["failures"].items()
    ]
    notes = [
        f"{counted(settings['clients'], 'client')} trained {component_text(settings['model'])} on "
        f"{component_text(settings['dataset'])} under {component_text(settings['strategy'])}. "
        f"Updates travelled as {component_text(settings['compressor'])}; sizes are measured."
    ]
    if "cut_edges" in rounds[-1]:
        notes += _graph_notes(rounds[-1], settings)
    if settings["batch_norm"] == "local":
        notes.append(
            "Clients kept their BatchNorm statistics. For test scores, the server estimated its "
            "own on the test inputs."
        )
    if byzantine := run.provenance().get("byzantine_clients"):
        notes.append(
            f"{counted(len(byzantine), 'client')} worked against the federation, by "
            f"{component_text(settings['byzantine'])}."
        )
    if dropped := sum(row.get("dropped", 0) for row in rounds):
        notes.append(f"Sampled clients dropped out {counted(dropped, 'time')}.")
    if skipped := sum(row.get("skipped", False) for row in rounds):
        notes.append(f"For want of clients, {counted(skipped, 'round')} left the model as it was.")
    notes += _privacy_notes(rounds[-1])
    notes += dict.fromkeys(caveat for row in rounds for caveat in row.get("caveats", ()))
    if len(rounds) < settings["rounds"]:
        notes.append(f"Unfinished: {len(rounds)} of {settings['rounds']} rounds have run.")
    return {
        "notes": notes,
        "table": federation_table(rounds),
        "charts": {caption: data_uri(figure) for caption, figure in _charts(rounds).items()},
        "failures": Table("Replies left out", ["Round", "Client", "Reason"], failures),
    }
