"""Clients with tiny random language models, and what the text attacks make of their messages."""

import copy
from collections import Counter

import torch
from language_models import tiny_transformer

from attacks.attack import Budget
from attacks.text.recovery import strongest
from harness import Observation, TextExamples, TextInput
from harness.tasks.next_token import NextToken

VOCABULARY, END = 400, 0


def model_of(family="gpt2", classes=None, rank=None, later=False, embeddings=False, **settings):
    """`rank` adds LoRA, whose B is zero unless the round is a `later` one."""
    model = tiny_transformer(family, classes, **{"vocab_size": VOCABULARY, "layers": 3} | settings)
    if rank is None:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.requires_grad_(embeddings)
        return TextInput().callable(model)
    import peft

    task = "SEQ_CLS" if classes else "CAUSAL_LM"
    own = {"gpt2": {"fan_in_fan_out": True}, "distilbert": {"target_modules": ["q_lin", "v_lin"]}}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=rank, task_type=task, **own.get(family, {}))
        model = peft.get_peft_model(model, config)
        for name, weight in model.named_parameters():
            if later and "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.02)
    return TextInput().callable(model)


def texts_of(lengths, classes=None, seed=0, last=END):
    """Random texts. For next-token they end in `last`, unless that is None."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(5, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
    labels = torch.randint(classes or 1, (len(rows),), generator=generator)
    if not classes and last is not None:
        rows = [[*row, last] for row in rows]
    return examples_of(rows, labels if classes else None)


def examples_of(rows, labels=None):
    longest = max(map(len, rows))
    tokens = torch.tensor([row + [-1] * (longest - len(row)) for row in rows])
    return TextExamples.for_next_token(tokens) if labels is None else TextExamples(tokens, labels)


def loss_of(examples):
    return NextToken() if examples.labels_each_token else torch.nn.functional.cross_entropy


def gradient_of(model, examples, loss_fn=None, **granted):
    tokens, targets = examples.batch()
    loss_fn = loss_fn or loss_of(examples)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        grads = torch.autograd.grad(loss_fn(model(tokens), targets), [*trained.values()])
    gradient, inputs = dict(zip(trained, grads, strict=True)), TextInput(len(examples))
    return Observation.from_gradient(model, gradient, inputs, loss_fn=loss_fn, **granted)


def steps_of(model, examples, training):
    client, loss_fn = copy.deepcopy(model), loss_of(examples)
    training.run(client, examples, loss_fn=loss_fn)
    inputs = TextInput(len(examples))
    return Observation.from_weights(model, client, inputs, training, loss_fn=loss_fn)


def attacked(observation):
    return strongest(observation, Budget(None), 0)


def rows_of(tokens, labels=None):
    """The texts without their padding, each with its label if given, in no order."""
    rows = [tuple(row[row >= 0].tolist()) for row in tokens]
    return Counter(rows if labels is None else zip(rows, labels.tolist(), strict=True))


def set_of(tokens):
    return set(tokens[tokens >= 0].tolist())
