"""The algorithms of `meta`, by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

import meta
from harness.core.registry import Component, Registry


class Algorithm(Component):
    """A learner, with those of its keywords that other learners lack as settings."""

    learner: ClassVar[Callable[..., meta.MetaLearner]]
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of a run that this algorithm needs, whatever the dataset's defaults."""
    defaults_by_model: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Further ones for a model of that name. They may hold its settings and the algorithm's."""
    needs_classes: ClassVar[bool] = False
    keeps_steps: ClassVar[bool] = True
    """Whether memory grows with the inner steps."""

    def build(self, *arguments: Any, **options: Any) -> meta.MetaLearner:
        return type(self).learner(*arguments, **options, **dict(self))


ALGORITHMS: Registry[Algorithm] = Registry("meta-learning algorithm", Algorithm)


@ALGORITHMS.register("maml")
class MAML(Algorithm):
    """Differentiates through the inner steps."""

    learner = meta.MAML


@ALGORITHMS.register("fomaml")
class FirstOrderMAML(Algorithm):
    """Takes the query gradient at the adapted weights."""

    learner = partial(meta.MAML, first_order=True)
    keeps_steps = False


@ALGORITHMS.register("reptile")
class Reptile(Algorithm):
    """Moves towards the adapted weights. With one step, that is plain joint training."""

    learner = meta.Reptile
    keeps_steps = False
    defaults: ClassVar[Mapping[str, Any]] = {"steps": 5}


@ALGORITHMS.register("anil")
class ANIL(Algorithm):
    """MAML that adapts only `head`, a submodule's name: by default the last layer."""

    learner = meta.ANIL
    head: str | None = None


@ALGORITHMS.register("proto-maml")
class ProtoMAML(Algorithm):
    """MAML whose linear `head` starts from class prototypes, at a `temperature`.

    It needs tasks with classes. With `gat` it selects the linear head. Its temperature with `conv4`
    suits the default `feature_length`, and is not tuned. `meta.ProtoMAML` has the method.
    """

    learner = meta.ProtoMAML
    needs_classes = True
    defaults_by_model: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "gat": {
            "model": {"head": "linear"},
            "algorithm": {"temperature": 0.1},
            "steps": 5,
            "inner_lr": 0.1,
            "iterations": 50,
            "outer_lr": 0.001,
        },
        # Squared distances between features of length 24 run to a thousand.
        "conv4": {"algorithm": {"temperature": 64.0}},
    }
    head: str | None = None
    temperature: PositiveFloat = 1.0
    first_order: bool = False


@ALGORITHMS.register("meta-sgd")
class MetaSGD(Algorithm):
    """MAML with a learned inner rate for each weight."""

    learner = meta.MetaSGD


@ALGORITHMS.register("maml++")
class MAMLPlusPlus(Algorithm):
    """MAML with rates, statistics and a loss for each step, weighted by `step_weights`."""

    learner = meta.MAMLPlusPlus
    defaults: ClassVar[Mapping[str, Any]] = {"steps": 3}
    step_weights: tuple[float, ...] | None = None


@ALGORITHMS.register("imaml")
class ImplicitMAML(Algorithm):
    """Differentiates the solution of an inner loop that `strength` pulls to its start.

    It brings a small inner rate, so that the inner loop converges. `cg_steps` counts the
    conjugate-gradient iterations. `meta.ImplicitMAML` has the method.
    """

    learner = meta.ImplicitMAML
    keeps_steps = False
    # Its inner loop must converge, which a rate made for one big step does not.
    defaults: ClassVar[Mapping[str, Any]] = {"steps": 10, "inner_lr": 0.01}
    strength: PositiveFloat = 10.0
    cg_steps: PositiveInt = 5
