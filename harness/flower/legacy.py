"""`ChannelStrategy` for the legacy API, whose strategies take lists of arrays with no names."""

import logging
from typing import Any

from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.common import ndarrays_to_parameters as to_parameters
from flwr.common import parameters_to_ndarrays as to_arrays
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from .internals import fitins_to_recorddict, fitres_to_recorddict, recorddict_to_fitres
from .server_end import ServerEnd

_log = logging.getLogger("flwr")


class LegacyChannelStrategy(ServerEnd, Strategy):
    """The strategy gets every array, statistics too, since it may keep a whole list of its own."""

    strategy: Strategy

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._dtypes = [array.dtype for array in to_arrays(parameters)]
        orders = self.strategy.configure_fit(server_round, parameters, client_manager)
        self._note_sent({node.node_id: fitins_to_recorddict(ins, True) for node, ins in orders})
        return orders

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        nodes = {node.node_id: node for node, _ in results}
        replies = {node.node_id: fitres_to_recorddict(result, True) for node, result in results}
        reasons = {f[0].node_id: f[1].status.message for f in failures if isinstance(f, tuple)}
        # The legacy server does not say which node an exception is from.
        raised = " ".join(sorted({str(f) for f in failures if isinstance(f, BaseException)}))
        reasons |= dict.fromkeys(self._sent.keys() - replies.keys() - reasons.keys(), raised)
        accepted = self._open_all(server_round, replies, reasons)
        for reason in dict.fromkeys(self.rejected.values()):
            _log.warning("A reply of round %d is left out: %s", server_round, reason)

        results = [(nodes[node], recorddict_to_fitres(replies[node], False)) for node in accepted]
        refused = [ValueError(self.rejected[node]) for node in replies if node not in accepted]
        parameters, metrics = self.strategy.aggregate_fit(
            server_round, results, [*failures, *refused]
        )
        if parameters is None:
            return None, metrics
        arrays = to_arrays(parameters)
        for at, dtype in enumerate(self._dtypes[: len(arrays)]):
            if dtype.kind == "f":  # Back from the float64 of the replies.
                arrays[at] = arrays[at].astype(dtype)
        return to_parameters(arrays), metrics

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.strategy.initialize_parameters(client_manager)

    def configure_evaluate(self, *arguments: Any, **named: Any) -> Any:
        return self.strategy.configure_evaluate(*arguments, **named)

    def aggregate_evaluate(self, *arguments: Any, **named: Any) -> Any:
        return self.strategy.aggregate_evaluate(*arguments, **named)

    def evaluate(self, *arguments: Any, **named: Any) -> Any:
        return self.strategy.evaluate(*arguments, **named)
