"""`metamonkey maml`."""

from typing import Annotated, Any

from typer import Option

from . import options
from .output import print_report_path, print_table
from .settings import gather, stored_settings


def maml(
    config: options.Config = None,
    dataset: Annotated[
        str | None, Option(help="sinusoids, omniglot, a graph such as cora, or a path.")
    ] = None,
    algorithm: Annotated[
        str | None,
        Option(help="maml, fomaml, reptile, anil, proto-maml, meta-sgd, maml++ or imaml."),
    ] = None,
    model: Annotated[str | None, Option(help="mlp, conv4 or gat.")] = None,
    ways: Annotated[int | None, Option(help="Classes in a task.")] = None,
    shots: Annotated[int | None, Option(help="Support examples for each class.")] = None,
    steps: Annotated[int | None, Option(help="Inner steps.")] = None,
    inner_lr: Annotated[float | None, Option(help="Their rate.")] = None,
    batch_norm: Annotated[
        str | None, Option(help="transductive, inductive, frozen, or running for maml++.")
    ] = None,
    iterations: Annotated[int | None, Option(help="Outer steps.")] = None,
    seed: options.Seed = None,
    data: options.Data = None,
    device: options.Device = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, such as meta_batch=8."),
    ] = None,
    out: options.Out = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Meta-train a model on few-shot tasks, and score it on new ones."""
    flags: dict[str, Any] = {
        "dataset": dataset,
        "algorithm": algorithm,
        "model": model,
        "ways": ways,
        "shots": shots,
        "steps": steps,
        "inner_lr": inner_lr,
        "batch_norm": batch_norm,
        "iterations": iterations,
        "seed": seed,
        "data": data,
        "device": device,
    }
    settings = gather(config, flags, overrides)
    if resume:
        stored = stored_settings(out, "maml", can_start=bool(settings))
        settings = gather(config, flags, overrides, stored)

    from ..fewshot.config import MamlConfig
    from ..fewshot.run import meta_train
    from ..reports.maml_section import maml_table
    from ..reports.pages import write_report

    run = meta_train(
        MamlConfig(**settings),
        options.destination(out, "maml"),
        resume=resume,
        overwrite=overwrite,
        progress=True,
    )
    print_table(maml_table(run))
    print_report_path(write_report(run))
