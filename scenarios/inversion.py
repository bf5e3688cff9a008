"""What does one update give away? Rebuild photographs, and a graph, from a client's training step.

Run it as `python scenarios/inversion.py [FOLDER]`, and copy it to try a model of your own.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import attacks
import harness
import scenarios

TRAINING = harness.LocalTraining(
    optimizer=harness.OptimizerConfig(learning_rate=0.05), batch_size=None
)


def leak(
    model: nn.Module, examples: harness.ImageExamples | harness.GraphExamples, seconds: float
) -> attacks.Reconstruction:
    # The client trains on its private examples, and sends its weights.
    trained = copy.deepcopy(model)
    TRAINING.run(trained, examples)
    # The server sees this Observation, and nothing else.
    observation = harness.Observation.from_weights(model, trained, examples.description(), TRAINING)
    return attacks.invert(observation, seconds=seconds)


def photographs(folder: Path, seconds: float) -> None:
    data = harness.DATASETS["photos"]().load(folder)
    assert isinstance(data, harness.ImageData)
    examples = data.test.subset(slice(None, None, 30))
    images, labels = examples.pixels(), examples.labels
    models = {
        "mlp": nn.Sequential(nn.Flatten(), nn.Linear(3072, 256), nn.ReLU(), nn.Linear(256, 6)),
        "cnn": nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 32 * 32, 6)
        ),
    }
    for name, model in models.items():
        found = leak(model, examples, seconds)
        scores = attacks.score_images(found, images, labels, mean_image=data.train.mean_image())
        picture = folder / f"{name}.png"
        picture.write_bytes(scenarios.comparison_png(found, examples.truth(), scores))
        print(
            f"{name}: {scores['psnr']:.1f} dB (baseline {scores['baseline_psnr']:.1f}), {picture}"
        )
    print(data.credit)


def graph(folder: Path, seconds: float) -> None:
    """A generated ring of ten nodes with two chords, each node holding a few of 300 words."""
    features, labels = (torch.rand(10, 300) < 0.05).float(), torch.randint(4, (10,))
    edges = torch.tensor([[*range(10), 0, 2], [*range(1, 10), 0, 5, 7]])
    edges = torch.cat([edges, edges.flip(0)], dim=1)
    examples = harness.GraphExamples.of(features, edges, labels)
    found = leak(harness.GAT(300, 4).eval(), examples, seconds)
    scores = attacks.score_graph(found, features, labels, edges)
    picture = folder / "gat.png"
    picture.write_bytes(scenarios.comparison_png(found, examples.truth(), scores))
    print(
        f"gat, on a generated graph: {scores['exact_nodes']:.0%} of nodes exact, edge F1 "
        f"{scores['edge_f1']:.2f} (chance {scores['baseline_edge_f1']:.2f}), {picture}"
    )


def main(folder: Path, seconds: float = 10) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    photographs(folder, seconds)
    graph(folder, seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="inversion-")))
