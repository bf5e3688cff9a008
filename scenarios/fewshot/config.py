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
    """The settings of a meta-training run, as `meta_train` and `metamonkey maml` take them.

    The defaults here suit sinusoids. A dataset, and then an algorithm, may bring others, which are
    listed with those components. A dataset's rates are not tuned for each algorithm, so tune
    `inner_lr` and `outer_lr` before you compare algorithms.

    Before any task is sampled, the memory of the model, of one task, of its inner steps and of a
    batch is estimated. A run that would not fit is refused, with the settings to lower.

    Args:
        dataset: Where tasks come from: a name, a path, or a dict with a `name` and settings.
        model: The network that is meta-trained, as a name or such a dict.
        algorithm: The meta-learning algorithm, likewise.
        ways: The number of classes in a task. Regression has none.
        shots: The support examples for each class, or in all for regression.
        queries: The query examples of a training task, counted in the same way.
        test_queries: Those of a validation or test task.
        steps: The inner steps, in training and for the reported score.
        inner_lr: The inner steps' rate.
        inner: The inner steps' optimizer: "sgd", "asgd", "adam", "adamw", "adamax", "nadam",
            "adagrad", "adadelta", "rmsprop" or "adafactor".
        batch_norm: What normalises the queries: the support set's statistics ("inductive"), their
            own ("transductive"), the model's stored ones ("frozen"), or for `maml++` those kept in
            training for each step ("running"). By default the dataset or algorithm chooses.
        iterations: The outer steps, which Adam takes.
        meta_batch: The tasks in each outer step.
        outer_lr: Adam's peak rate, on a cosine schedule after a warm-up of 2% of the run.
        evaluate_every: The iterations between validations, each of which writes a checkpoint. By
            default a twentieth of the run.
        validation_tasks: How many tasks choose the weights that are kept. They are the same ones
            every time.
        test_tasks: How many tasks score those weights, once.
        curve_steps: The test scores are also given after each number of inner steps up to this one,
            or up to `steps` if that is larger.
        compile: Compile the meta-step, as `meta.MetaLearner` describes.
        seed: The source of all randomness but the split of the classes.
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
