"""What the text attacks do where they cannot succeed, and what they promise of every result."""

from itertools import count

import pytest
import torch
from text_victims import (
    attacked,
    examples_of,
    gradient_of,
    model_of,
    rows_of,
    set_of,
    steps_of,
    texts_of,
)
from torch import nn

import attacks
from attacks.attack import Budget
from attacks.contracts import check_attack
from attacks.text.prefixes import CachedPrefixes, Prefixes, prefixes_for
from attacks.text.recovery import TextRecovery, TokenSet, strongest
from attacks.text.spans import Gradients
from attacks.text.structure import Structure
from attacks.text.verification import check
from harness import Channel, ImageInput, LocalTraining, Observation, TextExamples, TextInput
from harness.core.errors import InputError

EXAMPLES = texts_of([7, 3, 9, 5], 3)


def recall_and_precision(found, examples):
    named, held = set_of(found.inputs), set_of(examples.tokens)
    return len(named & held) / len(held), len(named & held) / max(len(named), 1)


@pytest.mark.parametrize("attack", [TextRecovery(), TokenSet()], ids=["recovery", "set"])
def test_the_attacks_keep_the_contract(attack):
    check_attack(attack, gradient_of(model_of("gpt2", 3), EXAMPLES))


def test_the_set_alone_can_be_asked_for_by_name():
    found = attacks.invert(gradient_of(model_of("llama", 3), EXAMPLES), method="token-set")
    assert set_of(found.inputs) == set_of(EXAMPLES.tokens)
    assert not found.details["ordered"]
    assert any("did not use" in sentence for sentence in found.details["ignored"])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_cached_prefixes_give_what_the_model_gives(family):
    structure = Structure(gradient_of(model_of(family, 3), EXAMPLES))
    sites = [site for site in structure.sites if not site.is_local][:6]
    cached, whole = prefixes_for(structure, sites), Prefixes(structure, sites)
    assert isinstance(cached, CachedPrefixes)
    for prefixes in (cached, whole):
        prefixes.extend(torch.tensor([0, 0]), torch.tensor([7, 8]))
        prefixes.extend(torch.tensor([1, 0, 1]), torch.tensor([9, 10, 11]))
    parents, tokens = torch.tensor([0, 0, 1, 1, 2, 2]), torch.tensor([5, 6] * 3)
    real, matrix = whole.inputs(parents, tokens), torch.eye(64)[:, :5]
    torch.testing.assert_close(cached.inputs(parents, tokens), real)
    rough = cached.attended(tokens[:2], matrix.contiguous())
    torch.testing.assert_close(rough.flatten(), (real[0] @ matrix).norm(dim=1))


class OwnModel(nn.Module):
    """Of no library: it has no normalisation, and a running mean in place of attention."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(400, 48).requires_grad_(False)
        self.places = nn.Embedding(12, 48).requires_grad_(False)
        self.first, self.second, self.head = nn.Linear(48, 48), nn.Linear(48, 64), nn.Linear(64, 3)

    def forward(self, tokens):
        places, is_token = torch.arange(tokens.shape[1]), (tokens >= 0)[..., None]
        hidden = self.first(self.words(tokens.clamp(min=0)) + self.places(places)).tanh()
        hidden = self.second((hidden.cumsum(1) / (places[:, None] + 1)).mul(3).sin()).tanh()
        return self.head((hidden * is_token).sum(1) / is_token.sum(1))


def test_a_model_of_ones_own_is_read_by_its_structure():
    torch.manual_seed(0)
    tokens, labels = EXAMPLES.batch()
    model = OwnModel()
    nn.functional.cross_entropy(model(tokens), labels).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    found = attacked(Observation.from_gradient(model, gradient, TextInput(4, vocabulary=400)))
    assert rows_of(found.inputs, found.labels) == rows_of(tokens, labels)
    assert found.details["verified"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_shared_starts_and_repeated_tokens_are_told_apart(family):
    rows = [[7, 7, 7, 8, 9], [7, 8, 9, 8, 9, 10], [7, 8, 11], [12, 8, 9, 7]]
    examples = examples_of(rows, torch.tensor([0, 1, 2, 0]))
    found = attacked(gradient_of(model_of(family, 3), examples))
    assert rows_of(found.inputs, found.labels) == rows_of(examples.tokens, examples.labels)


def test_one_wrong_token_or_label_is_not_verified():
    observation = gradient_of(model_of("gpt2", 3), EXAMPLES)
    parts = observation, Structure(observation), Gradients(observation)
    tokens, labels = EXAMPLES.batch()
    wrong_token, wrong_label = tokens.clone(), labels.clone()
    wrong_token[2, 1] += 1
    wrong_label[0] = (labels[0] + 1) % 3
    guesses = (tokens, labels), (wrong_token, labels), (tokens, wrong_label)
    verdicts = [check(*parts, *guess, lambda _: False).verified for guess in guesses]
    assert verdicts == [True, False, False]


def test_granted_labels_and_real_targets_go_with_their_texts():
    granted = gradient_of(model_of("gpt2", 3), EXAMPLES, labels=EXAMPLES.labels.flip(0))
    found = attacked(granted)
    assert rows_of(found.inputs, found.labels) == rows_of(EXAMPLES.tokens, EXAMPLES.labels)
    scores = TextExamples(EXAMPLES.tokens, torch.tensor([[0.5], [-1.0], [2.0], [1.0]]))
    found = attacked(gradient_of(model_of("gpt2", 1), scores, nn.functional.mse_loss))
    assert sorted(found.labels.flatten().tolist()) == pytest.approx([-1, 0.5, 1, 2], abs=1e-3)
    assert found.details["verified"]


@pytest.mark.parametrize("cause", ["adam", "dropout", "noise", "topk"])
def test_a_distorted_update_gives_most_tokens_and_few_false_ones(cause):
    model = model_of("gpt2", 3, width=128, dropout=0.1 * (cause == "dropout"))
    channels = {
        "noise": Channel(defences=[{"name": "noise", "std": 1e-4}]),
        "topk": Channel(compressor={"name": "topk", "ratio": 0.3, "per_tensor": True}),
    }
    if cause == "adam":
        observation = steps_of(model, EXAMPLES, LocalTraining(optimizer="adam"))
    else:
        observation = gradient_of(model, EXAMPLES, channel=channels.get(cause))
    recall, precision = recall_and_precision(attacked(observation), EXAMPLES)
    assert recall > 0.7
    assert precision > 0.9


def test_noise_alone_gives_nothing_and_says_so():
    loud = Channel(defences=[{"name": "noise", "std": 100.0}])
    found = attacked(gradient_of(model_of("gpt2", 3, embeddings=True), EXAMPLES, channel=loud))
    assert not set_of(found.inputs)
    assert not found.details["ordered"]
    assert not found.details["verified"]
    assert "No token stands out" in found.details["ignored"][0]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_trained_embeddings_give_the_set_of_more_tokens_than_the_width(optimizer):
    examples = texts_of([20] * 8, 3)
    settings = {"optimizer": optimizer, "learning_rate": 0.01, "weight_decay": 0.1}
    training = LocalTraining(optimizer=settings, batch_size=4)
    found = attacked(steps_of(model_of("gpt2", 3, embeddings=True), examples, training))
    assert set_of(found.inputs) == set_of(examples.tokens)
    assert found.details["tokens_exact"]
    assert not found.details["ordered"]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_tied_head_gives_the_targets_of_more_tokens_than_the_width(optimizer):
    model = model_of("gpt2", embeddings=True, vocab_size=3000)
    # As in pretrained models, all tokens' features share a direction.
    torch.nn.init.constant_(model.transformer.ln_f.bias, 2.0)
    examples = texts_of([20] * 8)
    settings = {"optimizer": optimizer, "learning_rate": 0.01, "weight_decay": 0.01}
    found = attacked(steps_of(model, examples, LocalTraining(optimizer=settings)))
    recall, precision = recall_and_precision(found, examples)
    assert "head rows" in found.details["token_routes"]
    assert recall > 0.9
    assert precision > 0.95


def test_it_stops_when_its_seconds_are_spent_and_keeps_the_tokens():
    ticks = count()
    budget = Budget(12, clock=lambda: next(ticks))
    found = strongest(gradient_of(model_of("gpt2", 3), EXAMPLES), budget, 0)
    assert next(ticks) < 20
    assert set_of(found.inputs) == set_of(EXAMPLES.tokens)
    assert any("lack of time" in sentence for sentence in found.details["ignored"])


def test_other_data_is_refused():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    gradient = {name: torch.ones_like(weight) for name, weight in model.named_parameters()}
    with pytest.raises(InputError, match="need a TextInput"):
        attacked(Observation.from_gradient(model, gradient, ImageInput((1, 2, 2))))


def test_distilgpt2_gives_away_sentences_through_lora(distilgpt2):
    import peft
    import transformers

    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(task_type="SEQ_CLS", r=64, fan_in_fan_out=True)
    model = peft.get_peft_model(auto.from_pretrained(distilgpt2, num_labels=2), config).eval()
    sentences = ["My neighbour keeps bees on the roof.", "My doctor moved the visit to Friday."]
    rows = transformers.AutoTokenizer.from_pretrained(distilgpt2)(sentences).input_ids
    examples = examples_of(rows, torch.tensor([1, 0]))
    found = attacks.invert(gradient_of(TextInput().callable(model), examples))
    assert rows_of(found.inputs, found.labels) == rows_of(examples.tokens, examples.labels)
    assert found.details["verified"]
