"""What a person runs: scripts, the command line, run folders and reports.

Names load on first use, so that `metamonkey --help` does not wait for torch.
"""

from typing import TYPE_CHECKING

from harness.core.lazy import lazy_exports

if TYPE_CHECKING:
    from .audits.run import audit as audit
    from .fewshot.config import MamlConfig as MamlConfig
    from .fewshot.experiment import Experiment as Experiment
    from .fewshot.run import meta_train as meta_train
    from .reports.pages import write_report as write_report
    from .runs.federate import federate as federate
    from .runs.folder import RunFolder as RunFolder
    from .studies.config import StudyConfig as StudyConfig
    from .studies.run import study as study
    from .views.comparison import comparison_png as comparison_png
    from .views.table import Table as Table
    from .views.view import VIEWS as VIEWS
    from .views.view import Comparison as Comparison
    from .views.view import Measure as Measure
    from .views.view import View as View

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "audits.run": ["audit"],
        "fewshot.config": ["MamlConfig"],
        "fewshot.experiment": ["Experiment"],
        "fewshot.run": ["meta_train"],
        "views.comparison": ["comparison_png"],
        "reports.pages": ["write_report"],
        "runs.federate": ["federate"],
        "runs.folder": ["RunFolder"],
        "studies.config": ["StudyConfig"],
        "studies.run": ["study"],
        "views.table": ["Table"],
        "views.view": ["VIEWS", "Comparison", "Measure", "View"],
    },
)
