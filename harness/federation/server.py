"""The server's work: a round is state in, state out."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch

from meta import Params

from ..aggregation.aggregator import Reply
from ..channel.messages import Broadcast, MeanStatistics, cast_like, decode, for_the_wire
from ..core.errors import InputError, RunError
from ..core.randomness import borrowed_global_generators, derive_seed
from ..core.storage import under_prefix, with_prefix
from ..models.state import load_tensors_into, named_tensors
from ..observation import Observation
from ..observation.received import Received
from .calls import Answer, Call, Exchange
from .capture import observe
from .checkpoint import Checkpoint
from .federation import Federation
from .guarantee import accountant_of
from .measurement import global_scores, mean_metrics, personal_scores
from .reuse import Attributes


class Recorder(Protocol):
    """Where a run's results go. A round is recorded before it is committed, so maybe twice."""

    def record_round(self, row: dict[str, Any]) -> None: ...

    def record_capture(
        self, server_round: int, client: int, observation: Observation, truth: Params
    ) -> None: ...

    def record_model(self, state: Params) -> None: ...


@dataclass
class _Tally:
    """What became of a round's messages."""

    bytes_up: int = 0
    metrics: list[dict[str, float]] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    states: dict[int, bytes] = field(default_factory=dict)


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
        self._accountant = accountant_of(federation)
        self._messages_sent = np.zeros(self._config.clients, dtype=np.int64)
        self._said: set[str] = set()
        if checkpoint.header["round"]:
            self._restore()

    def run(self, exchange: Exchange) -> None:
        self._warn(self._caveats(self.federation.clients_per_round))
        for server_round in range(self._state.round + 1, self._config.rounds + 1):
            self._state = replace(self._state, round=server_round)
            tally = self._train(exchange)
            self._recorder.record_round(self._row(exchange, tally))
            self._commit(tally)
        self._recorder.record_model(self._model.state_dict())

    def _train(self, exchange: Exchange) -> _Tally:
        federation, aggregator, state = self.federation, self.federation.aggregator, self._state
        statistics = self._statistics(shared_only=True)
        with borrowed_global_generators(derive_seed(self._config.seed, "configure", state.round)):
            sent = aggregator.weights_to_send(state, federation.sample(state.round))
        distinct = {id(w): Broadcast(w, state.extras, statistics) for w in sent.values()}
        broadcasts = {client: distinct[id(sent[client])] for client in sorted(sent)}

        tally, total, mean = _Tally(), aggregator.start(state), MeanStatistics(statistics)
        captured = federation.captured(state.round)
        for client, answer in self._ask(exchange, "train", broadcasts, tally):
            self._messages_sent[client] += 1
            tally.bytes_up += sum(map(len, answer.files.values()))
            try:
                if answer.error is not None:
                    raise InputError(answer.error)
                update, extras, changed = decode(
                    broadcasts[client], federation.channel, answer.files
                )
            except InputError as error:
                tally.failures[client] = str(error)
                continue
            total = aggregator.add(total, Reply(client, answer.examples, update, extras))
            mean.add(changed, answer.examples)
            tally.metrics.append(answer.metrics)
            if answer.state is not None:
                tally.states[client] = answer.state
            if client in captured:
                self._capture(client, answer, broadcasts[client], statistics | changed)

        if not tally.metrics:
            first = "".join(f" Client {c}: {why}" for c, why in list(tally.failures.items())[:1])
            raise RunError(f"Round {state.round} had no good reply to aggregate.{first}")
        with borrowed_global_generators(derive_seed(self._config.seed, "aggregate", state.round)):
            new = aggregator.finish(total, state)
        load_tensors_into(self._tensors, new.weights | mean.result())
        self._adopt(cast_like(new.extras, state.extras), new.memory)
        if not all(tensor.isfinite().all() for tensor in self._state.weights.values()):
            raise RunError(f"The global weights are not finite after round {state.round}.")
        return tally

    def _ask(
        self, exchange: Exchange, kind: Any, broadcasts: dict[int, Broadcast], tally: _Tally
    ) -> Iterator[tuple[int, Answer]]:
        calls = (
            Call(
                kind,
                client,
                self._state.round,
                broadcast,
                tally.states.get(client) or self._checkpoint.client_state(client),
            )
            for client, broadcast in broadcasts.items()
        )
        return zip(broadcasts, exchange(calls), strict=True)

    def _capture(
        self, client: int, answer: Answer, broadcast: Broadcast, statistics: Params
    ) -> None:
        federation, when = self.federation, (self._state.round, client)
        received = Received(
            *when,
            answer.examples,
            answer.files["update"],
            statistics,
            broadcast,
            federation.channel,
        )
        self._recorder.record_capture(*when, *observe(federation, received))

    def _row(self, exchange: Exchange, tally: _Tally) -> dict[str, Any]:
        federation, config, server_round = self.federation, self._config, self._state.round

        def due(every: int | None) -> bool:
            return server_round == config.rounds or bool(every and server_round % every == 0)

        row: dict[str, Any] = {"round": server_round, "accuracy": None, "loss": None}
        if federation.metrics != ["accuracy"]:
            row |= {"metrics": federation.metrics, **dict.fromkeys(federation.metrics)}
        personal = config.personalisation is not None and due(config.personalisation.every)
        if personal or due(config.evaluate_every):
            load_tensors_into(self._tensors, self._unestimated)
            with self._attributes:
                row |= global_scores(federation, self._model, server_round)
        if personal:
            broadcast = Broadcast(self._state.weights, self._state.extras, self._statistics())
            broadcasts = dict.fromkeys(federation.measured_clients(), broadcast)
            row |= personal_scores(self._ask(exchange, "personalise", broadcasts, tally))
        if self._withholds_statistics():
            load_tensors_into(self._tensors, self._unestimated)
        reported = mean_metrics(tally.metrics)
        row["train_loss"] = reported.pop("train_loss", None)
        if reported:
            row["client_metrics"] = reported
        if caveats := self._caveats(len(tally.metrics)):
            row["caveats"] = self._warn(caveats)
        return row | {
            "bytes_up": tally.bytes_up,
            **self._accountant.spent(self._messages_sent),
            "clients": len(tally.metrics),
            "failures": {str(client): why for client, why in tally.failures.items()},
        }

    def _withholds_statistics(self) -> bool:
        """Estimated on a test set that holds clients' data, they would escape the epsilon."""
        federation = self.federation
        is_estimated = not federation.shared.issuperset(federation.roles.statistics)
        is_covered = self._accountant.guarantee is not None
        return is_estimated and is_covered and not federation.data.test_is_public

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

    def _commit(self, tally: _Tally) -> None:
        state = self._state
        remembered, unsaved = self.federation.aggregator.save_memory(state.memory)
        tensors = with_prefix("weights", self._tensors) | with_prefix("strategy", remembered)
        tensors |= with_prefix("extras", state.extras)
        tensors["messages_sent"] = torch.from_numpy(self._messages_sent)
        self._checkpoint.commit(tensors, {"round": state.round, "unsaved": unsaved}, tally.states)

    def _restore(self) -> None:
        tensors, aggregator = self._checkpoint.tensors, self.federation.aggregator
        stored = under_prefix("weights", tensors)
        load_tensors_into(self._tensors, {name: stored[name] for name in self._tensors})
        memory = aggregator.load_memory(self._state.memory, under_prefix("strategy", tensors))
        self._state = replace(self._state, round=self._checkpoint.header["round"])
        extras = under_prefix("extras", tensors)
        self._adopt({name: extras[name] for name in self._state.extras}, memory)
        self._messages_sent = tensors["messages_sent"].numpy()
