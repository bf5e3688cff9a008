"""Search for the rows whose update matches the observed one."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from pydantic import PositiveInt
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.modalities.tables.inputs import TableInput
from harness.models.copying import copy_model
from harness.observation import Observation
from meta import Params

from ..attack import ATTACKS, UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..client_code import is_differentiable, passes_targets_on
from ..distortion import alters_training, stages
from ..ignored import left_for_time, unmodelled_channel, unused_attachments
from ..images.errors import errors_under, heads_of, joined, linear_loss
from ..informed import informed
from ..layers.closed_form import mismatch_of
from ..layers.task_targets import targets_for
from ..replay import BareReplay, Replay, without_randomness
from ..steps import as_one_step, is_linear, replayable, step_count, surrogate_model
from .descent import EXACT, Distance, Guess, descend
from .domain import TableDomain

_RATE, _REFINING_RATE = 0.2, 0.03
_SEARCH_TIME = 0.7
"""The fraction of the budget for the restarts. The rest refines their result."""
_RESTARTS, _MOST_RESTARTS = 3, 12
_REPLAYED_STEPS = 2000
"""Refining replays no more of the client's steps than this, over all its iterations."""
_POOLED_WITHIN = 3.0
"""A restart whose distance is this many times the least is stuck, and is left out."""


@ATTACKS.register("table-matching")
class TableMatching(Attack):
    """Gradient matching for the rows of a table. It is the default where no closed form applies.

    It changes random rows until their update equals the observed one, takes the median of several
    such searches, and refines that. It works with any loss, on a model that can be differentiated
    twice.

    Args:
        iterations: The steps of each search, and the most steps of the refinement.
        restarts: How many searches there are. By default there are 3, or up to 12 if a time budget
            allows. They stop once one fits the update.

    Vero et al., "TabLeak: Tabular Data Leakage in Federated Learning", 2023.
    """

    iterations: PositiveInt = 300
    restarts: PositiveInt | None = None

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        if not isinstance(observation.inputs, TableInput):
            raise InputError("table-matching rebuilds rows, and this model takes none.")
        domain, replayed = TableDomain(observation.inputs), replayable(observation, budget.seconds)
        domain.check_size(observation)
        domain.check_memory(observation, step_count(replayed))
        device = next(observation.model.parameters()).device
        with borrowed_torch_generator(derive_seed(seed, "attack"), device):
            search = _Search(informed(replayed), surrogate_model(observation), domain, budget)
            try:
                search.restart(
                    self.restarts or (_MOST_RESTARTS if budget.seconds else _RESTARTS),
                    self.iterations,
                )
                search.conclude(self.iterations)
                interrupted = False
            except KeyboardInterrupt:
                if not search.ends:
                    raise
                search.conclude(0)
                interrupted = True
            rows, labels, mismatch = search.result()
        ignored = [
            *unused_attachments(observation),
            *unmodelled_channel(observation, is_imitated=True, is_replayed=search.replays_errors),
            *left_for_time(observation, replayed),
        ]
        budget.report(1)
        details = {"restarts": len(search.ends), "interrupted": interrupted, "ignored": ignored}
        return Reconstruction(rows.cpu(), labels.cpu(), "table-matching", mismatch, details=details)


class _Search:
    """The state of one attack. `midway` is the model at the surrogate point.

    Attributes:
        ends: The best of each restart, with errors for targets.
        replays_errors: Whether the restarts run the client's algorithm and the defences within.
    """

    def __init__(
        self, observation: Observation, midway: nn.Module, domain: TableDomain, budget: Budget
    ) -> None:
        self._observation, self._domain, self._budget = observation, domain, budget
        self._model = without_randomness(copy_model(midway))
        self._like = next(self._model.parameters())
        self._scales = _feature_scales(observation, domain).to(self._like)
        distortion = observation.channel.distortion()
        if observation.training is not None:
            distortion = distortion.then(observation.training.rule.distortion())
        self._keeps_scale = is_linear(observation) and not (distortion.scaled or distortion.unknown)
        self._by_angle = Distance(observation.update, ignores_scale=True)
        self._replays_labels, self.replays_errors = self._try_client_code()
        replay = Replay if self.replays_errors else BareReplay
        self._one_step = replay(as_one_step(observation), model=self._model, loss_fn=linear_loss)
        self._is_linear = is_linear(observation)
        self.ends: list[Guess] = []
        self._final: Guess | None = None

    def restart(self, restarts: int, iterations: int) -> None:
        budget, domain = self._budget, self._domain
        deadline = _SEARCH_TIME * (budget.seconds or math.inf)
        for done in range(restarts):
            if done and (budget.elapsed() * (done + 1) / done > deadline or self._is_solved()):
                break
            rows = self._first_rows()
            start = Guess(rows, self._first_errors(rows))
            steps = self._progress(iterations, deadline, done / (restarts + 1), 1 / (restarts + 1))
            self.ends.append(start)
            rates = _RATE * self._scales, _RATE / 4
            for better in descend(start, self._distance_by_errors, domain, steps, *rates):
                self.ends[-1] = better

    def conclude(self, iterations: int) -> None:
        """Pool the restarts, read the targets, and refine the numbers with the categories fixed."""
        if self._final is not None:
            return
        observation, domain = self._observation, self._domain
        pooled = self._pooled()
        rows = domain.projected(pooled.rows)
        targets = self._targets(replace(pooled, rows=rows))
        self._final = Guess(
            rows, torch.full((len(rows),), UNKNOWN_LABEL) if targets is None else targets
        )
        if targets is None:
            self._final = replace(self._final, distance=pooled.distance)
            return
        model = self._model
        if step_count(observation) > 1:
            model = without_randomness(copy_model(observation.model))
        replay = (Replay if self._replays_labels else BareReplay)(observation, model=model)
        distance = Distance(observation.update, ignores_scale=not self._keeps_scale)
        is_free = observation.labels is None and targets.is_floating_point()
        spread = float(targets.std(correction=0)) or float(targets.abs().mean()) if is_free else 0
        iterations = min(iterations, _REPLAYED_STEPS // step_count(observation))
        for better in descend(
            self._final,
            lambda rows, targets: distance(replay(domain.examples(rows, targets))),
            domain,
            self._progress(iterations, self._budget.seconds or math.inf, 0.9, 0.1),
            _REFINING_RATE * self._scales * domain.is_number.to(rows),
            _REFINING_RATE * spread,
        ):
            self._final = better

    def result(self) -> tuple[Tensor, Tensor, float]:
        assert self._final is not None
        rows, labels = self._domain.projected(self._final.rows), self._final.targets
        if not labels.is_floating_point() and (labels == UNKNOWN_LABEL).all():
            return rows, labels, min(self._final.distance, 1.0)
        return rows, labels, mismatch_of(self._observation, rows, labels)

    def _try_client_code(self) -> tuple[bool, bool]:
        """Whether a search can run the client's round on labels, and on errors in their place."""
        seen, model = as_one_step(self._observation), self._model
        if not any(map(alters_training, stages(seen))):
            return True, True
        rows = self._first_rows()
        errors, labels = self._first_errors(rows), seen.labels
        if labels is None:
            labels = targets_for(seen.loss_fn, model(rows), errors, mismatch=1.0)
        if labels is None or not is_differentiable(seen, model, rows, labels.to(rows.device)):
            return False, False
        return True, passes_targets_on(seen, model, rows, labels.to(rows.device), errors.shape[1])

    def _first_rows(self) -> Tensor:
        shape = self._domain.count, self._domain.inputs.num_features
        return self._domain.relaxed(0.1 * self._scales * torch.randn(shape).to(self._like))

    def _progress(self, steps: int, deadline: float, before: float, part: float) -> Iterator[float]:
        """From 0 to 1, by the steps or by the time, whichever runs out first."""
        budget, start = self._budget, self._budget.elapsed()
        for step in range(steps):
            done = max(step / steps, (budget.elapsed() - start) / max(deadline - start, 1e-9))
            if step and done >= 1:
                return
            budget.report(
                budget.elapsed() / budget.seconds if budget.seconds else before + part * done
            )
            yield min(done, 1.0)

    def _is_solved(self) -> bool:
        return self.ends[-1].distance < 1000 * EXACT

    def _sent(self, rows: Tensor, errors: Tensor) -> Params:
        examples = self._domain.examples(rows, errors)
        if self._is_linear:
            return self._one_step(examples)
        # An adaptive optimizer leaves about the gradient's signs, which have no derivative.
        gradient = self._one_step.gradient(examples)
        return self._one_step.channel(
            {
                name: g * (g.square() + 0.1 * g.detach().square().mean() + 1e-30).rsqrt()
                for name, g in gradient.items()
            }
        )

    def _distance_by_errors(self, rows: Tensor, errors: Tensor) -> Tensor:
        return self._by_angle(self._sent(rows, errors))

    @torch.no_grad()
    def _first_errors(self, rows: Tensor) -> Tensor:
        outputs, labels = self._model(rows), self._observation.labels
        if labels is None:
            return 0.1 * torch.randn_like(joined(heads_of(outputs, len(rows))))
        errors = errors_under(self._observation.loss_fn, outputs, labels.to(rows.device))
        return errors / errors.abs().max().clamp(min=1e-30)

    def _pooled(self) -> Guess:
        best = min(self.ends, key=lambda end: end.distance)
        paired = []
        for end in self.ends:
            if end is best or end.distance < _POOLED_WITHIN * best.distance:
                apart = torch.cdist(best.rows / self._scales, end.rows / self._scales)
                paired.append(end.rows[linear_sum_assignment(apart.cpu().numpy())[1]])
        ordered = torch.stack(paired).sort(0).values
        return replace(best, rows=(ordered[len(paired) // 2] + ordered[(len(paired) - 1) // 2]) / 2)

    @torch.no_grad()
    def _targets(self, guess: Guess) -> Tensor | None:
        """Those that give the guess's errors. Granted ones are dealt to the rows that they fit."""
        loss_fn, labels = self._observation.loss_fn, self._observation.labels
        outputs, errors = self._model(guess.rows), guess.targets
        if self._keeps_scale:
            errors = errors * self._by_angle.scale(self._sent(guess.rows, errors))
        if labels is None:
            return targets_for(loss_fn, outputs, errors, min(guess.distance, 1.0))
        kinds, kind_of = labels.to(errors.device).unique(dim=0, return_inverse=True)
        each = (errors_under(loss_fn, outputs, k.expand(len(errors), *k.shape)) for k in kinds)
        fit = torch.stack([(own * errors).sum(1) for own in each], 1)[:, kind_of].nan_to_num()
        return kinds[kind_of][linear_sum_assignment(fit.cpu().numpy(), maximize=True)[1]]


def _feature_scales(observation: Observation, domain: TableDomain) -> Tensor:
    """About how large each feature is, where a first layer shows that it is not standardised."""
    features, update = domain.inputs.num_features, observation.update
    for name, layer in observation.model.named_modules():
        weight, bias = (f"{name}.{part}".lstrip(".") for part in ("weight", "bias"))
        if isinstance(layer, nn.Linear):
            if layer.in_features != features or not {weight, bias} <= update.keys():
                break
            sizes = (update[weight].norm(dim=0) / update[bias].norm()).nan_to_num(1, 1).cpu()
            return (sizes / 3).clamp(min=1).where(domain.is_number, 1)
    return torch.ones(features)
