"""Rebuild private data from an Observation, and score the result.

`invert` rebuilds the examples behind a client's message, and the `score_` functions compare its
result with the truth. `membership` tests whether given examples were among them. Subclass `Attack`,
`Audit` or `Modality` to add an attack, a question or a kind of data.
"""

from .attack import ATTACKS, Attack, Reconstruction
from .audits.audit import AUDITS, Audit, Case, Finding, Series
from .choice import invert
from .graphs import modality as _graphs  # noqa: F401
from .graphs.matching import GraphMatching
from .graphs.recovery import GraphRecovery
from .graphs.row_space import node_membership
from .graphs.scoring import score_graph
from .images import modality as _images  # noqa: F401
from .images.scoring import score_images
from .membership_inference.attack import membership
from .modality import MODALITIES, Leakage, Modality, NotApplicableError
from .tables import modality as _tables  # noqa: F401
from .tables.matching import TableMatching
from .tables.scoring import score_table
from .text import modality as _text  # noqa: F401
from .text.scoring import score_text

__all__ = [
    "ATTACKS",
    "AUDITS",
    "MODALITIES",
    "Attack",
    "Audit",
    "Case",
    "Finding",
    "GraphMatching",
    "GraphRecovery",
    "Leakage",
    "Modality",
    "NotApplicableError",
    "Reconstruction",
    "Series",
    "TableMatching",
    "invert",
    "membership",
    "node_membership",
    "score_graph",
    "score_images",
    "score_table",
    "score_text",
]
