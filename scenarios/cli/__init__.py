"""The `metamonkey` command. Commands import torch only once they run, so `--help` is quick."""

import atexit
import gc
import inspect
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand

from harness.core.errors import InputError, MissingExtraError, RunError

from .audit import audit
from .components import components
from .demo import demo
from .federate import federate
from .invert import invert
from .maml import maml
from .report import report
from .study import study


class _Command(TyperCommand):
    """Mends typer's plain help, which escapes brackets and, on click 8.5, loses an argument's."""

    def get_help(self, ctx: Any) -> str:
        declared = inspect.signature(self.callback).parameters if self.callback else {}
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                parameter.help = declared[str(parameter.name)].annotation.__metadata__[0].help
        return super().get_help(ctx).replace("\\[", "[")

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """typer lists them itself, so click 8.5 would show them twice."""


app = typer.Typer(
    help="Federated learning, meta-learning and gradient-inversion privacy audits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, maml, invert, federate, audit, study, report):
    app.command(cls=_Command)(command)
app.command("list", cls=_Command)(components)


def main(arguments: list[str] | None = None) -> None:
    """Exit with 2 for a mistake in the input, and with 1 for a run that could not go on."""
    # Python's last collections would walk all of torch's objects, only to free a dying process.
    atexit.register(gc.freeze)
    usual_format = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(arguments, prog_name="metamonkey")
    except (InputError, MissingExtraError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | MissingExtraError) else 1)
    finally:
        warnings.formatwarning = usual_format
