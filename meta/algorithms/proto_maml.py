"""Proto-MAML: each task's head starts from its class prototypes."""

import math
import threading
from itertools import repeat
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..loop import adapt
from ..params import Batch, LossFunction, Params
from .anil import _head_parameters
from .learner import Options, Outcome
from .maml import MAML
from .task_loss import TaskLoss
from .tasks import Chunk

_IGNORED = -100  # The target that torch's losses skip.


class ProtoMAML(MAML):
    """MAML whose linear head starts as a prototypical network's classifier.

    A class's prototype `c` is the mean input of the head over its support examples. Its row of
    the head starts as `2c / temperature` and its bias as `-|c|² / temperature`. Then every weight
    adapts. With `steps=0` this is a prototypical network. The meta-gradient passes through the
    prototypes, with `first_order` too. The head's own weights are never read, and get none.

    Support targets are class numbers, or -100 for an example to skip. Each output of the head
    needs an example in every task.

    Args:
        head: The name of an `nn.Linear`. By default it is the last layer, as in `ANIL`. If it has
            no bias, it is given one of zeros, which leaves the model's outputs as they were.
        temperature: Divides the squared distances. 1 is the paper's. Choose it so that a task's
            logits differ by a few units, which takes a higher one for long features.

    `MAML` and `MetaLearner` describe the other arguments.

    Examples:
        >>> import torch, meta
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> learner = meta.ProtoMAML(model, torch.nn.functional.cross_entropy, lr=0.1, steps=1)
        >>> x, y = torch.randn(3, 2, 4), torch.tensor([[0, 1]] * 3)  # 3 tasks, 2-way 1-shot
        >>> learner.predict((x, y), x).argmax(2).tolist()
        [[0, 1], [0, 1], [0, 1]]

    Triantafillou et al., "Meta-Dataset: A Dataset of Datasets for Learning to Learn from Few
    Examples", 2020.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        lr: float,
        steps: int,
        head: str | None = None,
        temperature: float = 1.0,
        first_order: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, loss_fn, lr=lr, steps=steps, first_order=first_order, **options)
        if isinstance(temperature, Tensor):
            raise TypeError("temperature must be a number. To learn it, scale the head's input.")
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be above 0 and finite, not {temperature}.")
        self.temperature = temperature
        self.head = _linear_head(model, head)
        """The name of the layer that starts from prototypes."""
        layer: Any = model.get_submodule(self.head)
        if layer.bias is None:
            layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_features))

    def _step(self, chunk: Chunk) -> Params:
        self._require_every_class(chunk)  # Here, since a compiled step cannot look at values.
        return super()._step(chunk)

    def _outcome(self, task: TaskLoss) -> Outcome:
        start = self._with_prototypes(task)
        with torch.set_grad_enabled(not self.first_order):
            adapted = self._stepped(task, start, self.steps)
        return self._on_queries(task, start, adapted)

    def _adapted(self, task: TaskLoss, steps: int) -> Params:
        self._require_every_class(task.chunk)
        return self._stepped(task, self._with_prototypes(task), steps)

    def _stepped(self, task: TaskLoss, start: Params, steps: int) -> Params:
        return adapt(task, start, repeat(task.chunk.support, steps), self._optimizer())

    def _with_prototypes(self, task: TaskLoss) -> Params:
        """Each task's starting weights."""
        layer: Any = self.model.get_submodule(self.head)
        prefix = f"{self.head}." if self.head else ""

        def classifier(params: Params, support: Batch) -> Params:
            features, targets = self._features(task, params, support[0]), support[1]
            if features.shape[:-1] != targets.shape:
                raise ValueError(
                    f"The head {self.head!r} reads features of shape {tuple(features.shape)}, but "
                    f"the targets have shape {tuple(targets.shape)}. Each needs one class number."
                )
            classes = torch.arange(layer.out_features, device=targets.device)
            members = (classes[:, None] == targets.flatten()).to(features.dtype)
            shares = members / members.sum(1, keepdim=True)
            prototypes = (shares @ features.reshape(-1, layer.in_features)).to(layer.weight.dtype)
            return {
                f"{prefix}weight": 2 * prototypes / self.temperature,
                f"{prefix}bias": -(prototypes * prototypes).sum(1) / self.temperature,
            }

        start = task.spread(self._start())
        return start | task.each(classifier, start, task.chunk.support)

    def _features(self, task: TaskLoss, params: Params, inputs: Any) -> Tensor:
        """What the head reads when the model runs on one task's support inputs."""
        seen: list[Tensor] = []
        thread = threading.get_ident()

        def note(layer: nn.Module, args: Any, kwargs: Any) -> None:
            if threading.get_ident() == thread:  # Other threads may be running the same model.
                seen.extend([*args, *kwargs.values()][:1])

        layer = self.model.get_submodule(self.head)
        with layer.register_forward_pre_hook(note, with_kwargs=True):
            task._outputs(params, inputs, None)
        if len(seen) != 1:
            raise ValueError(
                f"The model called its head {self.head!r} {len(seen)} times, and prototypes need "
                "it called once. Name the last linear layer with head=."
            )
        return seen[0]

    def _require_every_class(self, chunk: Chunk) -> None:
        targets = chunk.support[1]
        if not isinstance(targets, Tensor) or targets.is_floating_point() or targets.is_complex():
            found = targets.dtype if isinstance(targets, Tensor) else type(targets).__name__
            raise TypeError(f"Prototypes need class numbers as support targets, not {found}.")
        count = len(self.model.get_submodule(self.head).get_parameter("weight"))
        classes = set(range(count))
        by_task = targets.reshape(len(chunk.positions), -1).tolist()
        for position, labels in zip(chunk.positions, by_task, strict=True):
            present = set(labels) - {_IGNORED}
            if present == classes:
                continue
            fault = (
                f"has the class {min(present - classes)}"
                if present - classes
                else f"has no example of class {min(classes - present)}"
            )
            raise ValueError(
                f"The support set of task {position} {fault}. The head {self.head!r} has {count} "
                f"outputs, so prototypes need examples of just the classes 0 to {count - 1}."
            )


def _linear_head(model: nn.Module, head: str | None) -> str:
    if head is not None and not isinstance(head, str):
        raise TypeError(f"head must be the name of one nn.Linear, not {head!r}.")
    names = _head_parameters(model, None if head is None else [head])
    name = names[-1].rpartition(".")[0]
    layer, prefix = model.get_submodule(name), f"{name}." if name else ""
    own = {f"{prefix}{key}": p for key, p in layer.named_parameters()}
    plain = {f"{prefix}weight", f"{prefix}bias"}
    if type(layer).forward is not nn.Linear.forward or not set(names) == own.keys() <= plain:
        raise ValueError(
            "ProtoMAML needs a linear head: one plain nn.Linear, all of it trainable. It found "
            f"{list(names)}, the last in a {type(layer).__name__}. End the model with such a "
            "layer, or name it with head=."
        )
    uses = [p for _, p in model.named_parameters(remove_duplicate=False) if p is layer.weight]
    if len(uses) > 1:
        raise ValueError(
            f"The weight of the head {name!r} is tied to another layer, which prototypes would "
            "overwrite too. Give the head a weight of its own."
        )
    return name
