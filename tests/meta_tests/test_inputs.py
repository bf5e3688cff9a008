"""Dicts and tuples of inputs reach a model as keywords and positions, or whole."""

from collections import UserDict
from typing import NamedTuple

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from meta_tests.test_algorithms import algorithms
from meta_tests.test_maml_support import fine_tuned, gradients, listed, mlp, regression_tasks
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.data import default_collate

import meta


class Columns(NamedTuple):
    left: Tensor
    right: Tensor


def halves(x):
    return x[..., :1], x[..., 1:]


def named(x):
    return {"right": x[..., 1:], "left": x[..., :1]}


def model_with(forward):
    """`mlp()`, on the two columns that `forward` picks from its arguments."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def on(self, left, right):
            return self.body(torch.cat([left, right], -1))

    Net.forward = forward
    return Net()


def annotated(self, left: "torch.Tensor | None", right=None):
    return self.on(left, right)


def two(self, left, right):
    return self.on(left, right)


def annotated_dict(self, left: dict[str, Tensor], **_):
    return self.on(**left)


FORMS = {
    "one annotated dict, named as its key": (annotated_dict, named),
    "a dict among keywords": (annotated_dict, lambda x: {"left": named(x)}),
    "keywords": (two, named),
    "mapping": (two, lambda x: UserDict(named(x))),
    "optional keywords": (lambda self, left=None, right=None, **_: self.on(left, right), named),
    "only keywords": (lambda self, **given: self.on(**given), named),
    "positions": (two, halves),
    "annotated positions": (annotated, halves),
    "one dict": (lambda self, batch: self.on(**batch), named),
    "one mapping": (lambda self, batch: self.on(**batch), lambda x: UserDict(named(x))),
    "one dict, named as its key": (lambda self, x: self.on(*halves(x["x"])), lambda x: {"x": x}),
    "one dict and options": (lambda self, left, flag=False: self.on(**left), named),
    "one optional dict": (lambda self, batch=None, **_: self.on(**batch), named),
    "one tuple": (lambda self, pair: self.on(*pair), halves),
    "one tuple and options": (lambda self, pair, scale=None: self.on(*pair), halves),
    "one named tuple": (lambda self, x: self.on(x.left, x.right), lambda x: Columns(*halves(x))),
}


def results(learner, form=lambda x: x, lists=False):
    support, query = regression_tasks()
    first = form(support[0][0]), support[1][0]
    if lists:
        support, query = ([(form(x), y) for x, y in listed(tasks)] for tasks in (support, query))
        outputs = torch.stack(learner.predict(support, [x for x, _ in query]))
    else:
        support, query = ((form(x), y) for x, y in (support, query))
        outputs = learner.predict(support, query[0])
    adapted = list(learner.adapt(first).values())
    loss, grads = gradients(learner, support, query)
    assert learner.vectorized
    return outputs, adapted, loss, list(grads.values())


def maml(model, algorithm=meta.MAML, **options):
    return algorithm(model, F.mse_loss, lr=0.1, steps=2, **options)


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize(("forward", "form"), FORMS.values(), ids=FORMS)
def test_every_form_gives_the_results_of_one_tensor(forward, form, lists):
    assert_close(results(maml(model_with(forward)), form, lists), results(maml(mlp())))


@algorithms
@pytest.mark.parametrize("form", [named, halves])
def test_every_algorithm_unpacks(algorithm, form):
    found, expected = (maml(m, algorithm, batch_norm="inductive") for m in (model_with(two), mlp()))
    assert_close(results(found, form), results(expected))


@pytest.mark.filterwarnings("error:compile=True falls back")
@pytest.mark.parametrize("name", ["mapping", "positions"])
def test_a_compiled_step_unpacks(name, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)
    learner, form = maml(model_with(two), compile=True), FORMS[name][1]
    results(learner, lambda x: form(2 * x))
    assert_close(results(learner, form), results(maml(mlp())))


@pytest.mark.parametrize(("forward", "form"), FORMS.values(), ids=FORMS)
def test_the_gradient_rules_take_every_form(forward, form):
    def meta_gradient(model, form):
        rule = meta.MAMLGradient(meta.LossGradient(model, F.mse_loss), meta.optim.SGD(0.1))
        batch = tuple((form(x[0]), y[0]) for x, y in regression_tasks())
        return list(rule(dict(model.named_parameters()), batch).values())

    assert_close(meta_gradient(model_with(forward), form), meta_gradient(mlp(), lambda x: x))


def test_a_data_loaders_lists_are_stacked_positions():
    tasks, learner, plain = regression_tasks(), maml(model_with(two)), maml(mlp())
    support, query = (default_collate([(halves(x), y) for x, y in listed(t)]) for t in tasks)
    assert_close(learner.backward(support, query), plain.backward(*tasks))
    assert_close(learner.predict(support, query[0]), plain.predict(tasks[0], tasks[1][0]))


def test_a_listed_mapping_that_is_taken_whole_keeps_its_type():
    model = model_with(lambda self, batch: self.on(batch.left, batch.right))
    found = results(maml(model), lambda x: transformers.BatchEncoding(named(x)), lists=True)
    assert_close(found, results(maml(mlp())))


def test_inputs_that_fit_no_parameters_are_explained():
    with pytest.raises(TypeError, match="unexpected keyword argument 'x'"):
        results(maml(model_with(two)), lambda x: {"x": x})
    with pytest.raises(TypeError, match="got the tuple of inputs as one argument"):
        results(maml(model_with(lambda self, left, right=None: self.on(left, right))), halves)


def test_keywords_that_were_meant_as_one_dict_are_explained():
    with pytest.raises(TypeError, match="annotate the first parameter"):
        results(maml(model_with(lambda self, left, **_: self.on(**left))), named)


def test_a_subclass_of_a_rule_can_keep_its_model():
    model = mlp()

    class Inner(meta.LossGradient):
        def __init__(self):
            self.model = model
            super().__init__(model, F.mse_loss)

    class Outer(meta.MAMLGradient):
        def __init__(self):
            self.model = model
            super().__init__(Inner(), meta.optim.SGD(0.1))

    stock = meta.MAMLGradient(meta.LossGradient(model, F.mse_loss), meta.optim.SGD(0.1))
    call = dict(model.named_parameters()), tuple((x[0], y[0]) for x, y in regression_tasks())
    assert_close(Outer()(*call), stock(*call))


def tiny_bert(**lora):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model = transformers.BertForSequenceClassification(config).double().eval()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **lora)) if lora else model


@pytest.mark.parametrize("lora", [{}, {"target_modules": ["value"]}, {"task_type": "SEQ_CLS"}])
def test_a_tokenizers_output_reaches_a_hugging_face_model(lora):
    model, labels = tiny_bert(**lora), torch.tensor([[0, 1, 1], [1, 0, 0]])
    tokens = {
        "input_ids": torch.randint(20, (2, 3, 4)),
        "attention_mask": torch.ones(2, 3, 4, dtype=torch.long).tril(1),
    }

    def loss(outputs, targets):
        return F.cross_entropy(outputs.logits, targets)

    class Unpacking(nn.Sequential):
        def forward(self, batch):
            return self[0](**batch)

    encoding = transformers.BatchEncoding(tokens)
    outputs = meta.MAML(model, loss, lr=0.5, steps=1).predict((encoding, labels), encoding)
    for task in range(2):
        own = {name: value[task] for name, value in tokens.items()}
        tuned = fine_tuned(Unpacking(model), loss, (own, labels[task]), 0.5, 1)
        assert_close(outputs.logits[task], tuned(own).logits)
