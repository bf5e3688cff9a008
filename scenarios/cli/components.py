"""`metamonkey list`."""

import inspect
import json
from typing import Annotated, Any

from typer import Argument

from harness.core.errors import InputError, suggest

from . import options


def components(
    kind: Annotated[str | None, Argument(help="Such as compressors. By default, all.")] = None,
    plugins: options.Plugins = None,
) -> None:
    """Show every component, with its settings and their defaults."""
    from harness.core.plugins import load_files
    from harness.core.settings import plain_name

    kinds = registries()
    load_files(plugins or ())
    wanted = plain_name(kind or "")
    if wanted in ("algorithm", "algorithms", "strategy"):  # As a study's grid calls them.
        wanted = "strategies"
    chosen = [name for name in kinds if not wanted or plain_name(name) in (wanted, f"{wanted}s")]
    if not chosen:
        raise InputError(f"There are no components called {kind!r}. {suggest(str(kind), kinds)}")
    for title in chosen:
        print(f"{title}:")
        for name in kinds[title]:
            component = kinds[title][name]
            summary = (inspect.getdoc(component) or "").partition("\n")[0]
            print(f"  {name:<18} {summary if component.__doc__ else ''}".rstrip())
            if settings := _settings(component):
                print(f"  {'':<18}   {', '.join(settings)}")
        print()


def registries() -> dict[str, Any]:
    """Each registry that a setting chooses from, by the name of its kind."""
    import harness
    from attacks import ATTACKS, AUDITS
    from harness.data.partitions import PARTITIONS
    from harness.federation.byzantine import BYZANTINE
    from harness.federation.strategies import STRATEGIES
    from harness.modalities.augmentation import AUGMENTATIONS
    from harness.training.optimizers import OPTIMIZERS
    from harness.training.rules import RULES
    from harness.training.schedules import RATE_SCHEDULES

    from ..fewshot.algorithms import ALGORITHMS
    from ..fewshot.config import NETWORKS, TASK_SOURCES

    return {
        "datasets": harness.DATASETS,
        "tasks": harness.TASKS,
        "partitions": PARTITIONS,
        "models": harness.MODELS,
        "optimizers": OPTIMIZERS,
        "rules": RULES,
        "compressors": harness.COMPRESSORS,
        "defences": harness.DEFENCES,
        "strategies": STRATEGIES,
        "aggregators": harness.AGGREGATORS,
        "augmentations": AUGMENTATIONS,
        "rate-schedules": RATE_SCHEDULES,
        "byzantine": BYZANTINE,
        "engines": harness.COHORTS,
        "attacks": ATTACKS,
        "audits": AUDITS,
        "maml-datasets": TASK_SOURCES,
        "maml-models": NETWORKS,
        "maml-algorithms": ALGORITHMS,
    }


def _settings(component: Any) -> list[str]:
    if hasattr(component, "honours"):  # An optimizer's are those of OptimizerConfig.
        return ["learning_rate", *component.honours]
    return [
        f"{key} (required)"
        if field.is_required()
        else f"{key}={json.dumps(field.get_default(call_default_factory=True), default=str)}"
        for key, field in component.model_fields.items()
    ]
