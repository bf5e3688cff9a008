"""What every algorithm shares: its interface, and running tasks in chunks."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, TypedDict, TypeVar

import torch
from torch import Tensor, nn

from .. import optim
from ..internals import BatchNorm, buffers_of, children_of, parameters_of, pytree
from ..loop import adapt
from ..params import Batch, LossFunction, Params
from .chunking import MemoryCeiling, input_sizes, task_size, tasks_per_chunk
from .compiled import CompiledSteps
from .inner_optimizer import require_learnable_settings, resolve_inner
from .task_loss import TaskLoss
from .tasks import Chunk, Tasks, group, lists_tasks, require_pair, take, tensors_of

Result = TypeVar("Result")

_LOSS = ""  # The loss travels with the gradients, under a name that no parameter can have.


class Options(TypedDict, total=False):
    """The keywords of `MetaLearner` that every algorithm passes on."""

    inner: str | Callable[..., optim.Optimizer]
    batch_norm: str
    chunk_size: int | None
    compile: bool


@dataclass(frozen=True)
class Outcome:
    """What an algorithm makes of a chunk, each summed over its tasks."""

    objective: Tensor
    """A scalar whose gradient is the meta-gradient."""
    query_loss: Tensor
    buffers: Params = field(default_factory=dict)
    """New values for the learner's own buffers."""

    @staticmethod
    def of_gradient(params: Params, grads: Params, query_loss: Tensor) -> "Outcome":
        """For an algorithm that works its meta-gradient out by other means than autograd."""
        terms = [(params[name] * grad.conj()).real.sum() for name, grad in grads.items()]
        return Outcome(torch.stack(terms).sum(), query_loss)


class MetaLearner(nn.Module, ABC):
    """Learns starting weights from which a few steps fit a new task.

    Step `parameters()` with any torch optimizer: it holds the model's and any learned rates.

    A task has a *support* set, on which the inner steps train, and a *query* set, on which the
    adapted weights are judged. Every inner step uses the whole support set: for minibatches, use
    `meta.adapt`. Tasks count equally, whatever their size. `state_dict()` holds the parameters, and
    the statistics that MAML++ keeps for each step. `train()` and `eval()` switch dropout, while
    BatchNorm follows `batch_norm` alone.

    **Inputs** may be a dict, such as a tokenizer's output, or a tuple. The signature of the model's
    `forward` decides how they are passed. A wrapper that passes `*args, **kwargs` on to one
    submodule, as peft's does, counts as that submodule.

    - If `forward` has one parameter, the container is that argument.
    - If it needs several, a dict goes as keywords and a tuple as positions.
    - If the further ones are optional, a dict goes as keywords when its keys name them, and a tuple
      as positions when the first parameter is annotated as a tensor. Otherwise they go whole.

    **BatchNorm.** The choice changes few-shot accuracy, so report it. It is readable as
    `learner.batch_norm`, and covers layers as well as calls of `F.batch_norm` and
    `torch.batch_norm`. The support set is normalised by its own statistics, except under "frozen".
    Only "transductive" lets one query's prediction depend on the other queries. "inductive" takes
    the support set's statistics at the adapted weights, in training too. It costs one more forward
    pass, and `backward` refuses it for a BatchNorm inside an activation checkpoint.

    No algorithm changes the model's own buffers. Spectral norm's power iteration therefore restarts
    from its stored vectors at every call. To advance them, make a plain train-mode call of the
    model after each outer step.

    **Learning a setting of `inner`.** Make it an `nn.Parameter` and assign it to the learner too,
    as in `learner.momentum = momentum`. The same goes for a parameter that a setting is computed
    from. First-order MAML, Reptile and implicit MAML do not differentiate their inner steps, so
    they refuse a setting that requires a gradient.

    **Running tasks together.** Tasks of equal shape run under `vmap`, in chunks sized to fit the
    CPU's cache or an accelerator's memory. A chunk that runs out of memory is halved, with a
    warning, and the full size is tried again 256 chunks later. Results equal those of a loop up to
    rounding. Each task draws its own dropout masks, but a chunk's tasks share any draw that the
    model makes from Python's `random` or from NumPy.

    Tasks run one at a time with `chunk_size=1`, with Adafactor, with inputs that are not tensors,
    and when the model fails under `vmap`. It may fail by branching on its data, by checkpointing,
    or by writing in place to a reshaped activation. After such a failure `learner.vectorized` is
    False. Running out of memory never changes it.

    **Compiling.** `compile=True` traces `backward` into a graph and compiles it with Inductor. This
    pays on small models, whose time goes to Python. If something changes between steps:

    - The same graph follows the values of weights, buffers, learned rates, and tensors that the
      model or the loss refers to.
    - A new graph is made when shapes, the train mode, autocast, the learner's settings, a layer, a
      forward hook or the loss change.
    - A new graph is also made for a number or string in a module's attributes, in a closure, in a
      global of the loss or of a `forward`, or in a config object. Anneal such a value as a tensor
      instead.
    - Anything else is **not noticed**, and stays as it was when traced: a value nested more than
      three deep in those, in a container of over 256 items, in an array, on a class or in another
      Python module.

    It warns once and runs uncompiled where there is no C++ compiler, where the model branches on
    data or draws from the global generators of `random` or NumPy, where inputs are not tensors, and
    past eight graphs.

    Args:
        model: Any module. Adaptation never changes it. A dict or a tuple of inputs reaches it as
            keywords or positions, unless its forward takes the container as one argument.
        loss_fn: `(outputs, targets) -> scalar`, for one task.
        lr: The inner rate.
        steps: How many inner steps are taken on the support set.
        inner: The lower-case name of an optimizer in `meta.optim`, such as "sgd" or "adam", or a
            function from a rate to one, such as `partial(meta.optim.SGD, momentum=0.9)`.
        batch_norm: What normalises the queries, in train and eval mode alike: their own
            statistics ("transductive"), the support set's ("inductive"), or the model's stored
            ones ("frozen").
        chunk_size: The most tasks to run at once. 1 loops over them. By default it follows from
            the sizes of the model and the inputs, and from an accelerator's memory.
        compile: Compile the whole meta-step, once for each shape of task.
    """

    batch_norm_modes: ClassVar[tuple[str, ...]] = ("transductive", "inductive", "frozen")

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        lr: float,
        steps: int,
        inner: str | Callable[..., optim.Optimizer] = "sgd",
        batch_norm: str = "transductive",
        chunk_size: int | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        require_count("steps", steps, least=0)
        if isinstance(loss_fn, nn.Module) and any(p.requires_grad for p in loss_fn.parameters()):
            raise ValueError("loss_fn has trainable parameters. Make them a part of the model.")
        if chunk_size is not None:
            require_count("chunk_size", chunk_size, least=1)
        if isinstance(lr, Tensor):
            raise TypeError("lr must be a number. MetaSGD and MAMLPlusPlus learn their rates.")
        if batch_norm not in self.batch_norm_modes:
            raise ValueError(f"batch_norm must be in {self.batch_norm_modes}, not {batch_norm!r}.")
        self.inner = resolve_inner(inner)
        optimizer = self.inner(lr)
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"inner must return one of meta.optim, not {type(optimizer)}.")
        self.model = model
        self.loss_fn = loss_fn
        self.lr = lr
        self.steps = steps
        self.batch_norm = batch_norm
        self.chunk_size = chunk_size
        self.vectorized = optimizer.elementwise and chunk_size != 1
        """Whether tasks run together. It turns False once the model has failed under `vmap`."""
        self._compiled = CompiledSteps() if compile else None
        self._weight_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        if not self._weight_count:
            raise ValueError("The model has no parameter to adapt: none requires a gradient.")

    def backward(self, support: Tasks, query: Tasks) -> Tensor:
        """Add the mean meta-gradient to each parameter's `.grad`; return the mean query loss.

        Args:
            support: An `(inputs, targets)` pair with a leading task dimension, or a list of
                per-task pairs, which may differ in size.
            query: Likewise, for the same tasks.
        """
        chunks = group(support, query, self.model)
        if any(x.requires_grad for c in chunks for x in tensors_of((c.support, c.query))):
            raise ValueError(
                "The tasks require a gradient, but backward() reaches the learner's parameters "
                "only. Detach them, or make what computes them a part of the model."
            )
        require_learnable_settings(
            self.inner, self.lr, self.steps, self.parameters(), self._differentiates_steps()
        )
        totals: Params = {}
        for _, result in self._run(self._step, chunks):
            for name, value in result.items():
                totals[name] = totals[name] + value if name in totals else value

        count = sum(len(chunk.positions) for chunk in chunks)
        loss = totals.pop(_LOSS) / count
        for name, total in totals.items():
            target = _tensor_at(self, name)
            if not target.requires_grad:
                target.copy_(total / count)
            elif target.grad is None:
                target.grad = torch.div(total, count, out=torch.empty_like(target))
            else:
                target.grad.add_(total, alpha=1 / count)
        return loss

    @torch.no_grad()
    def adapt(self, support: Batch, steps: int | None = None) -> Params:
        """The model's weights after adapting to one task's `(inputs, targets)`, with no graph.

        The model's running statistics are never updated, so do not run these weights in eval mode
        unless `batch_norm` is "frozen". Use `predict` instead. This method warns if a layer's
        statistics have never been updated, but cannot tell whether those of a pretrained model
        still fit.
        """
        require_pair("support", support)
        self._warn_of_unset_statistics()
        task = self._task(Chunk(tuple(support), (None, None), [0], stacked=False))
        adapted = self._adapted(task, self._steps_or_default(steps))
        weights = dict(self.model.named_parameters()) | adapted
        return {name: weight.detach().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def predict(self, support: Tasks, query_inputs: Any, steps: int | None = None) -> Any:
        """Each task's outputs on its queries after adapting, with no graph.

        Args:
            support: As for `backward`.
            query_inputs: Inputs with a leading task dimension, or a list of per-task inputs. The
                outputs come in the same form. Where they are stacked, a part that is no tensor,
                such as a language model's cache, is a list with an entry for each task.
            steps: Overrides the learner's own. 0 gives the outputs before adaptation.
        """
        count = self._steps_or_default(steps)
        listed = lists_tasks(query_inputs, support)
        query = [(inputs, None) for inputs in query_inputs] if listed else (query_inputs, None)
        outputs = {}
        for chunk, result in self._run(
            lambda chunk: self._predicted(self._task(chunk), count),
            group(support, query, self.model),
        ):
            for index, position in enumerate(chunk.positions):
                outputs[position] = take(result, index) if chunk.stacked else result
        ordered = [outputs[position] for position in sorted(outputs)]
        if listed:
            return ordered
        return pytree.tree_map(_stacked, *ordered)

    def extra_repr(self) -> str:
        return f"lr={self.lr}, steps={self.steps}, batch_norm={self.batch_norm!r}"

    @abstractmethod
    def _outcome(self, task: TaskLoss) -> Outcome: ...

    def _start(self) -> Params:
        """The model's parameters that the inner loop steps."""
        return _trainable(self.model)

    def _optimizer(self) -> optim.Optimizer:
        return self.inner(self.lr)

    def _adapted(self, task: TaskLoss, steps: int) -> Params:
        """Each task's weights after `steps`, differentiable if autograd is on."""
        batches = repeat(task.chunk.support, steps)
        return adapt(task, task.spread(self._start()), batches, self._optimizer())

    def _predicted(self, task: TaskLoss, steps: int) -> Any:
        return task.query_outputs(self._adapted(task, steps))

    def _task(self, chunk: Chunk) -> TaskLoss:
        return TaskLoss(self.model, self.loss_fn, chunk, self.batch_norm)

    def _warn_of_unset_statistics(self) -> None:
        unset = (name for name, layer in self.model.named_modules() if _has_unset_statistics(layer))
        if self.batch_norm != "frozen" and (name := next(unset, None)) is not None:
            warnings.warn(
                f"The running statistics of the BatchNorm {name!r} were never updated, and "
                "adaptation does not use them, so these weights will predict badly in eval mode. "
                "Use predict(), or run them in train mode.",
                stacklevel=4,  # Past adapt() and its no_grad.
            )

    def _differentiates_steps(self) -> bool:
        return True

    def _steps_or_default(self, steps: int | None) -> int:
        return self.steps if steps is None else require_count("steps", steps, least=0)

    def _step(self, chunk: Chunk) -> Params:
        if self._compiled is None:
            return self._eager_step(chunk)
        return self._compiled.run(self._eager_step, chunk, self)

    @torch.enable_grad()
    def _eager_step(self, chunk: Chunk) -> Params:
        outcome = self._outcome(self._task(chunk))
        learned = _trainable(self)
        grads = torch.autograd.grad(outcome.objective, list(learned.values()), allow_unused=True)
        found = {n: g.to_dense() for n, g in zip(learned, grads, strict=True) if g is not None}
        return found | outcome.buffers | {_LOSS: outcome.query_loss.detach()}

    def _run(
        self, work: Callable[[Chunk], Result], groups: Sequence[Chunk]
    ) -> Iterator[tuple[Chunk, Result]]:
        """Do `work` on stacks of tasks while the model allows it, else on one task at a time."""
        for chunk, result in (attempt for whole in groups for attempt in self._tried(work, whole)):
            if result is not None:
                yield chunk, result
                continue
            # If vmap was not to blame for a failure, the loop raises it again, in plainer words.
            for single in chunk.singles():
                yield single, work(single)
            if len(chunk.positions) > 1:
                self.vectorized = False

    def _tried(
        self, work: Callable[[Chunk], Result], whole: Chunk
    ) -> Iterator[tuple[Chunk, Result | None]]:
        if not whole.stacked:
            yield whole, None
            return
        sizes = self._weight_count, *input_sizes(whole), self.steps
        most = self.chunk_size or tasks_per_chunk(*sizes, next(self.model.parameters()).device)
        for chunk in whole.split(most):
            if self.vectorized:
                yield from self._ceiling.run(work, chunk, task_size(*sizes))
            else:
                yield chunk, None

    @cached_property
    def _ceiling(self) -> MemoryCeiling:
        return MemoryCeiling()


def _stacked(*parts: Any) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.stack(parts)
    return None if parts[0] is None else list(parts)


def _has_unset_statistics(layer: nn.Module) -> bool:
    if not isinstance(layer, BatchNorm) or layer.running_mean is None or layer.running_var is None:
        return False
    return bool((layer.running_mean == 0).all() and (layer.running_var == 1).all())


def _trainable(root: nn.Module) -> Params:
    """Those of `named_parameters()` that require a gradient, in a third of its time."""
    if type(root).named_parameters is not nn.Module.named_parameters:
        return {name: p for name, p in root.named_parameters() if p.requires_grad}
    found: Params = {}
    seen: set[int] = set()

    def visit(module: nn.Module, prefix: str) -> None:
        for key, p in parameters_of(module).items():
            if p is not None and p.requires_grad and id(p) not in seen:
                seen.add(id(p))
                found[prefix + key] = p
        for key, child in children_of(module).items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                visit(child, f"{prefix}{key}.")

    seen.add(id(root))
    visit(root, "")
    return found


def _tensor_at(module: Any, name: str) -> Tensor:
    """`get_parameter` or `get_buffer` without their checks, which a compiled step would feel."""
    *path, key = name.split(".")
    for part in path:
        module = children_of(module)[part]
    tables: Any = parameters_of(module) | buffers_of(module)
    return tables[key]


def require_count(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value
