"""`metamonkey federate`."""

from typing import Annotated, Any

from typer import Option

from . import options
from .output import print_report_path, print_table, printed_log
from .settings import gather, stored_settings


def federate(
    config: options.Config = None,
    dataset: options.Dataset = None,
    model: options.Model = None,
    task: options.Task = None,
    clients: Annotated[int | None, Option(help="How many share the data.")] = None,
    rounds: Annotated[int | None, Option(help="How many to run.")] = None,
    clients_per_round: Annotated[int | None, Option(help="How many are sampled.")] = None,
    partition: Annotated[str | None, Option(help="Such as iid, dirichlet or metis.")] = None,
    strategy: Annotated[
        str | None, Option("--strategy", "--algorithm", help="Such as fedavg or per-fedavg.")
    ] = None,
    optimizer: Annotated[str | None, Option(help="The clients', such as sgd or adamw.")] = None,
    lr: Annotated[float | None, Option(help="The clients' learning rate.")] = None,
    compressor: options.Compressor = None,
    error_feedback: Annotated[
        bool | None, Option("--error-feedback", help="Resend what compression lost.")
    ] = None,
    max_examples: Annotated[int | None, Option(help="The most a client uses in a round.")] = None,
    capture: Annotated[
        list[int] | None, Option(metavar="ROUND", help="Save a message of this round. Repeatable.")
    ] = None,
    capture_client: Annotated[
        list[int] | None,
        Option(metavar="CLIENT", help="Whose. By default the round's first. Repeatable."),
    ] = None,
    capture_count: Annotated[
        int | None, Option(metavar="N", help="Capture the round's first N clients.")
    ] = None,
    capture_sum: Annotated[
        bool, Option("--sum", help="Save only their sum, as under secure aggregation.")
    ] = False,
    probe: Annotated[
        list[str] | None,
        Option(metavar="SIZE", help="Also a side message of this many examples. Repeatable."),
    ] = None,
    crafted: Annotated[
        bool, Option("--crafted", help="Also their replies to weights that the server chose.")
    ] = False,
    engine: Annotated[str | None, Option(help="embedded, sequential, vectorised or ray.")] = None,
    ray_address: Annotated[str | None, Option(help="An existing Ray cluster to run on.")] = None,
    threads: Annotated[int | None, Option(help="torch's, for each client.")] = None,
    seed: options.Seed = None,
    data: options.Data = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    overrides: options.Overrides = None,
    out: options.Out = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Also log each round to the run's tensorboard/.")
    ] = False,
    verbose: Annotated[
        bool, Option("--verbose", help="Say whether clients run vectorised, and if not, why.")
    ] = False,
) -> None:
    """Train a federation, and save the messages that you choose."""
    flags: dict[str, Any] = {
        "dataset": dataset,
        "model": model,
        "task": task,
        "clients": clients,
        "rounds": rounds,
        "training.optimizer.optimizer": optimizer,
        "training.optimizer.learning_rate": lr,
        "clients_per_round": clients_per_round,
        "partition": partition,
        "strategy": strategy,
        "compressor": compressor,
        "error_feedback": error_feedback,
        "engine": engine or ("ray" if ray_address else None),
        "ray_address": ray_address,
        "threads": threads,
        "max_examples": max_examples,
        "capture.rounds": capture or None,
        "capture.clients": capture_client or None,
        "capture.count": capture_count,
        "capture.sum": capture_sum or None,
        "capture.probes": probe or None,
        "capture.server": "crafted" if crafted else None,
        "seed": seed,
        "data": data,
        "device": device,
        "plugins": plugins or None,
    }
    settings = gather(config, flags, overrides)
    if resume:
        stored = stored_settings(out, "federation", can_start=bool(settings))
        settings = gather(config, flags, overrides, stored)

    import harness
    import scenarios

    from ..reports.tables import federation_table

    with printed_log(verbose):
        run = scenarios.federate(
            harness.FederationConfig(**settings),
            options.destination(out, "federate"),
            resume=resume,
            overwrite=overwrite,
            progress=True,
            tensorboard=tensorboard,
        )
    print_table(federation_table(run.rounds()))
    print_report_path(scenarios.write_report(run))
