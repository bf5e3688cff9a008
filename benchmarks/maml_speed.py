"""Time one second-order meta-step beside higher, torchopt and a hand-written vmap loop.

Run it as `python benchmarks/maml_speed.py`, with the `bench` extra. It prints Markdown tables.

Contenders take turns in one process, so compare within a row. Without `--cpu-time` it measures wall
time on all threads. With `--device cuda` it waits for the GPU before each reading of the clock. It
stops if higher or torchopt disagrees with our meta-gradient in float64.

The MLP is 1-40-40-1, with 10 support and 10 query points. As an `nn.Sequential`, its few plain SGD
steps are kept as low-rank factors, with no copy of the weights for each task. Conv-4 is 64 wide, on
5-way 1-shot tasks of 28x28 images with 5 queries for each class. Its tasks run as the groups of one
convolution. Memory is the most that live tensors hold at once.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from maml_memory import peak_bytes
from maml_peers import higher_step, torchopt_step, vmap_step
from maml_workloads import OwnMLP, Workload, cifar_cnn, conv4, sinusoids
from timing import describe_machine, median_seconds, print_table
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

import meta

Calls = dict[str, Callable[[], object]]
Timer = Callable[[Calls], dict[str, float]]

PEERS = ("higher", "torchopt", "vmap")
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "Sinusoid MLP, 25 tasks, 1 step": sinusoids,
    "The same with its own `forward`": partial(sinusoids, OwnMLP),
    "Conv-4, stride 2, 32 tasks, 1 step": partial(conv4, 32, 1, False),
    "Conv-4, max pooling, 8 tasks, 3 steps": partial(conv4, 8, 3, True),
}


def meta_steps(work: Workload, compile: bool = False) -> Calls:
    return {
        "meta": partial(work.maml(compile).backward, work.support, work.query),
        "higher": partial(higher_step, work),
        "torchopt": partial(torchopt_step, work),
        "vmap": partial(vmap_step, work),
    }


def gradient_gaps(work: Workload, calls: Calls) -> dict[str, float]:
    """The relative distance from the meta-gradient of `meta` to that of each peer."""

    def gradient(name: str) -> Tensor:
        work.model.zero_grad()
        calls[name]()
        return parameters_to_vector(p.grad.contiguous() for p in work.model.parameters())

    ours = gradient("meta")
    return {name: ((gradient(name) - ours).norm() / ours.norm()).item() for name in PEERS}


def with_float64(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device


def report_speed(timer: Timer, device: torch.device, compile: bool) -> None:
    speeds, agreements, note = [], [], ""

    def record(title: str, calls: Calls, gaps: dict[str, float], tolerance: float) -> None:
        # The vmap loop's gap is printed but not enforced: the looping peers are the reference.
        if not (gaps["higher"] < tolerance and gaps["torchopt"] < tolerance):
            raise SystemExit(f"{title}: the meta-gradients differ, by {gaps}.")
        times = timer(calls)
        cells = [f"{times[n] * 1e3:.{2 if times[n] < 0.1 else 0}f}" for n in (*PEERS, "meta")]
        ratios = [f"{times[name] / times['meta']:.2f}x" for name in ("vmap", "higher")]
        speeds.append([title, *cells, *ratios])
        agreements.append([title, *(f"{gap:.0e}" for gap in gaps.values())])

    for title, build in WORKLOADS.items():
        # In float32, rounding flips a few ReLUs and pooling choices, which would hide a real fault.
        exact = build(dtype=torch.float64).first_tasks(2).to(with_float64(device))
        gaps = gradient_gaps(exact, meta_steps(exact))
        record(title, meta_steps(build().to(device)), gaps, 1e-9)
    if compile:
        work, start = sinusoids().to(device), time.perf_counter()
        calls = meta_steps(work, compile=True)
        with warnings.catch_warnings():  # Else an eager step could be reported as compiled.
            warnings.filterwarnings("error", "compile=True falls back")
            calls["meta"]()
        note = f"\nCompiling took {time.perf_counter() - start:.0f} s."
        record("Sinusoid MLP, `compile=True`", calls, gradient_gaps(work, calls), 1e-4)
    header = ["Work", *PEERS, "meta", "Speed over vmap", "Over higher"]
    print_table("One second-order meta-step (ms)", header, speeds)
    print(note)
    print_table("Relative distance from the meta-gradient of meta", ["Work", *PEERS], agreements)


def report_call_overhead(timer: Timer, device: torch.device) -> None:
    rows = []
    for title, work in {
        "Sinusoid MLP": sinusoids(),
        "The same with its own `forward`": sinusoids(OwnMLP),
        "Conv-4, stride 2": conv4(1, 1, False),
    }.items():
        model, inputs = work.model.to(device), work.support[0][0].to(device)
        params = {name: p.clone() for name, p in model.named_parameters()}
        times = timer(
            {
                "plain": partial(model, inputs),
                "torch": partial(functional_call, model, params, inputs),
                "meta": partial(meta.functional_forward, model, params, inputs),
            }
        )
        cells = [f"{seconds * 1e6:.0f}" for seconds in times.values()]
        rows.append([title, *cells, f"{times['meta'] / times['torch']:.2f}x"])
    header = ["Model", "Plain call", "`functional_call`", "`functional_forward`", "Ratio"]
    print_table("One forward call (µs)", header, rows)


def inversion_step(forward: Callable, model: nn.Module, images: Tensor, steps: int) -> None:
    """Differentiate a few SGD steps by their images."""
    params, labels = dict(model.named_parameters()), torch.arange(len(images), device=images.device)
    for _ in range(steps):
        loss = F.cross_entropy(forward(model, params, images), labels)
        grads = torch.autograd.grad(loss, list(params.values()), create_graph=True)
        params = {name: p - 0.1 * g for (name, p), g in zip(params.items(), grads, strict=True)}
    torch.autograd.grad(sum(p.square().sum() for p in params.values()), images)


def report_inversion(timer: Timer, device: torch.device) -> None:
    rows, model = [], cifar_cnn().to(device)
    for count, steps in ((1, 1), (8, 1), (8, 3)):
        images = torch.rand(count, 3, 32, 32).to(device).requires_grad_()
        forwards = {"torch": functional_call, "meta": meta.functional_forward}
        times = timer(
            {n: partial(inversion_step, f, model, images, steps) for n, f in forwards.items()}
        )
        cells = [f"{seconds * 1e3:.1f}" for seconds in times.values()]
        rows.append([str(count), str(steps), *cells, f"{times['meta'] / times['torch']:.2f}x"])
    header = ["Images", "Steps", "`functional_call`", "`functional_forward`", "Ratio"]
    print_table("A CNN's update, differentiated by its images (ms)", header, rows)


def report_memory(device: torch.device) -> None:
    algorithms: dict[str, Callable[..., meta.MetaLearner]] = {
        "MAML": meta.MAML,
        "First-order MAML": partial(meta.MAML, first_order=True),
        "Reptile": meta.Reptile,
        "Implicit MAML": meta.ImplicitMAML,
    }
    work, counts, rows = conv4(4, 1, False).to(device), (1, 4, 16), []
    for title, algorithm in algorithms.items():
        learners = (
            algorithm(work.model, work.loss_fn, lr=0.1, steps=n, chunk_size=4) for n in counts
        )
        peaks = [peak_bytes(partial(each.backward, work.support, work.query)) for each in learners]
        rows.append([title, *(f"{peak / 2**20:.0f}" for peak in peaks)])
    peaks = [peak_bytes(partial(vmap_step, replace(work, steps=n))) for n in counts]
    rows.append(["Hand-written vmap", *(f"{peak / 2**20:.0f}" for peak in peaks)])
    header = ["Inner steps", *map(str, counts)]
    print_table("Peak tensor memory, Conv-4 with stride 2, 4 tasks at once (MiB)", header, rows)


def synchronized_time(device: torch.device) -> float:
    """The time once the device has finished all that was asked of it."""
    if device.type != "cpu":
        try:
            torch.accelerator.synchronize(device)
        except RuntimeError:  # Not every back end can. A copy to the CPU waits its turn on all.
            torch.ones(1, device=device).item()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cuda or mps")
    parser.add_argument("--rounds", type=int, default=9, help="timed turns of each contender")
    parser.add_argument("--no-compile", action="store_true", help="leave out compile=True")
    parser.add_argument("--cpu-time", action="store_true", help="one thread, timed by its CPU time")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    device = options.device
    if options.cpu_time and device.type != "cpu":
        parser.error("--cpu-time would leave out the device's time")
    if options.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else partial(synchronized_time, device)
    timer = partial(median_seconds, rounds=options.rounds, clock=clock)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    kind = "CPU" if options.cpu_time else "wall"
    print(f"{describe_machine()}, on {name}. Medians of {options.rounds} turns, in {kind} time.")
    report_speed(timer, device, not options.no_compile)
    report_call_overhead(timer, device)
    report_inversion(timer, device)
    report_memory(device)


if __name__ == "__main__":
    main()
