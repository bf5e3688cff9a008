"""A `torch.optim` optimizer as one of ours, with its groups and its state."""

import functools
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from ..internals import unsupported
from .adagrad import Adadelta, Adagrad, RMSprop
from .adam import Adam, Adamax, AdamW, NAdam
from .composite import Grouped, Patterns
from .optimizer import Optimizer, Slots, State, slots_for
from .sgd import ASGD, SGD

_MOMENTS = {"step": "count", "exp_avg": "mean", "exp_avg_sq": "square"}
# Our class for each of torch's, and our name for each entry of its state.
_KINDS: dict[type, tuple[type[Optimizer], dict[str, str]]] = {
    torch.optim.SGD: (SGD, {"momentum_buffer": "velocity"}),
    torch.optim.ASGD: (ASGD, {"step": "count", "ax": "average", "eta": "eta", "mu": "mu"}),
    torch.optim.Adam: (Adam, _MOMENTS | {"max_exp_avg_sq": "largest"}),
    torch.optim.AdamW: (AdamW, _MOMENTS | {"max_exp_avg_sq": "largest"}),
    torch.optim.Adamax: (Adamax, {"step": "count", "exp_avg": "mean", "exp_inf": "norm"}),
    torch.optim.NAdam: (NAdam, _MOMENTS | {"mu_product": "mu_product"}),
    torch.optim.Adagrad: (Adagrad, {"step": "count", "sum": "total"}),
    torch.optim.Adadelta: (
        Adadelta,
        {"step": "", "square_avg": "square", "acc_delta": "delta_square"},
    ),
    torch.optim.RMSprop: (
        RMSprop,
        {"step": "", "square_avg": "square", "grad_avg": "mean", "momentum_buffer": "velocity"},
    ),
}
_NUMBERS = {"count": int, "eta": float, "mu": float, "mu_product": float}
# These choose how torch computes a step, not what the step is.
_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}


def from_torch(
    optimizer: torch.optim.Optimizer, params: nn.Module | Mapping[str, Tensor], **override: Any
) -> tuple[Optimizer, State]:
    """An optimizer and a state that go on from where a torch optimizer stands. It is not changed.

    `meta.adapt` does this by itself when it is given a torch optimizer. Call it yourself to
    override a setting. Torch knows its parameters by identity, so you also need it when your rule
    is a plain function and the weights are not the optimizer's own tensors.

    The options `foreach`, `fused`, `capturable` and `differentiable` are accepted, since they do
    not change the step. With a rate scheduler, the present rates hold for every step: use
    `Scheduled` to change them. These are refused:

    - A class that `meta.optim` lacks, and `torch.optim.Adafactor`, which is a different rule.
    - `maximize=True`, and any option or statistic that `meta` does not know. To maximise, negate
      the loss.
    - An optimizer with a `step` of its own or a step hook. Change the gradients in the rule
      instead.

    Args:
        optimizer: Its groups' present settings and a copy of its state are taken.
        params: The model, or its parameters by name. Those that `optimizer` does not hold are
            not stepped.
        **override: Settings to use in place of its own, such as tensors to learn. Give one value
            for all groups, or a list with one for each group.

    Examples:
        >>> import torch, meta
        >>> model = torch.nn.Linear(2, 1)
        >>> rate = torch.tensor(0.1, requires_grad=True)
        >>> theirs = torch.optim.Adam(model.parameters())
        >>> ours, state = meta.optim.from_torch(theirs, model, lr=rate)
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be one of torch.optim, not {optimizer!r:.60}.")
    named = dict(params.named_parameters() if isinstance(params, nn.Module) else params)
    if not holds_only(optimizer, named):
        raise ValueError(
            "The torch optimizer holds a tensor that is not among the parameters given, so its "
            "name is unknown. Call meta.optim.from_torch(optimizer, model) with the model that "
            "it was made for, and give adapt the optimizer and the state that this returns."
        )
    return convert(optimizer, named, override)


def convert(
    optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor], override: dict[str, Any]
) -> tuple[Optimizer, State]:
    """`from_torch` for the `named` parameters alone, though the optimizer may hold others."""
    kind, slot_names = _kind_of(optimizer)
    groups: dict[Patterns, Optimizer | None] = {}
    state: State = {}
    overrides = _for_each_group(override, kind, len(optimizer.param_groups))
    for group, changes in zip(optimizer.param_groups, overrides, strict=True):
        held = {id(weight) for weight in group["params"]}
        if len(held) != len(group["params"]):
            raise ValueError("The torch optimizer holds a parameter twice. List each one once.")
        names = tuple(name for name, weight in named.items() if id(weight) in held)
        member = _member(kind, group, optimizer.defaults, changes)
        if names:
            groups[names] = member
        for name in names:
            slots = _slots(optimizer.state.get(named[name], {}), slot_names)
            if "initial_accumulator_value" in changes and slots.get("count") == 0:
                slots = {}  # Torch has filled Adagrad's sums with the value to be replaced.
            if slots and kind is RMSprop:
                slots.setdefault("velocity", torch.zeros_like(slots["square"]))
            state[name] = slots_for(named[name], slots)
    if not groups:
        raise ValueError("The torch optimizer holds none of the parameters that are being adapted.")
    if rest := tuple(name for name in named if name not in state):
        groups[rest] = None
        state |= {name: {} for name in rest}
    first, *others = groups.values()
    return Grouped(groups) if others or first is None else first, state


def holds_only(optimizer: torch.optim.Optimizer, params: Mapping[str, Tensor]) -> bool:
    known = {id(weight) for weight in params.values()}
    return all(id(weight) in known for g in optimizer.param_groups for weight in g["params"])


def _kind_of(optimizer: torch.optim.Optimizer) -> tuple[type[Optimizer], dict[str, str]]:
    label = type(optimizer).__name__
    base = next((each for each in type(optimizer).__mro__ if each in _KINDS), None)
    if base is None:
        raise TypeError(
            f"The optimizer {label} has no differentiable form. These of torch.optim have one: "
            f"{', '.join(each.__name__ for each in _KINDS)}."
        )
    step: Any = optimizer.step
    while step is not None:  # Torch wraps a step to profile it, and so does a rate scheduler.
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            raise TypeError(
                f"The optimizer {label} has a step of its own, which cannot be followed. Use "
                f"torch.optim.{base.__name__} itself, and make any change to the gradients in the "
                "rule."
            )
        step = getattr(step, "__wrapped__", None)
    if any(vars(optimizer).get(table) for table in _step_hook_tables()):
        raise ValueError(
            f"The optimizer {label} has a step hook, which cannot be run on substitute weights. "
            "Remove it, and make any change to the gradients in the rule."
        )
    return _KINDS[base]


@functools.cache
def _step_hook_tables() -> list[str]:
    """The attributes in which an optimizer keeps its step hooks, found by trying."""
    probe = torch.optim.SGD([torch.zeros(1, device="cpu")])
    probe.register_step_pre_hook(print)
    probe.register_step_post_hook(print)
    tables = {key: value for key, value in vars(probe).items() if isinstance(value, dict)}
    found = [key for key, table in tables.items() if any(x is print for x in table.values())]
    if len(found) != 2:
        raise unsupported("Taking a torch optimizer", "its tables of step hooks", "Use meta.optim")
    return found


def _for_each_group(
    override: dict[str, Any], kind: type[Optimizer], count: int
) -> list[dict[str, Any]]:
    settings = [each.name for each in fields(kind)]
    columns = {}
    for key, value in override.items():
        if key not in settings:
            raise TypeError(f"{kind.__name__} has no setting {key!r}. It has {settings}.")
        # A list of two numbers is one pair of betas, and not a value for each of two groups.
        is_pair = key == "betas" and not any(isinstance(x, tuple | list) for x in value)
        values = value if isinstance(value, list) and not is_pair else [value]
        if len(values) not in (1, count):
            raise ValueError(f"{key} has {len(values)} values, but there are {count} groups.")
        columns[key] = values * (count // len(values))
    return [{key: values[at] for key, values in columns.items()} for at in range(count)]


def _member(
    kind: type[Optimizer], group: dict[str, Any], defaults: dict[str, Any], changes: dict[str, Any]
) -> Optimizer:
    # A group's other keys, such as a scheduler's "initial_lr", mean nothing to a step.
    options = {key: group.get(key, defaults[key]) for key in defaults.keys() - _IMPLEMENTATION}
    if kind is Adagrad:  # Torch reads this one from the defaults, whatever a group says.
        options["initial_accumulator_value"] = defaults["initial_accumulator_value"]
    if issubclass(kind, Adam):
        kind = AdamW if options.pop("decoupled_weight_decay", kind is AdamW) else Adam
    settings = {each.name for each in fields(kind)}
    for key in sorted(options.keys() - settings):
        if options[key]:
            remedy = " Negate the loss instead." if key == "maximize" else ""
            raise ValueError(
                f"meta.optim.{kind.__name__} cannot honour {key}={options[key]!r}.{remedy}"
            )
    return kind(**{key: _setting(options[key]) for key in settings & options.keys()} | changes)


def _setting(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad:
        return value.reshape(()) if value.dim() else value
    return value.item()  # A scheduler would go on changing it in place.


def _slots(theirs: dict[str, Any], names: dict[str, str]) -> Slots:
    if unknown := sorted(theirs.keys() - names.keys()):
        raise ValueError(f"The torch optimizer's state holds {unknown}, which cannot be honoured.")
    ours = {names[key]: value for key, value in theirs.items() if names[key] and value is not None}
    return {
        key: _NUMBERS[key](value) if key in _NUMBERS else value.to_dense().clone()
        for key, value in ours.items()
    }
