"""`metamonkey invert`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from harness.core.errors import InputError

from . import options
from .output import INTERRUPTED, print_report_path, print_table
from .settings import Settings, gather

if TYPE_CHECKING:
    from ..audits.settings import AuditSettings
    from ..runs.folder import RunFolder


def invert(
    source: Annotated[
        Path | None,
        Argument(help="A run folder, an observation file, or a TOML file of these settings."),
    ] = None,
    dataset: options.Dataset = None,
    images: Annotated[
        Path | None, Option(help="Your own images: a folder of class folders, or of loose files.")
    ] = None,
    model: options.Model = None,
    weights: Annotated[Path | None, Option(help="The model's checkpoint before training.")] = None,
    after: Annotated[
        Path | None, Option(help="Its checkpoint after someone's training on unknown images.")
    ] = None,
    shape: Annotated[str | None, Option(help="What the model takes, such as 3x32x32.")] = None,
    mean: Annotated[str | None, Option(help="Its normalisation, such as 0.49,0.48,0.45.")] = None,
    std: Annotated[str | None, Option(help="Likewise, such as 0.25.")] = None,
    task: options.Task = None,
    victims: Annotated[int | None, Option(help="How many updates to make and attack.")] = None,
    examples: Annotated[int | None, Option(help="How many are in each update.")] = None,
    lr: Annotated[float | None, Option(help="The client's learning rate.")] = None,
    batch_size: Annotated[int | None, Option(help="The client's batch size.")] = None,
    epochs: Annotated[int | None, Option(help="The client's passes over its images.")] = None,
    compressor: options.Compressor = None,
    method: Annotated[str | None, Option(help="An attack. By default the strongest.")] = None,
    seconds: Annotated[float | None, Option(help="The time for each attack.")] = None,
    naive: Annotated[
        bool, Option("--naive", help="Also attack as if there were no compressor or defence.")
    ] = False,
    lpips: options.Lpips = False,
    seed: options.Seed = None,
    data: options.Data = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    overrides: options.Overrides = None,
    out: options.Out = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in --out, or repeat a run's attacks.")
    ] = False,
) -> None:
    """Rebuild private data from saved messages, two checkpoints, or updates made here."""
    flags: dict[str, Any] = {
        "dataset": dataset,
        "images": images,
        "model": model,
        "weights": weights,
        "after": after,
        "shape": shape,
        "mean": mean,
        "std": std,
        "task": task,
        "victims": victims,
        "examples": examples,
        "training.optimizer.learning_rate": lr,
        "training.batch_size": batch_size,
        "training.epochs": epochs,
        "compressor": compressor,
        "method": method,
        "seconds": seconds,
        "naive": naive or None,
        "lpips": lpips or None,
        "seed": seed,
        "data": data,
        "device": device,
        "plugins": plugins or None,
    }
    if source is not None and not source.exists():
        raise InputError(f"{source} does not exist.")
    is_config = source is not None and source.suffix.lower() == ".toml"
    settings = gather(source if is_config else None, flags, overrides)

    import scenarios
    from harness.core.plugins import load_files

    from ..audits.settings import AuditSettings
    from ..reports.attack_table import attack_table, audit_table

    load_files(settings.pop("plugins", ()))
    own = AuditSettings.model_fields
    attack = AuditSettings(**{key: settings.pop(key) for key in own if key in settings})
    attack.check()
    if source is None or is_config:
        run, model = _new_run(settings, attack, options.destination(out, "invert"), overwrite)
        model = model if model.runs_user_code else None  # The run describes any other.
    else:
        run, model = _saved_run(source, settings, attack, out, overwrite), settings.get("model")
    results = scenarios.audit(
        run,
        **dict(attack),
        model=model,
        overwrite=overwrite,
        progress=True,
    )
    if any(result["method"] for result in results) or not results[0].get("audits"):
        print_table(attack_table(results))
    print_table(audit_table(results))
    print_report_path(scenarios.write_report(run))
    if results[-1]["details"].get("interrupted"):
        print(f"Interrupted. The best so far is stored in {run.path}.", file=sys.stderr)
        raise Exit(INTERRUPTED)


def _new_run(
    settings: Settings, attack: "AuditSettings", folder: Path, overwrite: bool
) -> tuple["RunFolder", Any]:
    """The run, and the model that its settings resolve to."""
    from harness.channel.channel import Channel

    from ..audits.settings import check_has_channel
    from ..victims.config import VictimsConfig
    from ..victims.imported import CheckpointsConfig, observe_checkpoints
    from ..victims.observe import observe_victims

    if "after" in settings:
        for key in VictimsConfig.model_fields.keys() - CheckpointsConfig.model_fields:
            if key in settings:
                raise InputError(f"{key}: this does not apply to two checkpoints.")
        if attack.naive:
            check_has_channel(Channel())
        pair = CheckpointsConfig(**settings)
        return observe_checkpoints(pair, folder, overwrite=overwrite), pair.model
    config = VictimsConfig(**settings, seed=attack.seed, device=attack.device)
    if attack.naive:
        check_has_channel(config)
    return observe_victims(config, folder, overwrite=overwrite), config.model


def _saved_run(
    source: Path, settings: Settings, attack: "AuditSettings", out: Path | None, overwrite: bool
) -> "RunFolder":
    from ..runs.folder import RunFolder, check_readable
    from ..victims.imported import import_observation

    for key in sorted(settings.keys() - {"model"}):
        raise InputError(f"{key}: this does not apply to a saved observation.")
    if source.is_file():
        folder, model = options.destination(out, "invert"), settings.get("model")
        return import_observation(
            source, folder, model=model, needs_channel=attack.naive, overwrite=overwrite
        )
    if out:
        raise InputError("--out does not apply: attacks are kept in their run.")
    run = RunFolder(source)
    check_readable(run, attacks=not overwrite)
    return run
