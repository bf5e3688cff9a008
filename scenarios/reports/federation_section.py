"""The part of a report that shows how training went."""

from itertools import accumulate
from typing import Any

from ..runs.folder import RunFolder
from ..views.figures import data_uri, line_chart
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
    if why := last.get("no_epsilon"):
        return [f"There is no privacy guarantee: {why}"]
    if last["epsilon"] is None:
        return []
    relation = last.get("privacy_relation") or (
        "replace" if last["privacy_unit"] == "client" else "zero-out"
    )
    uncovered = [
        "the seed in config.json, which gives the noise away",
        "the hash of the data in provenance.json",
        "partition.safetensors, checkpoint/clients, truth and attacks",
        "anything granted to an attacker",
        "clients' failures, and the losses and scores on their own data",
    ]
    if "cut_edges" in last:
        uncovered.append("the counts of edges, and the test scores, which clients' nodes shape")
    return [
        "Epsilon holds for clients' messages, and so for the model, against a server that reads "
        f"them all. It is for {_RELATIONS[relation]}. It does not cover {'; '.join(uncovered)}."
    ]


def _graph_notes(last: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    notes = [
        f"Under {component_text(settings['partition'])}, clients held {last['held_nodes']:,} of "
        f"{last['nodes']:,} nodes. {last['cut_edges']:,} of {last['edges']:,} edges were cut: no "
        "client held both their ends. Test nodes were scored in the whole graph."
    ]
    if last["shared_nodes"]:
        notes.append(f"Several clients held {last['shared_nodes']:,} of the nodes.")
    if last["shared_nodes"] and last["epsilon"] is not None:
        notes.append(
            "Epsilon covers one client's messages. It does not cover a node that another client "
            "holds too, since that client's messages also depend on it."
        )
    return notes


def federation_section(run: RunFolder) -> dict[str, Any] | None:
    rounds, settings = run.rounds(), run.settings
    if not rounds:
        return None
    main, scores = metric_names(rounds[-1])[0], {}
    for label, prefix in _MEASURED_ON.items():
        if scored := [row for row in rounds if row.get(prefix + main) is not None]:
            scores[label] = [row["round"] for row in scored], [row[prefix + main] for row in scored]
    curve = line_chart(scores, "Round", metric_title(main), percent=main == "accuracy")
    megabytes = list(accumulate(row["bytes_up"] / 1e6 for row in rounds))
    sent = {"sent": ([row["round"] for row in rounds], megabytes)}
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
    notes += _privacy_notes(rounds[-1])
    notes += dict.fromkeys(caveat for row in rounds for caveat in row.get("caveats", ()))
    if len(rounds) < settings["rounds"]:
        notes.append(f"Unfinished: {len(rounds)} of {settings['rounds']} rounds have run.")
    return {
        "notes": notes,
        "table": federation_table(rounds),
        "charts": {
            f"{metric_title(main)} by round": data_uri(curve),
            "Bytes sent": data_uri(line_chart(sent, "Round", "Sent by clients so far, MB")),
        },
        "failures": Table("Replies left out", ["Round", "Client", "Reason"], failures),
    }
