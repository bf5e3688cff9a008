"""Let one module stand for many, with nothing passing from one use to the next."""

from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import nn

from meta.internals.modules import BUFFERS, require_registries

_TORCHS_OWN = vars(nn.Module()).keys() - {BUFFERS}
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


class Attributes:
    """A model's attributes as they are now: its modes, counters, caches and buffer objects.

    Each `with` block puts them back at its end.
    """

    def __init__(self, model: nn.Module) -> None:
        require_registries()
        self._saved = []
        for module in model.modules():
            live = vars(module)
            containers = {
                name: value.copy()
                for name, value in live.items()
                if name not in _TORCHS_OWN and type(value) in _CONTAINERS
            }
            self._saved.append((live, dict(live), containers))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """A buffer that was reassigned hands its value to the original tensor."""
        for live, saved, containers in self._saved:
            for name, original in containers.get(BUFFERS, {}).items():
                _hand_over(live[BUFFERS].get(name), original)
            live.clear()
            live.update(saved)
            for name, content in containers.items():
                live[name].clear()
                (live[name].extend if isinstance(content, list) else live[name].update)(content)


def _hand_over(new: Any, original: Any) -> None:
    # One that has changed its shape is a cache, which cannot be averaged.
    if new is original or new is None or original is None or new.shape != original.shape:
        return
    with torch.no_grad():
        original.copy_(new)
