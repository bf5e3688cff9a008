"""A federation's headline figures, as the terminal and the report both show them."""

from typing import Any

from ..views.formats import metric, metric_names, number, privacy, size
from ..views.table import Table as Table


def federation_table(rounds: list[dict[str, Any]]) -> Table:
    last = rounds[-1]
    names = metric_names(last)
    cells = {
        "Rounds": str(last["round"]),
        **{f"Test {name}": metric(name, last[name]) for name in names},
        "Test loss": number(last["loss"], 3),
        "Sent by clients": size(sum(row["bytes_up"] for row in rounds)),
        "Replies left out": str(sum(len(row["failures"]) for row in rounds)),
    }
    if "cut_edges" in last:
        cells["Cut edges"] = f"{last['cut_edges']:,} of {last['edges']:,}"
    if "personal_clients" in last:
        cells["Own data, unadapted"] = metric(names[0], last[f"unadapted_{names[0]}"])
        cells["Own data, adapted"] = metric(names[0], last[f"personal_{names[0]}"])
    if last["epsilon"] is not None:
        cells["Privacy"] = privacy(last)
    return Table("Federation", list(cells), [list(cells.values())])
