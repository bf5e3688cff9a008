"""Any client of a federation: a call in, an answer out, and nothing kept between two."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from meta import Params

from ..algorithms.algorithm import ClientContext, ClientResult
from ..channel.messages import Broadcast, encode, joined
from ..channel.parts import check_shapes
from ..channel.payload import from_bytes, to_bytes
from ..core.errors import InputError
from ..core.kernels import repeatable_kernels
from ..core.randomness import borrowed_torch_generator, derive_seed, torch_stream
from ..core.sharing import is_shared
from ..core.storage import under_prefix, with_prefix
from ..core.trees import pack, unpack
from ..modalities.examples import Examples
from ..models.state import load_tensors_into, named_tensors, same_values
from ..tasks.evaluation import evaluate
from ..training.local import Correction, LocalTraining
from ..training.optimizers import build_optimizer
from .calls import Answer, Call
from .federation import Federation
from .reuse import Attributes

_ADAPTATION_RATE = 0.05
_LOCAL = "statistics"
"""The part of a client's state that holds its local tensors, weights among them."""


class Client:
    """Plays any client of a federation, one call at a time, on one model."""

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        self._config = federation.config
        self._model = federation.new_model()
        self._tensors = named_tensors(self._model)
        self._fresh = {
            name: tensor.clone()
            for name, tensor in self._tensors.items()
            if name not in federation.shared and not is_shared(tensor)  # A base stays as it is.
        }
        buffers = dict(self._model.named_buffers())
        self._constant_buffers = [n for n in buffers if n not in federation.roles.statistics]
        self._attributes = Attributes(self._model)

    @repeatable_kernels()
    def __call__(self, call: Call) -> Answer:
        try:
            work = {"train": self._train, "score": self._score, "personalise": self._adapt}
            return work[call.kind](call, _state_of(call))
        except Exception as error:
            return _failed(error)

    def side_message(self, call: Call, examples: Examples, seed: int) -> Answer:
        """Its answer to a call to train, had it drawn `examples` in a run with this `seed`."""
        try:
            return self._train_on(examples, call, _state_of(call), seed)
        except Exception as error:
            return _failed(error)

    def send(
        self,
        call: Call,
        result: ClientResult,
        examples: int,
        kept: Params | None = None,
        seed: int | None = None,
    ) -> Answer:
        """The answer of a client whose round came to `result`, and who keeps `kept` besides."""
        seed = self._config.seed if seed is None else seed
        try:
            update = result.update
            if call.client in self.federation.byzantine and self._config.byzantine:
                update = self._config.byzantine.corrupt_update(update)
            files, residual = encode(
                call.broadcast,
                self.federation.channel,
                {n: t.detach().cpu() for n, t in joined(update, result.extras).items()},
                self._tensors,
                seed=derive_seed(seed, "channel", call.round, call.client),
                residual=under_prefix("residual", _state_of(call)) or None,
            )
        except Exception as error:
            return _failed(error)
        state = with_prefix("algorithm", result.state) | with_prefix("residual", residual or {})
        state |= kept or {}
        # A state that has become empty must still replace the last one.
        stored = to_bytes(state) if state or call.state else None
        metrics = {name: float(value) for name, value in result.metrics.items()}
        return Answer(files, examples, stored, metrics)

    def _train(self, call: Call, state: Params) -> Answer:
        examples = self.federation.draw(call.client, call.round)
        return self._train_on(examples, call, state, self._config.seed)

    def _train_on(self, examples: Examples, call: Call, state: Params, seed: int) -> Answer:
        federation, config, when = self.federation, self._config, (call.round, call.client)
        training = federation.training_in(call.round)
        generator = torch_stream(seed, "training", *when)
        kept = under_prefix("optimizer", state)
        losses: list[float] = []

        def train(weights: Params, examples: Examples, correction: Correction | None) -> Params:
            load_tensors_into(self._tensors, weights)
            optimizer = build_optimizer(self._model, training.optimizer)
            if kept:
                optimizer.load_state_dict(unpack(kept))
                for group in optimizer.param_groups:
                    group["lr"] = training.optimizer.learning_rate
            loss = training.run(
                self._model,
                examples,
                loss_fn=federation.task.loss_fn,
                optimizer=optimizer,
                secret=generator,
                defences=config.defences,
                correction=correction,
            )
            losses.append(loss)
            if config.keep_optimizer_state:
                kept.update(pack(optimizer.state_dict()))
            return {name: start - self._tensors[name] for name, start in weights.items()}

        context = ClientContext(call.client, call.round, generator, training, train)
        broadcast, own = self._on_device(call.broadcast), under_prefix("algorithm", state)
        own = {name: tensor.to(federation.device) for name, tensor in own.items()}
        personal = self._train_personal(call, state, examples)
        with self._playing(call, state, derive_seed(seed, "dropout", *when)):
            result = federation.algorithm.client_update(broadcast, own, examples, context)
        self._check(result, broadcast)
        local = with_prefix(_LOCAL, {name: self._tensors[name] for name in federation.local})
        local |= with_prefix("personal", personal)
        if losses:
            result = replace(result, metrics={"train_loss": losses[0], **result.metrics})
        return self.send(call, result, len(examples), with_prefix("optimizer", kept) | local, seed)

    def _score(self, call: Call, state: Params) -> Answer:
        federation = self.federation
        with self._playing(call, state, derive_seed(self._config.seed, "score", call.client)):
            load_tensors_into(self._tensors, call.broadcast.weights)
            examples = federation.scored_examples(call.client)
            return Answer(
                metrics=evaluate(self._model, federation.task, examples, federation.device)
            )

    def _train_personal(self, call: Call, state: Params, examples: Examples) -> Params:
        """The tensors of the client's personal model after this round, if it keeps one."""
        federation, when = self.federation, (call.round, call.client)
        if not federation.algorithm.has_personal_model:
            return {}
        with self._playing(call, state, derive_seed(self._config.seed, "personal", *when)):
            personal = call.broadcast.weights | under_prefix("personal", state)
            load_tensors_into(self._tensors, personal)
            federation.algorithm.train_personal(
                self._model,
                self._on_device(call.broadcast),
                examples,
                federation.training_in(call.round),
                federation.task.loss_fn,
            )
        changing = (*federation.roles.trained, *federation.roles.statistics)
        return {name: self._tensors[name].clone() for name in changing}

    def _adapt(self, call: Call, state: Params) -> Answer:
        """Score the global model on this client's held-out examples, before and after adapting."""
        federation, settings = self.federation, self._config.personalisation
        assert settings is not None
        own, held_out = federation.split(call.client)
        usual_rate = getattr(federation.training.rule, "inner_lr", _ADAPTATION_RATE)
        adaptation = LocalTraining(
            optimizer={
                "optimizer": "simple",
                "learning_rate": settings.learning_rate or usual_rate,
            },
            batch_size=None,
            epochs=settings.steps,
        )
        task, device = federation.task, federation.device
        with self._playing(call, state, derive_seed(self._config.seed, "adapt", call.client)):
            load_tensors_into(self._tensors, call.broadcast.weights)
            before = evaluate(self._model, task, held_out, device)
            if personal := under_prefix("personal", state):
                load_tensors_into(self._tensors, personal)
            elif len(own) >= federation.fewest_examples:
                examples = own.subset(slice(settings.examples)).to(device)
                adaptation.run(self._model, examples, loss_fn=task.loss_fn)
            after = evaluate(self._model, task, held_out, device)
        scores = {f"unadapted_{name}": value for name, value in before.items()}
        return Answer(metrics=scores | {f"personal_{name}": value for name, value in after.items()})

    @contextmanager
    def _playing(self, call: Call, state: Params, seed: int) -> Iterator[None]:
        """The model as this client has it, but for the shared weights."""
        own = {n: t for n, t in under_prefix(_LOCAL, state).items() if n in self.federation.local}
        load_tensors_into(self._tensors, self._fresh | call.broadcast.statistics | own)
        with self._attributes, borrowed_torch_generator(seed, self.federation.device):
            yield

    def _on_device(self, broadcast: Broadcast) -> Broadcast:
        device = self.federation.device
        return replace(
            broadcast,
            weights={name: t.to(device) for name, t in broadcast.weights.items()},
            extras={name: t.to(device) for name, t in broadcast.extras.items()},
        )

    @torch.no_grad()
    def _check(self, result: ClientResult, broadcast: Broadcast) -> None:
        if not self.federation.algorithm.only_trains:
            for part, like in (("update", broadcast.weights), ("extras", broadcast.extras)):
                shapes = {name: tensor.shape for name, tensor in getattr(result, part).items()}
                check_shapes(shapes, like, f"The client algorithm's {part}")
        for name in self._constant_buffers:
            if not same_values(self._tensors[name], self._fresh[name]):
                raise InputError(
                    f"Training changed the buffer {name!r}, which a trial on test examples left "
                    "alone, so it was taken for a constant. Write to it in every training step, if "
                    "only with add_(0), and it will travel."
                )


def without_carry_over(state: bytes | None) -> bytes | None:
    """A client's state, less the residual and the optimizer's, which are old gradients."""
    tensors = from_bytes(state)[0] if state else {}
    kept = {n: t for n, t in tensors.items() if not n.startswith(("residual/", "optimizer/"))}
    return to_bytes(kept) if kept else None


def _state_of(call: Call) -> Params:
    return from_bytes(call.state)[0] if call.state else {}


def _failed(error: Exception) -> Answer:
    """A client that fails is left out, and the others go on."""
    return Answer(error=f"{type(error).__name__}: {error}")
