"""`metamonkey demo`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from . import options
from .output import print_report_path, print_table


def demo(
    seconds: Annotated[float, Option(min=0.1, max=3600, help="The time for each attack.")] = 20,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a federation, rebuild photographs and a graph from clients' messages, and run MAML."""
    import harness
    import scenarios

    from ..fewshot.config import MamlConfig
    from ..fewshot.run import meta_train
    from ..reports.attack_table import attack_table
    from ..reports.maml_section import maml_table
    from ..reports.tables import federation_table
    from ..victims.config import VictimsConfig
    from ..victims.observe import observe_victims

    config = harness.FederationConfig(
        dataset="photos",
        model="fedavg-cnn",
        clients=8,
        rounds=10,
        max_examples=16,
        training={"batch_size": 8, "optimizer": {"learning_rate": 0.03}},
        capture={"rounds": [1], "count": 2},
    )
    folder = options.destination(out, "demo")
    run = scenarios.federate(config, folder, overwrite=overwrite, progress=True)
    results = scenarios.audit(run, seconds=seconds, progress=True)
    graphs = VictimsConfig(dataset="generated-graph", examples=12)
    of_graphs = observe_victims(graphs, folder / "graph", overwrite=overwrite)
    graph_results = scenarios.audit(of_graphs, seconds=seconds, progress=True)
    maml = meta_train(
        MamlConfig(iterations=1000), folder / "maml", overwrite=overwrite, progress=True
    )
    for table in (
        federation_table(run.rounds()),
        maml_table(maml),
        replace(attack_table(graph_results), title="A generated graph, rebuilt"),
        replace(attack_table(results), title="Photographs, rebuilt"),
    ):
        print_table(table)
    print_report_path(scenarios.write_report(run))
