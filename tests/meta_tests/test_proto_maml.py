import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meta

WAYS = 3
MODES = ["transductive", "inductive", "frozen"]


def mlp(bias=True):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, WAYS, bias=bias)).double()


def convnet():
    body = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(8, WAYS)).double()


def tasks(shape=(4,), count=3, dtype=torch.float64):
    """Classes of unequal sizes, in another order in each task."""
    labels = torch.tensor([0, 0, 0, 1, 1, 2])
    return [
        (
            torch.randn(count, 6, *shape, dtype=dtype),
            torch.stack([labels[torch.randperm(6)] for _ in range(count)]),
        )
        for _ in range(2)
    ]


def proto(model, **options):
    return meta.ProtoMAML(model, F.cross_entropy, **{"lr": 0.1, "steps": 2} | options)


def prototypes_of(body, x, y):
    features = body(x)
    return torch.stack([features[y == label].mean(0) for label in range(WAYS)])


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters()}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("first_order", [False, True])
def test_without_steps_it_is_a_prototypical_network(first_order, bias):
    model, (support, query) = mlp(bias), tasks()
    body = copy.deepcopy(model[:-1])
    logits = torch.stack(
        [
            -torch.cdist(body(queries), prototypes_of(body, x, y)).square() / 2.5
            for x, y, queries in zip(*support, query[0], strict=True)
        ]
    )
    loss = F.cross_entropy(logits.flatten(0, 1), query[1].flatten())
    loss.backward()
    learner = proto(model, steps=0, temperature=2.5, first_order=first_order)
    torch.testing.assert_close(learner.predict(support, query[0]).softmax(2), logits.softmax(2))
    torch.testing.assert_close(learner.backward(support, query), loss)
    torch.testing.assert_close(
        gradients(model), gradients(body) | {"2.weight": None, "2.bias": None}
    )
    assert learner.vectorized


def fine_tuned(model, x, y):
    tuned = copy.deepcopy(model)
    with torch.no_grad():
        prototypes = prototypes_of(tuned[:-1], x, y)
        tuned[-1].weight.copy_(2 * prototypes)
        tuned[-1].bias.copy_(-prototypes.square().sum(1))
    optimizer = torch.optim.SGD(tuned.parameters(), 0.1)
    for _ in range(2):
        F.cross_entropy(tuned(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return tuned


def test_adapting_is_torchs_sgd_from_the_prototypes():
    model, (support, query) = mlp(), tasks()
    before, learner = copy.deepcopy(model.state_dict()), proto(model)
    x, y = support[0][1], support[1][1]
    tuned = fine_tuned(model, x, y)
    torch.testing.assert_close(learner.adapt((x, y)), dict(tuned.state_dict()))
    torch.testing.assert_close(learner.predict(support, query[0])[1], tuned(query[0][1]))
    torch.testing.assert_close(model.state_dict(), before)
    assert not model[-1]._forward_pre_hooks


def test_first_order_skips_the_steps_but_not_the_prototypes():
    model, (support, query) = mlp(), tasks(count=1)
    x, y = support[0][0], support[1][0]
    tuned, body = fine_tuned(model, x, y), copy.deepcopy(model[:-1])
    F.cross_entropy(tuned(query[0][0]), query[1][0]).backward()
    prototypes = prototypes_of(body, x, y)
    head = 2 * prototypes, -prototypes.square().sum(1)
    torch.autograd.backward(head, [tuned[-1].weight.grad, tuned[-1].bias.grad])
    proto(model, first_order=True).backward(support, query)
    torch.testing.assert_close(model[0].weight.grad, tuned[0].weight.grad + body[0].weight.grad)


@pytest.mark.parametrize("batch_norm", MODES)
def test_the_meta_gradient_on_images_matches_finite_differences_and_the_loop(batch_norm):
    model, (support, query) = convnet(), tasks((1, 4, 4))
    looped = proto(copy.deepcopy(model), batch_norm=batch_norm, chunk_size=1)
    learner = proto(model, batch_norm=batch_norm)
    torch.testing.assert_close(learner.backward(support, query), looped.backward(support, query))
    torch.testing.assert_close(gradients(learner), gradients(looped))
    assert learner.vectorized
    for weight in model[:-1].parameters():
        direction, losses = torch.randn_like(weight), []
        for move in (1e-6, -2e-6, 1e-6):
            weight.data += move * direction
            outputs = learner.predict(support, query[0])
            losses.append(F.cross_entropy(outputs.flatten(0, 1), query[1].flatten()))
        slope = (losses[0] - losses[1]) / 2e-6
        torch.testing.assert_close((weight.grad * direction).sum(), slope, rtol=1e-5, atol=1e-7)


def test_padding_is_skipped_and_tasks_may_differ_in_size():
    learner, ((x, y), (queries, _)) = proto(mlp()), tasks()
    padded = torch.cat([x[0], x[1]]), F.pad(y[0], (0, 6), value=-100)
    torch.testing.assert_close(*learner.predict([(x[0], y[0]), padded], [queries[0]] * 2))


class HeadFirst(nn.Module):
    def __init__(self, calls=1):
        super().__init__()
        self.head, self.body, self.calls = nn.Linear(6, WAYS), nn.Linear(4, 6), calls

    def forward(self, x, shift=0):
        return sum(self.head(input=self.body(x + shift).tanh()) for _ in range(self.calls))


def test_a_named_head_and_keyword_inputs():
    named, plain, ((x, y), _) = HeadFirst().double(), mlp(), tasks()
    plain[0] = named.body
    inputs = {"x": x - 1, "shift": torch.ones_like(x)}
    torch.testing.assert_close(
        proto(named, head="head").predict((inputs, y), inputs), proto(plain).predict((x, y), x)
    )


def test_threads_may_share_a_learner():
    learner, batches = proto(mlp()), [tasks()[0] for _ in range(16)]

    def predict(support):
        return learner.predict(support, support[0])

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(predict, batches)), list(map(predict, batches)))


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([0, 0, 0, 2, 2, 2], ValueError, "has no example of class 1"),
        ([0, 1, 2, 3, 0, 0], ValueError, "has the class 3"),
        ([0.0, 1, 2, 0, 1, 2], TypeError, "class numbers"),
    ],
)
def test_a_support_set_without_a_prototype_for_each_output_is_refused(labels, error, message):
    learner, ((x, y), query) = proto(mlp()), tasks()
    bad = torch.tensor(labels)
    y = torch.cat([y[:2], bad[None]])
    with pytest.raises(error, match=message if error is TypeError else f"task 2 {message}"):
        learner.backward((x, y), query)
    with pytest.raises(error, match=message):
        learner.predict((x, y), query[0])
    with pytest.raises(error, match=message):
        learner.adapt((x[0], bad))
    assert learner.vectorized
    assert all(p.grad is None for p in learner.parameters())


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: nn.Conv2d(1, 3, 4), {}, "needs a linear head"),
        (lambda: nn.Sequential(mlp()), {"head": "0"}, "needs a linear head"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), {}, "needs a linear head"),
        (mlp, {"head": "top"}, "names no trainable"),
        (tied, {}, "tied|needs a linear head"),
        (mlp, {"temperature": 0}, "above 0"),
    ],
)
def test_a_head_that_cannot_take_prototypes_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        proto(model(), **options)


def test_a_head_that_is_called_twice_is_refused():
    with pytest.raises(ValueError, match="2 times"):
        proto(HeadFirst(calls=2).double(), head="head").backward(*tasks())


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("batch_norm", MODES)
def test_a_device_gives_the_results_of_the_cpu(device, batch_norm, first_order):
    model, (support, query) = convnet().float(), tasks((1, 4, 4), dtype=torch.float32)
    model[-1].bias = None
    results = []
    for where in ("cpu", device):
        learner = proto(
            copy.deepcopy(model).to(where), batch_norm=batch_norm, first_order=first_order
        )
        moved = [(x.to(where), y.to(where)) for x, y in (support, query)]
        loss = learner.backward(*moved)
        results.append([loss, learner.model[0].weight.grad, learner.predict(moved[0], moved[1][0])])
        assert learner.vectorized
    torch.testing.assert_close(*results, check_device=False, rtol=1e-3, atol=1e-4)


def test_a_linear_head_with_a_forward_of_its_own_is_refused():
    class Cosine(nn.Linear):
        def forward(self, features):
            return super().forward(F.normalize(features, dim=-1))

    with pytest.raises(ValueError, match=r"one plain nn.Linear.*in a Cosine"):
        meta.ProtoMAML(nn.Sequential(nn.Linear(2, 2), Cosine(2, 2)), F.cross_entropy, lr=1, steps=1)
