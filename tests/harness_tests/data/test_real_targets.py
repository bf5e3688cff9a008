import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torch_geometric.data import Data

from harness import FederationConfig, InputError

SOURCES = {
    "table": lambda y: (np.sin(np.arange(40.0)).reshape(20, 2), y),
    "images": lambda y: TensorDataset(torch.rand(20, 1, 8, 8), torch.from_numpy(y)),
    "graphs": lambda y: [
        Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2, y=one) for one in y.tolist()
    ],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_targets_that_single_precision_would_blur_are_refused(kind, tmp_path):
    def load(targets):
        config = FederationConfig(dataset=SOURCES[kind](targets), task="regression")
        return config.dataset.load_for(tmp_path, config.task)

    steps = np.arange(20.0)
    with pytest.raises(InputError, match="Subtract a constant"):
        load(1.7e9 + 10 * steps)
    for harmless in (1.7e9 + 1e5 * steps, 0.1 + 0 * steps):
        assert load(harmless).row_labels.dtype == torch.float32
