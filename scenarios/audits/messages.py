"""The kinds of message that a run may hold. A verdict is given for each kind apart."""

import re
from dataclasses import dataclass
from typing import Any

from harness.observation import Observation

from ..views.formats import counted

Row = dict[str, Any]

_WHOLE = -1


def message_facts(observation: Observation, name: str) -> Row:
    """What a result records of how its message came about. `name` is that of the file."""
    size = re.search(r"-probe-(\d+|all)", name)
    return {
        "probe": observation.probe,
        "size": size and (_WHOLE if size[1] == "all" else int(size[1])),
        "clients": len(observation.clients or [0]),
        "crafted": observation.crafted,
        "noun": observation.inputs.noun,
    }


@dataclass(frozen=True, order=True)
class Kind:
    """Messages that can be pooled.

    Attributes:
        crafted: The server chose the weights.
        probe: They were made on the side, and never reached the aggregator.
        size: The examples that each client put into a probe. 0 stands for as many as in its
            real message, and -1 for all that it holds.
        summed: The server saw only a sum of clients.
    """

    crafted: bool = False
    probe: bool = False
    size: int = 0
    summed: bool = False

    @classmethod
    def of(cls, result: Row) -> "Kind":
        if not (facts := result.get("message")):
            return cls()
        return cls(facts["crafted"], facts["probe"], facts["size"] or 0, facts["clients"] > 1)

    def text(self, results: list[Row]) -> str:
        """Such as "side messages of 8 images, each the sum of 10 clients"."""
        facts = [result["message"] for result in results if result.get("message")]
        text = "messages that arrived"
        if self.probe:
            named = {0: "the usual size", _WHOLE: "whole clients"}
            text = (
                f"side messages of {named.get(self.size) or counted(self.size, facts[0]['noun'])}"
            )
        if self.summed:
            fewest, most = (pick(own["clients"] for own in facts) for pick in (min, max))
            text += f", each the sum of {fewest}{f' to {most}' * (most > fewest)} clients"
        return text


def by_kind(results: list[Row]) -> dict[Kind, list[Row]]:
    kinds: dict[Kind, list[Row]] = {}
    for result in results:
        kinds.setdefault(Kind.of(result), []).append(result)
    return dict(sorted(kinds.items()))
