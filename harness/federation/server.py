"""The server's work: a round is state in, state out."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from meta import Params

from ..channel.messages import Broadcast, cast_like, for_the_wire
from ..core.errors import RunError
from ..core.storage import under_prefix, with_prefix
from ..models.state import load_tensors_into, named_tensors
from ..observation import Observation
from .calls import Answer, Call, Exchange
from .capturer import Capturer
from .checkpoint import Checkpoint
from .federation import Federation
from .measurement import global_scores, mean_metrics, personal_scores, spread_of_scores
from .reuse import Attributes
from .round import Outcome, play_round


class Recorder(Protocol):
    """Where a run's results go. A round is recorded before it is committed, so maybe twice."""

    def record_round(self, row: dict[str, Any]) -> None: ...

    def record_capture(self, name: str, observation: Observation, truth: Params) -> None: ...

    def wants_to_stop(self, row: dict[str, Any]) -> bool:
        """Asked once the round is committed."""

    def record_model(self, model: nn.Module) -> None: ...


class Server:
    """Runs the rounds that a checkpoint has not reached, with clients on any engine."""

    def __init__(self, federation: Federation, checkpoint: Checkpoint, recorder: Recorder) -> None:
        self.federation = federation
        self._config = federation.config
        self._checkpoint = checkpoint
        self._recorder = recorder
        self._model = federation.new_model()
        self._attributes = Attributes(self._model)
        roles, tensors = federation.roles, named_tensors(self._model)
        self._tensors = {name: tensors[name] for name in (*roles.trained, *roles.statistics)}
        self._unestimated = {name: tensors[name].clone() for name in federation.local}
        self._state = federation.initial_server_state()
        self._messages_sent = np.zeros(self._config.clients, dtype=np.int64)
        self._said: set[str] = set()
        if checkpoint.header["round"]:
            self._restore()

    @property
    def rounds_done(self) -> int:
        return self._state.round

    def run(self, exchange: Exchange) -> None:
        self._warn(self._caveats(self.federation.participation.per_round))
        for server_round in range(self._state.round + 1, self._config.rounds + 1):
            training = self.federation.training_in(server_round)
            self._state = replace(self._state, round=server_round, training=training)
            outcome = self._train(exchange)
            row = self._scores(exchange) | self._facts(outcome)
            self._recorder.record_round(row)
            self._commit()
            if self._recorder.wants_to_stop(row):
                break
        self._recorder.record_model(self._model)

    def _train(self, exchange: Exchange) -> Outcome:
        state = self._state
        capturer = Capturer(self.federation, state.round, self._recorder.record_capture)
        outcome = play_round(
            self.federation,
            state,
            self._statistics(shared_only=True),
            partial(self._ask, exchange, "train"),
            lambda client, kept: self._checkpoint.stage(client, state.round, kept),
            lambda received: capturer.add(received, self._checkpoint.client_state(received.client)),
        )
        capturer.finish()
        self._messages_sent[outcome.senders] += 1
        load_tensors_into(self._tensors, outcome.state.weights | outcome.statistics)
        self._adopt(cast_like(outcome.state.extras, state.extras), outcome.state.memory)
        if not all(tensor.isfinite().all() for tensor in self._state.weights.values()):
            raise RunError(f"The global weights are not finite after round {state.round}.")
        return outcome

    def _ask(
        self, exchange: Exchange, kind: Any, broadcasts: dict[int, Broadcast]
    ) -> Iterator[tuple[int, Answer]]:
        calls = (
            Call(kind, client, self._state.round, broadcast, self._checkpoint.client_state(client))
            for client, broadcast in broadcasts.items()
        )
        return zip(broadcasts, exchange(calls), strict=True)

    def _scores(self, exchange: Exchange) -> dict[str, Any]:
        """Those that are due in this round. The last has them all."""
        federation, config, server_round = self.federation, self._config, self._state.round

        def due(every: int | None) -> bool:
            return server_round == config.rounds or bool(every and server_round % every == 0)

        def answers(kind: str, clients: list[int]) -> dict[int, Answer]:
            broadcast = Broadcast(self._state.weights, self._state.extras, self._statistics())
            return dict(self._ask(exchange, kind, dict.fromkeys(clients, broadcast)))

        row: dict[str, Any] = {"round": server_round, "accuracy": None, "loss": None}
        if federation.metrics != ["accuracy"]:
            row |= {"metrics": federation.metrics, **dict.fromkeys(federation.metrics)}
        personal = config.personalisation is not None and due(config.personalisation.every)
        if personal or due(config.evaluate_every):
            load_tensors_into(self._tensors, self._unestimated)
            with self._attributes:
                row |= global_scores(federation, self._model, server_round)
        each_client = {}
        if personal:
            each_client["personal_"] = answers("personalise", federation.measured_clients())
            row |= personal_scores(each_client["personal_"])
        if due(None):
            each_client[""] = answers("score", federation.active.tolist())
            row |= spread_of_scores(federation, each_client)
        if self._withholds_statistics():
            load_tensors_into(self._tensors, self._unestimated)
        return row

    def _facts(self, outcome: Outcome) -> dict[str, Any]:
        federation, server_round = self.federation, self._state.round
        reported = mean_metrics(outcome.metrics)
        row: dict[str, Any] = {
            "train_loss": reported.pop("train_loss", None),
            "bytes_up": outcome.bytes_up,
            "bytes_down": outcome.bytes_down,
            **federation.guarantees.spent(self._messages_sent, server_round),
            **federation.aggregator.facts(self._state),
            "clients": len(outcome.metrics),
            "failures": {str(client): why for client, why in outcome.failures.items()},
        }
        if self._config.client_dropout:
            sampled = federation.participation.sampled(server_round)
            row["dropped"] = len(sampled) - len(federation.participation.present(server_round))
        occasional = {
            "skipped": outcome.is_skipped,
            "client_metrics": reported,
            "caveats": self._warn(self._caveats(len(outcome.metrics))),
        }
        return row | {key: value for key, value in occasional.items() if value}

    def _withholds_statistics(self) -> bool:
        """Estimated on a test set that holds clients' data, they would escape the epsilon."""
        federation = self.federation
        is_estimated = not federation.shared.issuperset(federation.roles.statistics)
        return is_estimated and federation.guarantees.hold and not federation.data.test_is_public

    def _caveats(self, replies: int) -> list[str]:
        caveats = self.federation.caveats + self.federation.aggregator.caveats(replies)
        if self._withholds_statistics():
            caveats.append(
                "The saved model has its initial running statistics, since there are no public "
                "inputs to estimate them on. Estimate your own before you use it."
            )
        return caveats

    def _warn(self, caveats: list[str]) -> list[str]:
        for caveat in caveats:
            if caveat not in self._said:
                warnings.warn(caveat, stacklevel=1)
        self._said.update(caveats)
        return caveats

    def _statistics(self, shared_only: bool = False) -> Params:
        shared, names = self.federation.shared, self.federation.roles.statistics
        return for_the_wire({n: self._tensors[n] for n in names if n in shared or not shared_only})

    def _adopt(self, extras: Params, memory: Any) -> None:
        """Take the weights from the model, which has rounded them to its own dtypes."""
        weights = for_the_wire({name: self._tensors[name] for name in self._state.weights})
        self._state = replace(self._state, weights=weights, extras=extras, memory=memory)

    def _commit(self) -> None:
        state = self._state
        remembered, unsaved = self.federation.aggregator.save_memory(state.memory)
        tensors = with_prefix("weights", self._tensors) | with_prefix("strategy", remembered)
        tensors |= with_prefix("extras", state.extras)
        tensors["messages_sent"] = torch.from_numpy(self._messages_sent)
        self._checkpoint.commit(tensors, {"round": state.round, "unsaved": unsaved})

    def _restore(self) -> None:
        tensors, aggregator = self._checkpoint.tensors, self.federation.aggregator
        stored = under_prefix("weights", tensors)
        load_tensors_into(self._tensors, {name: stored[name] for name in self._tensors})
        memory = aggregator.load_memory(self._state.memory, under_prefix("strategy", tensors))
        self._state = replace(self._state, round=self._checkpoint.header["round"])
        extras = under_prefix("extras", tensors)
        self._adopt({name: extras[name] for name in self._state.extras}, memory)
        self._messages_sent = tensors["messages_sent"].numpy()
