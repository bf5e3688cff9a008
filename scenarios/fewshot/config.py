"""The settings of a meta-training run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from harness.core.errors import InputError
from harness.core.registry import Component, Registry, SettingError
from harness.core.settings import laid_over

from .algorithms import ALGORITHMS, MAML, Algorithm
from .networks import MLP, NETWORKS, Network
from .node_network import NodeGAT
from .sources.nodes import NodeTasks
from .sources.sinusoids import Sinusoids
from .tasks import TASK_SOURCES, TaskShape, TaskSource, task_table

_AtLeastTwo = Annotated[int, Field(ge=2)]
_Inner = Literal[
    "sgd", "adam", "adamw", "adamax", "nadam", "adagrad", "adadelta", "asgd", "rmsprop", "adafactor"
]


class MamlConfig(Component):
    """Everything that decides a run's result.

    The defaults here suit sinusoids. A dataset, and then an algorithm, may bring others.

    Args:
        dataset: A name, a path, or a table with a name and settings; so are the next two.
        model: What is meta-trained.
        algorithm: How.
        ways: Classes in a task. Regression has none.
        shots: Support examples for each class, or in all for regression.
        queries: Likewise, the query examples of a training task.
        test_queries: Those of a validation or test task.
        steps: Inner steps.
        inner_lr: Their rate.
        inner: Their optimizer.
        batch_norm: What normalises the queries. By default the dataset's or algorithm's choice.
        iterations: Outer steps, by Adam.
        meta_batch: Tasks in each.
        outer_lr: Adam's peak rate, on a cosine schedule after a short warm-up.
        evaluate_every: Iterations between validations and checkpoints. By default a twentieth.
        validation_tasks: The same ones every time. They choose the weights that are kept.
        test_tasks: They score those weights, once.
        curve_steps: The adaptation curve goes this far, or to `steps` if that is further.
        compile: Compile the meta-step.
        seed: The source of all randomness.
        data: The data folder. By default `$METAMONKEY_DATA`, else `./data`.
        device: Where the model runs.
    """

    dataset: Annotated[TaskSource, TASK_SOURCES.field()] = Field(default_factory=Sinusoids)
    model: Annotated[Network, NETWORKS.field()] = Field(default_factory=MLP)
    algorithm: Annotated[Algorithm, ALGORITHMS.field()] = Field(default_factory=MAML)
    ways: _AtLeastTwo | None = None
    shots: PositiveInt = 10
    queries: PositiveInt = 10
    test_queries: PositiveInt = 50
    steps: PositiveInt = 1
    inner_lr: PositiveFloat = 0.01
    inner: _Inner = "sgd"
    batch_norm: Literal["transductive", "inductive", "frozen", "running"] | None = None
    iterations: PositiveInt = 5000
    meta_batch: PositiveInt = 25
    outer_lr: PositiveFloat = 0.01
    evaluate_every: PositiveInt | None = None
    validation_tasks: _AtLeastTwo = 200
    test_tasks: _AtLeastTwo = 1000
    curve_steps: NonNegativeInt = 5
    compile: bool = False
    seed: NonNegativeInt = 0
    data: Path | None = None
    device: str = "cpu"

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        table = task_table(given.get("dataset", {}), given.get("data"))
        dataset = _resolved("dataset", TASK_SOURCES, table, "sinusoids")
        defaults = {"model": "mlp", "algorithm": "maml", **dataset.defaults}
        model, algorithm = _model_and_algorithm(given, defaults)
        defaults = laid_over(defaults, algorithm.defaults)
        if (name := NETWORKS.name_of(model)) in algorithm.defaults_by_model:
            named = {"model": name, "algorithm": ALGORITHMS.name_of(algorithm)}
            defaults = laid_over(laid_over(defaults, named), algorithm.defaults_by_model[name])
            model, algorithm = _model_and_algorithm(given, defaults)
        if not model.has_batch_norm:
            defaults.pop("batch_norm", None)
        chosen = {"dataset": dataset, "model": model, "algorithm": algorithm}
        return laid_over(defaults, {**given, **chosen})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        name, has_classes = TASK_SOURCES.name_of(self.dataset), "ways" in self.dataset.defaults
        if self.ways is not None and not has_classes:
            raise SettingError("ways", f"the tasks of {name!r} have no classes.")
        if self.ways is None and has_classes:
            raise SettingError("ways", f"the tasks of {name!r} need a number of classes.")
        if self.algorithm.needs_classes and not has_classes:
            raise SettingError(
                "algorithm", f"it needs classes, and the tasks of {name!r} have none."
            )
        if isinstance(self.model, NodeGAT) != isinstance(self.dataset, NodeTasks):
            raise SettingError("model", "tasks on a graph need 'gat', and it takes no others.")
        if self.compile and isinstance(self.dataset, NodeTasks):
            raise SettingError("compile", "every task on a graph has a shape of its own.")
        if self.batch_norm and not self.model.has_batch_norm:
            raise SettingError("batch_norm", "it has no effect, since the model has no BatchNorm.")
        return self

    @property
    def task_shape(self) -> TaskShape:
        return TaskShape(self.ways, self.shots, self.queries, self.test_queries)


def _model_and_algorithm(
    given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[Network, Algorithm]:
    return (
        _resolved("model", NETWORKS, given.get("model", {}), defaults["model"]),
        _resolved("algorithm", ALGORITHMS, given.get("algorithm", {}), defaults["algorithm"]),
    )


def _resolved(key: str, registry: Registry[Any], value: Any, default: Any) -> Any:
    """A table with no name holds settings of the `default` component."""
    try:
        return registry.resolve(laid_over(default, value))
    except SettingError as error:
        raise SettingError(".".join(filter(None, [key, error.key])), error.cause) from None
    except InputError as error:
        raise SettingError(key, str(error)) from None
