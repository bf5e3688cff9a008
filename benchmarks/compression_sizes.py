"""Measured payload sizes, errors and times for one update of torchvision's ResNet-18.

python benchmarks/compression_sizes.py

The model is untrained and the images are random. Bytes include the header. The error is the norm of
what was lost over the update's norm. Times are single runs, with serialising and all checks.
"""

import time
from typing import Any

import torch
from torchvision.models import resnet18

from harness import build_compressor
from harness.channel.payload import to_bytes
from meta import Params

CASES: list[tuple[str, dict[str, Any]]] = [
    ("dense", {}),
    ("cast", {"dtype": "bf16"}),
    ("topk", {"ratio": 0.1}),
    ("topk", {"ratio": 0.01}),
    ("topk", {"ratio": 0.01, "per_tensor": True}),
    ("topk", {"ratio": 0.001}),
    ("randk", {"ratio": 0.01}),
    ("quantize", {"bits": 8}),
    ("quantize", {"bits": 4}),
    ("quantize", {"bits": 4, "stochastic": True}),
    ("quantize", {"bits": 2}),
    ("sign", {}),
    ("lowrank", {"rank": 4}),
]


def resnet_update() -> Params:
    """One SGD step of the untrained network on 16 random images."""
    model = resnet18()
    images, labels = torch.randn(16, 3, 64, 64), torch.randint(1000, (16,))
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    return {name: 0.1 * w.grad for name, w in model.named_parameters() if w.grad is not None}


def flat(tensors: Params) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    update = resnet_update()
    truth, raw = flat(update), sum(tensor.nbytes for tensor in update.values())
    print(f"{len(truth):,} parameters, {raw:,} bytes in float32\n")
    print("| Compressor | Bytes | Ratio | Relative error | Send, ms | Receive, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, options in CASES:
        compressor = build_compressor(name, **options)
        start = time.process_time()
        data = to_bytes(compressor.compress(update, torch.Generator().manual_seed(0)))
        sent = time.process_time()
        received = compressor.decompress(data, like=update)
        end = time.process_time()
        error = (flat(received) - truth).norm() / truth.norm()
        label = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
        print(
            f"| `{label}` | {len(data):,} | {raw / len(data):.2f} | {error:.3f} "
            f"| {1000 * (sent - start):.0f} | {1000 * (end - sent):.0f} |"
        )


if __name__ == "__main__":
    main()
