"""Torch's private names stand only where their absence is provided for."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

ROOT = Path(__file__).parents[1]
PACKAGES = "meta", "harness", "attacks", "scenarios"

GUARDED = ("meta/internals/",)
"""Here each use has a fallback or a clear error. Elsewhere, give the name to `internals.find`."""

EXCUSED = {
    # Read inside a `try` that falls back to the function as it was.
    ("attacks/images/matching/tracing.py", "_schema"),
    # Overrides. If torch stops calling them, `.to()` misses a table, and its next use raises.
    ("meta/monkey.py", "_apply"),
    ("meta/algorithms/maml_plus_plus.py", "_apply"),
}

UNSTABLE = "torch.ops.", "torch.fx.experimental."


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_members():
    """The private attributes of torch's objects, which code can reach with no import."""
    layer = parametrizations.spectral_norm(nn.Linear(2, 2))
    samples = *layer.modules(), nn.LSTM(1, 1), nn.BatchNorm1d(1), layer.bias
    samples += torch.optim.SGD(layer.parameters()), layer.bias.untyped_storage()
    names = {name for sample in samples for name in dir(sample) if is_private(name)}
    return names | {"_orig_mod", "_forward_cls", "_schema", "_torchdynamo_orig_callable"}


def dotted(node):
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def private_uses(source, members):
    """Each line and name at which `source` reaches a private part of torch."""
    nodes, aliases, paths, uses = list(ast.walk(ast.parse(source))), {}, [], set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for name in node.names:
                path = f"{node.module}.{name.name}" if hasattr(node, "module") else name.name
                aliases[name.asname or name.name] = path
                paths.append((node.lineno, path))
    assigned = (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store))
    own = {dotted(node).removeprefix("self.") for node in assigned}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}

    for node in nodes:
        owner = name = None
        if isinstance(node, ast.Attribute):
            owner, name = dotted(node.value), node.attr
        elif isinstance(node, ast.Call | ast.Subscript):
            owner, name = looked_up(node)
        if name is None:
            continue
        head, dot, rest = f"{owner}.{name}".partition(".")
        paths.append((node.lineno, aliases.get(head, head) + dot + rest))
        if name in members and not (name in own and head not in aliases and owner != "?"):
            uses.add((node.lineno, name))
    for line, path in paths:
        parts = path.split(".")
        if parts[0] == "torch" and (any(map(is_private, parts)) or f"{path}.".startswith(UNSTABLE)):
            uses.add((line, path))
    return uses


def looked_up(node):
    """The owner and the name in `getattr(owner, "name")`, `state["name"]` and their like."""
    if isinstance(node, ast.Subscript):
        owner, key = node.value, node.slice
    elif re.fullmatch("(get|set|has|del)attr", dotted(node.func)) and len(node.args) > 1:
        owner, key = node.args[:2]
    elif dotted(node.func).endswith((".get", ".pop")) and node.args:
        owner, key = node.func.value, node.args[0]
    else:
        return None, None
    is_name = isinstance(key, ast.Constant) and isinstance(key.value, str)
    return (dotted(owner), key.value) if is_name else (None, None)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_private_torch_name_is_used_outside_the_guarded_files(package):
    members, found = private_members(), []
    for path in sorted((ROOT / package).rglob("*.py")):
        file = path.relative_to(ROOT).as_posix()
        if not file.startswith(GUARDED):
            uses = private_uses(path.read_text(encoding="utf-8"), members)
            found += [f"{file}:{n} {name}" for n, name in uses if (file, name) not in EXCUSED]
    assert not found, "\n".join(["Reach these through meta.internals:", *sorted(found)])


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "import torch as t; t._foreach_add_(a, b)",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "import torch; torch.ops.aten.bmm",
        "import torch; getattr(torch, '_lazy_clone')",
        "layer._parameters",
        "self._modules.update(others)",
        "vars(layer)['_forward_hooks']",
        "getattr(tensor, '_base', None)",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert private_uses(source, private_members())


def test_the_search_passes_our_own_attributes_and_guarded_lookups():
    source = "import torch; self._buffers = torch.__version__; find('torch._foreach_add_')"
    assert not private_uses(source, private_members())
