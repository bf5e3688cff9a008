"""A federation's headline figures, as the terminal and the report both show them."""

from typing import Any

from ..views.formats import metric, metric_names, number, privacy, size
from ..views.table import Table as Table


def federation_table(rounds: list[dict[str, Any]]) -> Table:
    last = rounds[-1]
    # A run that was stopped may not have been scored in its last round.
    scored = next((row for row in reversed(rounds) if row["loss"] is not None), last)
    when = "" if scored is last else f", round {scored['round']}"
    names = metric_names(last)
    cells = {
        "Rounds": str(last["round"]),
        **{f"Test {name}{when}": metric(name, scored[name]) for name in names},
        f"Test loss{when}": number(scored["loss"], 3),
        "Sent by clients": size(sum(row["bytes_up"] for row in rounds)),
        "Replies left out": str(sum(len(row["failures"]) for row in rounds)),
    }
    if worst := [key for key in last if key.startswith("worst_decile_") and "personal" not in key]:
        cells["Worst tenth of clients"] = metric(names[0], last[worst[0]])
    if "cut_edges" in last:
        cells["Cut edges"] = f"{last['cut_edges']:,} of {last['edges']:,}"
    if "personal_clients" in last:
        cells["Own data, unadapted"] = metric(names[0], last[f"unadapted_{names[0]}"])
        cells["Own data, adapted"] = metric(names[0], last[f"personal_{names[0]}"])
    if (key := f"worst_decile_personal_{names[0]}") in last:
        cells["Worst tenth, adapted"] = metric(names[0], last[key])
    if last["epsilon"] is not None:
        cells["Privacy against the server"] = privacy(last)
    if "central_epsilon" in last:
        central = last | {"epsilon": last["central_epsilon"], "privacy_unit": "client"}
        cells["Privacy of the model, if the server is trusted"] = privacy(central)
    return Table("Federation", list(cells), [list(cells.values())])
