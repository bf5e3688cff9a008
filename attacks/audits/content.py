"""Can the server rebuild the client's examples?"""

from ..modality import NotApplicableError
from .audit import AUDITS, Audit, Case, Finding, Series

CONTENT = "content"


@AUDITS.register(CONTENT)
class Content(Audit):
    """Can the server rebuild the client's examples?

    The figure is the main score of the kind of data: PSNR for images, cell accuracy for tables,
    feature F1 for a graph and token F1 for text. The baseline is that score for an attacker with no
    update. Each kind of data in `MODALITIES` has its own rule for when a message is broken.
    """

    measure = ""  # The modality's.

    def score(self, case: Case) -> Finding:
        scores, modality = case.scores, case.modality
        if scores is None:
            raise NotApplicableError(f"Reconstruction does not apply: {modality.no_reconstruction}")
        if case.labels_granted and modality.labels_are_content(case.truth):
            raise NotApplicableError("The labels were granted, and they are the content itself.")
        main = modality.leakage.main
        figures = scores[main], scores[f"baseline_{main}"]
        return Finding(*figures, modality.is_broken(scores), modality.blind_spot([scores]))

    def leaks(self, series: Series) -> bool:
        return series.modality.leaks(series.scores, series.classes, series.luck)
