"""How many tasks run at once: by default, on an accelerator, and when memory runs out."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from meta_tests.test_algorithms import ALGORITHMS, algorithms
from meta_tests.test_maml_support import conv_net, gradients, image_tasks, mlp
from torch import nn
from torch.testing import assert_close

import meta
from meta.algorithms import chunking


class Limited(meta.MAML):
    """Notes the size of each chunk, and runs out of memory above `fits` tasks."""

    fits, error = 1000, torch.OutOfMemoryError("CUDA")

    def sizes(self, tasks):
        self.seen = []
        self.backward(tasks, tasks)
        return self.seen

    def _outcome(self, task):
        self.seen.append(len(task.chunk.positions))
        if self.seen[-1] > self.fits:
            raise self.error
        return super()._outcome(task)


def eight_tasks():
    return torch.randn(8, 3, 2).double(), torch.randn(8, 3, 1).double()


@pytest.mark.parametrize("error", [Limited.error, RuntimeError("MPS backend out of memory")])
def test_running_out_of_memory_halves_the_chunks_for_a_while(error, monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNKS_BEFORE_RETRY", 8)
    learner, plain = (kind(mlp(), F.mse_loss, lr=0.1, steps=1) for kind in (Limited, meta.MAML))
    learner.fits, learner.error, tasks = 3, error, eight_tasks()
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert learner.sizes(tasks) == [8, 4, 2, 2, 2, 2]
    assert_close(
        {n: p.grad for n, p in learner.named_parameters()}, gradients(plain, tasks, tasks)[1]
    )
    assert learner.sizes(tasks) == [2, 2, 2, 2]
    learner.fits = 8
    assert learner.sizes(tasks) == [8]


def test_one_task_at_a_time_for_lack_of_memory_leaves_vectorising_on():
    learner = Limited(mlp(), F.mse_loss, lr=0.1, steps=1)
    learner.fits = 1
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert learner.sizes(eight_tasks()) == [8, 4, 2] + [1] * 8
    assert learner.vectorized
    learner.fits = 0
    with pytest.raises(torch.OutOfMemoryError):
        learner.sizes(eight_tasks())


def test_chunks_grow_with_a_cards_memory(monkeypatch):
    def tasks_on(gib):
        card = SimpleNamespace(total_memory=gib * 2**30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return chunking.tasks_per_chunk(*omniglot, torch.device("cuda"))

    omniglot = 112_000, 20 * 784, 100 * 784, 5  # Conv-4, 20-way 1-shot, five steps.
    assert chunking.tasks_per_chunk(*omniglot) == 1
    assert [tasks_on(gib) for gib in (8, 24)] == [12, 38]


def test_a_device_takes_more_tasks_at_once_than_the_cpu(device):
    tasks = torch.zeros(6, 50_000, 1), torch.zeros(6, 50_000, 1)
    learner = Limited(nn.Linear(1, 1), F.mse_loss, lr=0.1, steps=1)
    assert learner.sizes(tasks) == [2, 2, 2]
    assert learner.to(device).sizes(tuple(x.to(device) for x in tasks)) == [6]


def results(learner, device):
    support, query = ((x.float().to(device), y.to(device)) for x, y in image_tasks())
    found = gradients(learner, support, query), learner.predict(support, query[0])
    assert found[0][0].device == found[1].device == device
    assert {x.device for x in learner.state_dict().values()} == {device}
    return found, learner.adapt((support[0][0], support[1][0])), learner.state_dict()


def assert_as_on_the_cpu(algorithm, device, moved_later=False, **options):
    def build(device):
        return algorithm(
            conv_net().float().to(device), F.cross_entropy, lr=0.05, steps=2, **options
        )

    cpu = torch.device("cpu")
    learner = build(cpu).to(device) if moved_later else build(device)
    found, expected = results(learner, device), results(build(cpu), cpu)
    assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False, check_dtype=False)
    assert learner.vectorized == (options.get("chunk_size") != 1)


@pytest.mark.filterwarnings("ignore:The running statistics")
@algorithms
@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 1, "moved_later": True}, {"batch_norm": "inductive"}]
)
def test_every_algorithm_gives_the_cpus_results(algorithm, options, device):
    assert_as_on_the_cpu(algorithm, device, **options)


@pytest.mark.parametrize("name", ["maml", "meta-sgd", "maml++"])
def test_an_inner_optimizer_with_state_gives_the_cpus_results(name, device):
    def adam(lr):
        return meta.optim.Adam(lr, eps=0.1)  # A small eps would magnify rounding.

    assert_as_on_the_cpu(ALGORITHMS[name], device, inner=adam, batch_norm="frozen")
