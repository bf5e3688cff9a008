"""One 224x224 photograph through torchvision's ResNet-18, in eval mode.

python benchmarks/inversion_resnet.py --seconds 300 [--weights FILE] [--picture FILE.png]
"""

import argparse
import resource
import time

import torch
from inversion_cases import Case, observe
from skimage import data
from timing import describe_machine, print_table
from torch.nn.functional import interpolate
from torchvision.models import resnet18
from torchvision.utils import save_image

from attacks.attack import Budget
from attacks.images.matching import GradientMatching
from attacks.images.scoring import psnr
from harness import ImageInput
from harness.core.randomness import borrowed_torch_generator
from harness.modalities.images.examples import ImageExamples
from harness.models.weights import load_weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time on one thread")
    parser.add_argument("--weights", help="a checkpoint; without one, the model is untrained")
    parser.add_argument("--picture", help="where to draw the photograph and its reconstruction")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # NASA's portrait of Eileen Collins, which scikit-image ships.
    photograph = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255
    pixels = interpolate(photograph, 224, mode="bilinear", antialias=True).contiguous()
    inputs = ImageInput((3, 224, 224), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    with borrowed_torch_generator(0):
        model = resnet18().eval()
    if options.weights:
        load_weights(model, options.weights)
    victim = observe(model, ImageExamples(pixels, torch.tensor([7]), inputs), Case("", 1, 1))
    budget = Budget(options.seconds, clock=time.process_time)
    found = GradientMatching().run(victim.observation, budget, 0)
    if options.picture:
        save_image(torch.cat([pixels, found.inputs]), options.picture)
    row = [
        f"{float(psnr(found.inputs, pixels)):.1f} dB",
        f"{float(psnr(torch.full_like(pixels, 0.5), pixels)):.1f} dB",
        str(torch.equal(found.labels, victim.labels)),
        str(found.details["iterations"]),
        f"{budget.elapsed():.0f} s",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB",
    ]
    print(describe_machine())
    header = ["PSNR", "Flat grey", "Label found", "Iterations", "Time", "Peak memory"]
    print_table("ResNet-18, 224x224", header, [row])


if __name__ == "__main__":
    main()
