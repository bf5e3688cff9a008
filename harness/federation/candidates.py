"""The examples that a membership test asks about, and which of them are in the message."""

import warnings
from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ..core.errors import InputError
from ..core.randomness import numpy_stream, torch_stream
from ..core.storage import with_prefix
from ..data.candidate_pool import CandidatePool
from ..modalities.examples import Examples
from ..tasks.task import is_labelled
from .byzantine import Byzantine
from .federation import Federation

QUESTION, KEY = "question", "membership"
"""The prefixes of what the attacker is shown, and of what says who is a member."""

FEWEST_MEMBERS, MOST_MEMBERS, MOST_NON_MEMBERS, MOST_PUBLIC = 8, 500, 1000, 3000
_MOST_FOR_EACH_MEMBER = 64
_MOST_OTHER_CLIENTS = 2000
_MOST_LEVELS, _MEMBERS_IN_A_BIN = 20, 4

_PUBLIC: WeakKeyDictionary[Federation, tuple[Params, frozenset[bytes]]] = WeakKeyDictionary()


def membership_trial(
    federation: Federation, clients: Sequence[int], members: Examples, server_round: int
) -> Params:
    """What to add to the truth of a message that `clients` made from `members`.

    Each member among the candidates comes with equally many non-members of its label. No candidate
    equals another, or a public example. It is empty where too few such members can be found.
    """
    try:
        return _trial(federation, clients, members, server_round)
    except InputError:  # Examples of a plug-in may have no `joined`.
        return {}
    except Exception as error:  # Whatever else its code raises, the run must go on.
        said = f"{type(error).__name__}: {error}"
        warnings.warn(f"A captured message has no membership trial. {said}", stacklevel=2)
        return {}


def _trial(
    federation: Federation, clients: Sequence[int], members: Examples, server_round: int
) -> Params:
    pool, seed = federation.data.candidate_pool(), federation.config.seed
    rng = numpy_stream(seed, "candidates", server_round, len(members), *clients)
    rows = np.concatenate([federation.shards[client] for client in clients])
    inside = pool.members(members, rows).to(torch.device("cpu"))
    if len(inside) < FEWEST_MEMBERS or _are_corrupted(federation, clients):
        return {}
    public, seen = _public(federation, pool)
    if not public:
        return {}

    known, prints = set(seen), inside.fingerprints()
    order = rng.permutation(len(inside))
    chosen = order[_are_new([prints[at] for at in order], known)]
    chosen = chosen[: _fitting(MOST_MEMBERS, pool, 3)]
    if len(chosen) < FEWEST_MEMBERS:
        return {}
    if federation.config.augment:  # The members no longer look like the rows that they came from.
        known.update(pool.examples(rows).fingerprints())

    spare = _spare_rows(federation, pool, clients, rng)
    task = federation.task
    traits = task.traits(inside.labels[chosen]), task.traits(pool.labels[spare])
    strata, spare_strata = _strata(*traits, task.has_classes)
    ratio = min(_MOST_FOR_EACH_MEMBER, _fitting(MOST_NON_MEMBERS, pool, 1.5) // len(chosen))
    # More than are needed, since some will turn out to be members or duplicates.
    wanted = {stratum: 2 * (ratio + 1) * count + 8 for stratum, count in Counter(strata).items()}
    drawn = _first(spare_strata, wanted)
    if not len(drawn):
        return {}
    outside = pool.examples(spare[drawn])
    new = _are_new(outside.fingerprints(), known)
    kept, rivals = _matched(strata, spare_strata[drawn][new], ratio)
    if len(kept) < FEWEST_MEMBERS:
        return {}
    chosen, outside = chosen[kept], outside.subset(torch.from_numpy(new[rivals]))
    for augmentation in federation.config.augment:
        outside = augmentation.apply(outside, torch_stream(int(rng.integers(2**62)), "augment"))

    shuffled = torch.from_numpy(rng.permutation(len(chosen) + len(outside)))
    both = inside.joined([inside.subset(torch.from_numpy(chosen)), outside])
    candidates = pool.stored(both.subset(shuffled))
    places = np.full(len(inside), -1)
    places[chosen] = shuffled.argsort()[: len(chosen)].numpy()
    key = {"is_member": shuffled < len(chosen), **pool.links(members, rows, places, rng)}
    question = with_prefix("candidates", candidates) | with_prefix("public", public)
    return with_prefix(QUESTION, question) | with_prefix(KEY, key)


def _are_corrupted(federation: Federation, clients: Sequence[int]) -> bool:
    """Examples that a client has relabelled have no equals to be compared with."""
    behaviour = federation.config.byzantine
    if behaviour is None or federation.byzantine.isdisjoint(clients):
        return False
    return type(behaviour).corrupt_examples is not Byzantine.corrupt_examples


def _fitting(most: int, pool: CandidatePool, share: float) -> int:
    """`most`, or as many examples as fit in one `share`th of the pool's room."""
    return min(most, max(FEWEST_MEMBERS, int(pool.room() / share)))


def _public(federation: Federation, pool: CandidatePool) -> tuple[Params, frozenset[bytes]]:
    """The same for every message of a run, with their fingerprints."""
    if federation not in _PUBLIC:
        _PUBLIC[federation] = {}, frozenset()
        if (examples := pool.public()) is not None and len(examples) > 1:
            stream = torch_stream(federation.config.seed, "public examples")
            order = torch.randperm(len(examples), generator=stream)
            examples = examples.subset(order[: _fitting(MOST_PUBLIC, pool, 1)])
            _PUBLIC[federation] = pool.stored(examples), frozenset(examples.fingerprints())
    return _PUBLIC[federation]


def _are_new(prints: list[bytes], known: set[bytes]) -> np.ndarray:
    """The positions of those that neither `known` nor an earlier one has. `known` gains them."""
    new = []
    for position, own in enumerate(prints):
        if own not in known:
            known.add(own)
            new.append(position)
    return np.array(new, np.int64)


def _spare_rows(
    federation: Federation, pool: CandidatePool, clients: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Other clients' training rows, then the senders' own, of which a message may use only some."""

    def rows_of(holders: Sequence[int]) -> np.ndarray:
        rows = [_trained_rows(federation, client) for client in holders]
        return rng.permutation(np.unique(np.concatenate([np.zeros(0, np.int64), *rows])))

    others = rng.permutation(np.setdiff1d(federation.active, clients))[:_MOST_OTHER_CLIENTS]
    spare = rows_of(others.tolist())
    spare = spare[~np.isin(spare, np.concatenate([federation.shards[c] for c in clients]))]
    # An augmented member cannot be found among them, and a graph is in its message whole.
    if not (federation.config.augment or federation.data.inputs.coupling):
        spare = np.concatenate([spare, rows_of(clients)])
    return spare[is_labelled(pool.labels[spare]).numpy()]


def _trained_rows(federation: Federation, client: int) -> np.ndarray:
    """The global model has not seen a held-out example, which would tell it from a member."""
    rows = federation.shards[client]
    if federation.config.personalisation is None:
        return rows
    labelled = rows[is_labelled(federation.data.row_labels[rows]).numpy()]
    held_out = federation.holdout_order(client)[federation.training_count(client) :]
    return np.setdiff1d(rows, labelled[held_out.numpy()])


def _strata(members: Tensor, others: Tensor, are_classes: bool) -> tuple[np.ndarray, np.ndarray]:
    """A number for each target: the same for equal ones or, of real numbers, for close ones."""
    targets = torch.cat([members, others]).double().reshape(len(members) + len(others), -1).numpy()
    if are_classes or len(np.unique(targets)) <= _MOST_LEVELS:
        strata = np.unique(targets, axis=0, return_inverse=True)[1].ravel()
    else:
        sizes = (targets / (targets.std(0) + 1e-300)).sum(1)
        own = np.sort(sizes[: len(members)])
        edges = np.append(own[:-1:_MEMBERS_IN_A_BIN], np.nextafter(own[-1], np.inf))
        strata = np.searchsorted(edges, sizes, side="right")
    return strata[: len(members)], strata[len(members) :]


def _first(strata: np.ndarray, counts: dict[int, int]) -> np.ndarray:
    """The positions of the first so many of each stratum, in order."""
    found = [np.flatnonzero(strata == stratum)[:count] for stratum, count in counts.items()]
    return np.sort(np.concatenate(found))


def _matched(members: np.ndarray, others: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions in both, with up to `most` times as many others as members in every stratum.

    Members for whom there is no other are left out.
    """
    supply = Counter(others)
    counts = {stratum: min(count, supply[stratum]) for stratum, count in Counter(members).items()}
    ratio = min([most, *(supply[stratum] // count for stratum, count in counts.items() if count)])
    return _first(members, counts), _first(others, {s: ratio * n for s, n in counts.items()})
