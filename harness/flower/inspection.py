"""What a Flower strategy wraps, how many nodes it waits for, and where it is not robust."""

from flwr.serverapp import strategy as flower


def strategy_caveats(strategy: flower.Strategy, replies: int) -> list[str]:
    """Where one of Flower's robust strategies is silently not robust, with so few replies."""
    caveats = []
    for layer in layers_of(strategy) if replies else ():
        if isinstance(layer, flower.FedTrimmedAvg) and 0 < layer.beta * replies < 1:
            caveats.append(
                f"FedTrimmedAvg trims nothing: {layer.beta:g} of {replies} replies is less than "
                "one, so it takes their plain mean. Raise beta, or the clients in a round."
            )
        if isinstance(layer, flower.MultiKrum) and replies < 2 * layer.num_malicious_nodes + 3:
            caveats.append(
                f"Krum had {replies} replies, too few to withstand "
                f"{layer.num_malicious_nodes} malicious clients."
            )
        elif isinstance(layer, flower.MultiKrum) and (
            0 < layer.num_malicious_nodes > replies - layer.num_nodes_to_select
        ):
            caveats.append(
                f"MultiKrum takes {layer.num_nodes_to_select} of {replies} replies, so it cannot "
                f"leave out {layer.num_malicious_nodes} malicious clients."
            )
        if isinstance(layer, flower.Bulyan) and replies < 4 * layer.num_malicious_nodes + 3:
            caveats.append(
                f"Bulyan had {replies} replies, too few to withstand {layer.num_malicious_nodes} "
                "malicious clients, and left the weights as they were."
            )
    return caveats


def layers_of(strategy: flower.Strategy) -> list[flower.Strategy]:
    """The strategy and those that it wraps."""
    layers = [strategy]
    for layer in layers:
        layers += [inner for inner in vars(layer).values() if isinstance(inner, flower.Strategy)]
    return layers


def fewest_nodes(strategy: flower.Strategy) -> int:
    keys = "min_train_nodes", "min_available_nodes"
    return max(getattr(layer, key, 1) for layer in layers_of(strategy) for key in keys)
