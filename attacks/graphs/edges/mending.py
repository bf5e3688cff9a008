"""Other feature rows with the same span, which only the rest of the update can tell apart."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..nodes.features import is_binary


class Exchanges:
    """The ways to add a row to another, take one away, or both, and still have 0s and 1s.

    A node that has all the words of another shows in the sparsest basis as their difference. Two
    nodes that differ by a word let any other node swap the one word for the other. Only the likely
    exchanges count: of a few words, by a node that has only a few, or of the rows of `suspects`.
    """

    def __init__(self, rows: Tensor, features: Tensor, suspects: list[int]) -> None:
        count = len(rows)
        terms = torch.cat([rows, torch.zeros_like(rows[:1])])
        gram = terms @ terms.T
        sizes = gram.diagonal()
        # Half of sum(v * (v - 1)) for v = own + added - taken, which is 0 only for 0s and 1s.
        excess = gram[:, :, None] - gram[:, None, :] - gram + sizes
        own, added, taken = (excess[:count] == 0).nonzero().T
        related = (gram[added, taken] > 0) | (added == count) | (taken == count)
        distinct = sizes[added] + sizes[taken] > 2 * gram[added, taken]
        other = (gram[own, taken] < sizes[own]) & (own != added)
        change = sizes[added] + sizes[taken] - 2 * gram[added, taken]
        likely = change.minimum(sizes[own]) <= sizes[:count].median() / 3
        doubted = torch.tensor(suspects).to(own)
        other &= likely | torch.isin(added, doubted) | torch.isin(taken, doubted)
        own, added, taken = (part[related & distinct & other] for part in (own, added, taken))
        picks = torch.eye(count + 1, count).to(rows)
        self._rows, self._owners, self._changes = rows, picks[own].T, picks[added] - picks[taken]
        self._scales = features.amax(1).where(rows.any(1), 1)

    def __len__(self) -> int:
        return len(self._changes)

    def mixing(self, amounts: Tensor) -> Tensor:
        """What takes the scaled features to those with each exchange made by its amount."""
        unscaled = torch.eye(len(self._rows)).to(amounts) + (self._owners * amounts) @ self._changes
        return self._scales[:, None] * unscaled / self._scales

    def calmest(self, gradient: Tensor) -> Tensor:
        """The rows after the one exchange that most shrinks the nodes' errors in `gradient`."""
        errors = torch.linalg.pinv(self._rows.T) @ gradient.T.to(self._rows)
        moved, changes = self._owners.T @ errors, self._changes
        gains = (moved * (2 * changes @ errors - changes.square().sum(1, True) * moved)).sum(1)
        return self._rows + self._change(gains.argmax())

    def made(self, amounts: Tensor) -> Tensor:
        """The rows after the exchanges that a fit has mostly made, or else the likeliest."""
        order, mended = amounts.argsort(descending=True), self._rows
        for index in order[: max(1, int((amounts > 0.4).sum()))]:
            mended = trial if is_binary(trial := mended + self._change(index)) else mended
        return mended

    def each(self, owners: Tensor) -> Iterator[Tensor]:
        """The rows after one exchange by a node in the mask `owners`, the least change first."""
        order = (self._changes @ self._rows).abs().sum(1).argsort(stable=True)
        return (self._rows + self._change(i) for i in order[self._owners[owners].any(0)[order]])

    def _change(self, index: Tensor) -> Tensor:
        return self._owners[:, index, None] * (self._changes[index] @ self._rows)
