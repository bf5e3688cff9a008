"""The client's model as a function of a dense adjacency and soft labels."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import meta
from harness.observation import Observation
from harness.tasks.task import IGNORED
from harness.training.local import proximal
from meta import Params
from meta.internals import parameters_of

from ..client.evidence import Evidence
from ..client.victim import as_data, deterministic_copy, has_dropout, linear_inputs, probe_graph
from .hidden import hidden_span
from .kinks import SoftKinks
from .layers import DenseLayer, UnsupportedModelError, Wiring, swap_layers


@dataclass(frozen=True, eq=False)
class Guess:
    """Edges and labels for known features, soft or hard.

    Attributes:
        adjacency: Targets by sources, in [0, 1], with a zero diagonal.
        targets: Nodes by classes, in [0, 1]. A row of zeros is an unlabelled node.
        masks: Attention dropout's factors, by the layer's name.
        mixing: Multiplies the features from the left, where they are known only up to that.
    """

    adjacency: Tensor
    targets: Tensor
    masks: Params = field(default_factory=dict)
    mixing: Tensor | None = None

    def labels(self) -> Tensor:
        """A node counts as labelled if it has half the weight of a typical labelled one."""
        weight = self.targets.sum(1)
        typical = weight.square().sum() / weight.sum()
        return self.targets.argmax(1).where(weight >= typical / 2, IGNORED)

    def edge_index(self) -> Tensor:
        return (self.adjacency.T > 0.5).nonzero().T.contiguous()

    def among(self, nodes: Tensor) -> "Guess":
        """The edges and labels of the nodes in a mask."""
        return Guess(self.adjacency[nodes][:, nodes], self.targets[nodes])

    def rounded(self) -> "Guess":
        targets = one_hot(self.labels(), self.targets.shape[1]).to(self.targets.dtype)
        return Guess((self.adjacency > 0.5).to(targets), targets, self.masks, self.mixing)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    return labels[:, None] == torch.arange(classes, device=labels.device)


def dense_copy(observation: Observation, wiring: Wiring) -> nn.Module:
    """The model with dense layers, checked against the model on a small graph."""
    model, graph = deterministic_copy(observation.model), probe_graph(observation)
    with torch.no_grad():
        expected = model(graph)
        swap_layers(model, wiring)
        wiring.adjacency = graph.x.new_zeros(len(graph.x), len(graph.x))
        wiring.adjacency[tuple(graph.edge_index)] = 1
        error = (model(as_data(graph.x, graph.edge_index[:, :0])) - expected).norm()
    if not error <= 1e-3 * expected.norm():
        raise UnsupportedModelError(
            "Edges cannot be recovered: the model uses edge_index outside its layers, or draws "
            "random numbers in eval mode."
        )
    return model


class _ReachedError(Exception):
    """Ends a forward pass once the hidden rows are known."""


class DenseModel:
    """Gives the gradient that a guess would cause, for fixed features.

    With `project`, each linear layer that reads the features works in an orthonormal basis of
    their rows, so a call costs the same however many features there are.

    Attributes:
        weights: The observed parameters, projected likewise.
        entries: The projected layers, by their weight's name.
        kinked: The model has ReLUs, which a `softness` above 0 smooths.
        dropouts: The heads and the dropout rate of each attention layer that drops, by its name.
        span: Of the hidden rows, if the update shows it.
        hidden: Those rows, in the latest call.
    """

    def __init__(
        self, observation: Observation, evidence: Evidence, features: Tensor, project: bool = True
    ) -> None:
        # Each step drops other weights, so with dropout one gradient stands for them all.
        self._steps = None if has_dropout(observation) else evidence.steps
        weights = self._steps.start if self._steps else evidence.weights
        self.features, self.softness = features, 0.0
        self._wiring, self._loss_fn = Wiring(), observation.loss_fn
        self._model = model = dense_copy(observation, self._wiring)
        model.load_state_dict(weights, strict=False)
        self._graph = as_data(features, features.new_zeros(2, 0, dtype=torch.long))
        count = len(features)
        self._wiring.adjacency = features.new_zeros(count, count).requires_grad_()
        inputs = linear_inputs(model.requires_grad_(False), lambda: model(self._graph))
        inputs = {name: rows for name, rows in inputs.items() if rows.requires_grad}
        self.span, self._early = hidden_span(inputs, evidence, count), False
        if self.span:
            model.get_submodule(self.span.layer).register_forward_pre_hook(self._keep)
        self.entries: dict[str, Projected] = {}
        inputs = linear_inputs(model.requires_grad_(), lambda: model(self._graph))
        for name, x in inputs.items() if project else ():
            layer = model.get_submodule(name)
            if x.requires_grad:
                continue
            projected = self.entries[f"{name}.weight"] = Projected(layer, x, self._wiring)
            for alias, module in list(model.named_modules(remove_duplicate=False)):
                if module is layer:
                    model.set_submodule(alias, projected)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in weights)
        self.weights: Params = {n: p for n, p in model.named_parameters() if n in weights}
        self.dropouts = {
            name: (layer.heads, layer.dropout)
            for name, layer in model.named_modules()
            if isinstance(layer, DenseLayer)
            and getattr(layer, "dropout", False)
            and observation.model.get_submodule(name).training
        }
        with torch.no_grad():
            complete = Guess(1 - torch.eye(count).to(features), features[:, :0])
            sharp = self.outputs(complete)
            with SoftKinks(1.0):
                self.kinked = not torch.allclose(self.outputs(complete), sharp)
        self.classes = sharp.shape[1]

    def outputs(self, guess: Guess, weights: Params | None = None) -> Tensor:
        wiring = self._wiring
        wiring.adjacency, wiring.masks, wiring.mixing = guess.adjacency, guess.masks, guess.mixing
        with SoftKinks(self.softness) if self.softness else nullcontext():
            if weights is None:
                return self._model(self._graph)
            return torch.func.functional_call(self._model, weights, (self._graph,))

    def hidden_rows(self, adjacency: Tensor, masks: Params | None = None) -> Tensor:
        """`hidden` for this adjacency, without running the layers after it."""
        self._early = True
        try:
            with suppress(_ReachedError):
                self.outputs(Guess(adjacency, adjacency[:, :0], masks or {}))
        finally:
            self._early = False
        return self.hidden

    def all_hidden_rows(self, adjacencies: Tensor, layer: str, masks: Tensor) -> Tensor:
        """Those of each adjacency under each of its own masks, which `layer`'s heads share."""
        rows = torch.vmap(lambda near, mask: self.hidden_rows(near, {layer: mask}), (None, 0))
        return torch.vmap(rows, chunk_size=max(1, 128 // masks.shape[1]))(adjacencies, masks)

    @torch.enable_grad()
    def has_local_rows(self) -> bool:
        """Whether a hidden row depends on its node's edges alone, and many can be made at once.

        It depends on others' too under `GCNConv` or batch normalisation.
        """
        complete = (1 - torch.eye(len(self.features))).to(self.features).requires_grad_()
        try:
            rows = self.all_hidden_rows(complete[None], "", complete[None, None])
        except RuntimeError:  # The model's own code cannot be batched. The fits still use the span.
            return False
        return not torch.autograd.grad(rows[0, 0, 0].sin().sum(), complete)[0][1:].any()

    @torch.no_grad()
    def units_under(self, layer: str, heads: slice) -> Tensor:
        """Which units of the hidden rows change when these heads of `layer` drop every edge."""
        complete = (1 - torch.eye(len(self.features))).to(self.features)
        mask = complete.new_ones(self.dropouts[layer][0], *complete.shape)
        whole = self.hidden_rows(complete, {layer: mask})
        mask[heads] = 0
        return (self.hidden_rows(complete, {layer: mask}) != whole).any(0)

    def gradient(self, guess: Guess) -> Params:
        """The mean over the client's steps. Differentiable by the guess if autograd is on."""
        steps, differentiable = self._steps, torch.is_grad_enabled()
        if steps is None:
            return self._loss_gradient(guess, None, differentiable)
        taken: list[Params] = []
        pull = proximal(steps.proximal_mu, self.weights)

        def rule(weights: Params, _: float) -> Params:
            taken.append(self._loss_gradient(guess, weights, differentiable))
            return pull(weights, taken[-1]) if steps.proximal_mu else taken[-1]

        with torch.enable_grad():
            meta.adapt(rule, self.weights, steps.coefficients, steps.optimizer)
        mean = torch.tensor(steps.coefficients).to(guess.targets)
        return {n: torch.stack([each[n] for each in taken], -1) @ mean for n in self.weights}

    def cost(self, guess: Guess) -> float:
        """The nominal seconds of one step of a fit, from what autograd has to keep."""
        sizes: list[int] = []

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel())
            return tensor.detach()

        adjacency = guess.adjacency.clone().requires_grad_()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda t: t):
            self.outputs(Guess(adjacency, guess.targets))
        one_step = 2e-3 + 7e-5 * len(sizes) + 2e-8 * sum(sizes)
        return one_step * (len(self._steps.coefficients) if self._steps else 1)

    def _keep(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.hidden = args[0]
        if self._early:
            raise _ReachedError

    @torch.enable_grad()
    def _loss_gradient(self, guess: Guess, weights: Params | None, differentiable: bool) -> Params:
        outputs, weights = self.outputs(guess, weights), weights or self.weights
        grads = torch.autograd.grad(
            outputs,
            list(weights.values()),
            self._errors(outputs, guess.targets / guess.targets.sum().clamp(min=1e-6)),
            create_graph=differentiable,
            materialize_grads=True,
        )
        return dict(zip(weights, grads, strict=True))

    def _errors(self, outputs: Tensor, label_weights: Tensor) -> Tensor:
        """The loss's derivative by the outputs, which is linear in the labels."""
        if self._loss_fn is F.cross_entropy:
            return outputs.softmax(1) * label_weights.sum(1, keepdim=True) - label_weights
        errors = torch.zeros_like(outputs)
        for label, column in enumerate(label_weights.T):
            loss = self._loss_fn(outputs, torch.full_like(column, label, dtype=torch.long))
            (grad,) = torch.autograd.grad(loss, outputs, create_graph=True)
            errors = errors + len(outputs) * column[:, None] * grad
        return errors


class Projected(nn.Module):
    """A linear layer whose input is known, with both expressed in a basis of that input's rows."""

    def __init__(self, layer: nn.Module, inputs: Tensor, wiring: Wiring) -> None:
        super().__init__()
        _, values, rows = torch.linalg.svd(inputs.double(), full_matrices=False)
        self.basis = rows[values > 1e-6 * values[0]].T.to(inputs)
        self.coordinates = inputs @ self.basis
        self.weight = nn.Parameter(layer.get_parameter("weight").detach() @ self.basis)
        self.register_parameter("bias", parameters_of(layer)["bias"])
        self._wiring = wiring

    def forward(self, _: Tensor) -> Tensor:
        mixing = self._wiring.mixing
        inputs = self.coordinates if mixing is None else mixing @ self.coordinates
        return F.linear(inputs, self.weight, parameters_of(self)["bias"])
