"""Training on texts, against Hugging Face's own loss and plain autograd."""

import copy
import math
from pathlib import Path

import pandas as pd
import pytest
import torch
from captured import names, saved
from federations import weights_of
from language_models import FAMILIES, sentences, tiny_transformer

import scenarios
from harness import (
    COMPRESSORS,
    TASKS,
    FederationConfig,
    InputError,
    LocalTraining,
    TextExamples,
    TextInput,
)
from harness.contracts import check_task
from harness.federation.federation import Federation
from harness.models.state import trainable_parameters
from harness.tasks.evaluation import evaluate
from harness.training.optimizers import OPTIMIZERS, build_optimizer

TEXTS = sentences(120, longest=14)
FRAME = pd.DataFrame({"text": TEXTS, "label": [0, 1] * 60, "user": [*"abc"] * 40})
NEXT_TOKEN = TASKS.resolve("next-token")


@pytest.fixture(scope="module")
def config(tiny_model):
    def config(family="gpt2", target=(), rank=4, dataset=None, **settings):
        return FederationConfig(
            dataset={"name": FRAME, "text": "text", "target": target, **(dataset or {})},
            model={"source": tiny_model(family), "lora": {"rank": rank}},
            **{"clients": 2, "rounds": 1, "max_examples": 8}
            | ({} if target else {"task": "next-token"})
            | settings,
        )

    return config


def adapted(federation):
    """Its model, as a later round has it: B is no longer zero, so A has a gradient too."""
    model = federation.new_model()
    with torch.no_grad():
        for weight in trainable_parameters(model).values():
            weight += 0.05 * torch.randn_like(weight)
    return model


def own_loss(model, tokens, labels=None):
    """Hugging Face's, by its own way of calling a model."""
    if labels is None or labels.dim() == 2:
        labels = tokens.where(tokens >= 0, -100)
    ids = tokens.where(tokens >= 0, model.config.pad_token_id)
    return model(input_ids=ids, attention_mask=(tokens >= 0).long(), labels=labels).loss


def test_perplexity_is_hugging_faces_over_all_tokens(config):
    federation = Federation(config())
    model, texts = adapted(federation).eval(), federation.data.train
    batches = texts.evaluation_batches()
    assert len(batches) > 1
    assert max(texts.batch(index)[0].numel() for index in batches) <= 512
    assert torch.cat(batches).sort().values.tolist() == list(range(len(texts)))
    expected = own_loss(model, texts.tokens).item()
    scores = evaluate(model, NEXT_TOKEN, texts, torch.device("cpu"))
    assert scores["loss"] == pytest.approx(expected, rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)
    tokens, targets = texts.batch()
    right = model(tokens).argmax(-1) == targets
    assert scores["accuracy"] == pytest.approx(right[targets >= 0].float().mean().item())
    check_task(NEXT_TOKEN, model(tokens[:4]), targets[:4])


def test_examples_refuse_what_would_be_misread():
    for tokens, message in (
        (torch.tensor([[-1, 3]]), "only on the right"),
        (torch.tensor([[3, -100]]), "padded with -1"),
        (torch.tensor([[3], [-1]]), "Text 1 has no tokens"),
        (torch.ones(1, 2), "int64"),
    ):
        with pytest.raises(InputError, match=message):
            TextExamples(tokens, torch.zeros(len(tokens)))
    with pytest.raises(InputError, match="longest, vocabulary"):
        NEXT_TOKEN(torch.ones(2, 5), torch.ones(2, 3, dtype=torch.int64))


def test_padding_changes_neither_a_text_nor_its_fingerprint():
    short, long = (TextExamples.for_next_token(torch.tensor([row])) for row in ([5, 6], [7, 8, 9]))
    both = TextExamples.joined([short, long])
    assert both.labels.tolist() == [[6, -100, -100], [8, 9, -100]]
    assert both.subset(slice(1)).truth()["inputs"].tolist() == [[5, 6]]
    assert both.fingerprints() == short.fingerprints() + long.fingerprints()
    assert both.description() == TextInput(2)


def test_each_batch_has_texts_of_like_length(config):
    federation = Federation(config(max_examples=None, training={"batch_size": 10, "epochs": 2}))
    shard = federation.data.shard(torch.from_numpy(federation.shards[0]))
    firsts = set()
    for server_round in range(1, 5):
        drawn = federation.draw(0, server_round)
        assert sorted(drawn.fingerprints()) == sorted(shard.fingerprints())
        batches = [sorted(lengths.tolist()) for lengths in drawn.lengths.split(10)]
        assert [n for batch in sorted(batches) for n in batch] == sorted(shard.lengths.tolist())
        firsts.add(tuple(batches[0]))
    assert len(firsts) > 1


@pytest.mark.parametrize(("family", "target"), [("llama", ()), ("distilbert", "label")])
def test_a_message_is_hugging_faces_steps_on_the_truth(config, tmp_path, family, target):
    training = {"batch_size": 3, "optimizer": {"optimizer": "sgd", "learning_rate": 0.5}}
    settings = config(family, target, rounds=2, training=training, capture={"rounds": [2]})
    seen, truth = saved(scenarios.federate(settings, tmp_path), "client-0000")
    model = copy.deepcopy(seen.model)
    start = {name: w.detach().clone() for name, w in trainable_parameters(model).items()}
    optimizer = torch.optim.SGD(trainable_parameters(model).values(), 0.5)
    for batch in zip(truth["inputs"].split(3), truth["labels"].split(3), strict=True):
        optimizer.zero_grad()
        own_loss(model, *batch).backward()
        optimizer.step()
    expected = {name: start[name] - w.detach() for name, w in trainable_parameters(model).items()}
    torch.testing.assert_close(dict(seen.update), expected, rtol=1e-3, atol=1e-6)
    texts = TextExamples(truth["inputs"], truth["labels"])
    replayed = seen.training.replay(seen.model, texts, loss_fn=settings.task.loss_fn)
    torch.testing.assert_close(replayed, expected, rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def wide(config):
    """Its factors have 4,096 numbers or more, which is when 8-bit optimizers round."""
    return Federation(config(rank=64))


@pytest.mark.filterwarnings("ignore:.*[Pp]aged")
@pytest.mark.parametrize("name", list(OPTIMIZERS))
def test_every_optimizer_steps_as_on_hugging_faces_loss(wide, name):
    training = LocalTraining(optimizer={"optimizer": name, "learning_rate": 1e-3}, batch_size=4)
    texts, model = wide.draw(0, 1), adapted(wide)
    other, before = copy.deepcopy(model), own_loss(model, texts.tokens)
    start = copy.deepcopy(trainable_parameters(model))
    training.run(model, texts, loss_fn=NEXT_TOKEN)
    optimizer = build_optimizer(other, training.optimizer)
    for tokens in texts.tokens.split(4):
        optimizer.zero_grad()
        own_loss(other, tokens).backward()
        optimizer.step()
    for key, weight in trainable_parameters(model).items():
        expected = other.get_parameter(key)
        assert (weight - expected).norm() < 0.02 * (start[key] - expected).norm()
    assert own_loss(model, texts.tokens) < before
    if "8bit" in name:
        assert {state["state1"].dtype for state in optimizer.state.values()} == {torch.uint8}


@pytest.mark.parametrize(
    ("family", "target"), [("gpt2", ()), ("llama", ()), *((f, "label") for f in FAMILIES)]
)
def test_dp_sgd_clips_each_texts_own_gradient(config, family, target):
    federation = Federation(config(family, target))
    texts, model = federation.draw(0, 1), adapted(federation)
    weights = trainable_parameters(model)
    each = [
        torch.autograd.grad(own_loss(model, *texts.batch(slice(at, at + 1))), [*weights.values()])
        for at in range(len(texts))
    ]
    each = torch.stack([torch.cat([grad.flatten() for grad in grads]) for grads in each])
    norms = each.norm(dim=1, keepdim=True)
    clip = norms.median().item()
    expected = (each * (clip / norms).clamp(max=1)).mean(0)
    rule = {"name": "dp-sgd", "clip": clip, "noise_multiplier": 0}
    training = LocalTraining(rule=rule, batch_size=None, optimizer={"learning_rate": 1})
    start = torch.nn.utils.parameters_to_vector(weights.values())
    training.run(model, texts, loss_fn=federation.task.loss_fn)
    found = start - torch.nn.utils.parameters_to_vector(weights.values())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_dp_sgd_samples_texts_whatever_their_length(config):
    federation = Federation(config(max_examples=20, training={"batch_size": 5, "rule": "dp-sgd"}))
    texts, training = federation.draw(0, 1), federation.training
    places = {key: at for at, key in enumerate(texts.fingerprints())}
    taken = torch.zeros(2000, 20)
    steps = training.rule.sample(texts, training.schedule(20) * 500, torch.Generator())
    for row, batch in zip(taken, steps, strict=True):
        row[[places[key] for key in batch.fingerprints()]] = 1
    assert (taken.mean(0) - 0.25).abs().max() < 0.04
    assert (taken.T.corrcoef() - torch.eye(20)).abs().max() < 0.1


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("epsilon", {"training": {"batch_size": 2, "rule": "dp-sgd"}}),
        ("central_epsilon", {"privacy": {"noise_multiplier": 1.0, "clip": 0.1}}),
        ("epsilon", {"defences": [{"name": "clip", "norm": 0.1}, {"name": "noise", "std": 0.1}]}),
    ],
    ids=["dp-sgd", "central", "client"],
)
def test_texts_spend_the_epsilon_that_rows_would(config, tmp_path, key, settings):
    settings = {"clients": 2, "rounds": 1, "max_examples": None, **settings}
    table = pd.DataFrame({"x": torch.rand(20).numpy(), "label": FRAME.label[:20]})
    rows = scenarios.federate(FederationConfig(dataset=table, **settings), tmp_path / "a")
    run = scenarios.federate(config(dataset={"name": FRAME[:20]}, **settings), tmp_path / "b")
    last = run.rounds()[-1]
    assert last[key] == rows.rounds()[-1][key] > 0
    assert math.isfinite(last["perplexity"])
    assert not last.get("failures")


@pytest.fixture(scope="module")
def dense_run(config, tmp_path_factory):
    capture = {"rounds": [1], "count": 2}
    return scenarios.federate(config(capture=capture), tmp_path_factory.mktemp("dense"))


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("name", sorted(set(COMPRESSORS) - {"dense"}))
def test_every_compressor_sends_less_of_the_same_update(config, dense_run, tmp_path, name):
    own = {"topk": {"ratio": 0.2}, "randk": {"ratio": 0.2}, "lowrank": {"rank": 1}}.get(name, {})
    settings = config(compressor={"name": name, **own}, capture={"rounds": [1]})
    run = scenarios.federate(settings, tmp_path)
    sent, whole = (flat(saved(one, "client-0000")[0].update) for one in (run, dense_run))
    assert torch.cosine_similarity(sent, whole, 0) > 0.3
    assert run.rounds()[-1]["bytes_up"] < 0.7 * dense_run.rounds()[-1]["bytes_up"]


def test_a_sum_holds_its_clients_updates_and_texts(config, dense_run, tmp_path):
    run = scenarios.federate(config(capture={"rounds": [1], "sum": True}), tmp_path)
    seen, truth = saved(run, "sum")
    parts = [saved(dense_run, name) for name in names(dense_run)]
    total = sum(flat(part.update) for part, _ in parts)
    assert torch.cosine_similarity(flat(seen.update), total, 0) == pytest.approx(1)
    texts = [seen.inputs.decode(own["inputs"]) for _, own in parts]
    assert seen.inputs.decode(truth["inputs"]) == texts[0] + texts[1]
    assert set(texts[0]).isdisjoint(seen.inputs.decode(truth["public/pool"]))


def test_a_resumed_run_repeats_eight_bit_moments_and_residuals(config, tmp_path):
    settings = {
        "rank": 64,
        "training": {"batch_size": 4, "optimizer": "adamw_8bit"},
        "keep_optimizer_state": True,
        "compressor": {"name": "topk", "ratio": 0.1},
        "error_feedback": True,
    }
    whole = scenarios.federate(config(rounds=2, **settings), tmp_path / "a")
    scenarios.federate(config(**settings), tmp_path / "b")
    resumed = scenarios.federate(config(rounds=2, **settings), tmp_path / "b", resume=True)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    afresh = config(rounds=2, **settings | {"keep_optimizer_state": False})
    assert not flat(weights_of(scenarios.federate(afresh, tmp_path / "c"))).equal(
        flat(weights_of(whole))
    )


def test_the_command_learns_by_speaker_and_reports_what_it_cut(command, tiny_model, tmp_path):
    lines = [f"{user},the cat sees {'a red bird' * (user == 'a')} ." for user in "abc" * 30]
    (tmp_path / "a.csv").write_text("\n".join(["user,text", *lines]))
    arguments = ["federate", "--dataset", tmp_path / "a.csv", "--out", tmp_path / "run"]
    for setting in ("dataset.max_length=6", "partition.column=user", "model.lora.rank=8"):
        arguments += ["--set", setting]
    cut = "30 of 90 texts were cut to 6 tokens"
    with pytest.warns(UserWarning, match=cut):
        command(*arguments, "--partition", "column", "--model", f"hf:{tiny_model()}")
    with pytest.warns(UserWarning, match=cut):
        command("federate", "--resume", "--rounds", 4, "--out", tmp_path / "run")
    rounds = scenarios.RunFolder(tmp_path / "run").rounds()
    assert [row["text"]["truncated_tokens"] for row in rounds] == [30] * 4
    assert rounds[-1]["perplexity"] < 0.9 * rounds[0]["perplexity"]
    assert cut in (tmp_path / "run" / "report.html").read_text()


def test_defaults_suit_the_model_that_the_user_names(tiny_model):
    def settled(**settings):
        config = FederationConfig(dataset="texts.jsonl", **settings)
        return config.model.lora and config.model.lora.rank, config.training.optimizer.learning_rate

    assert settled() == (8, 2e-3)
    assert settled(model={"lora": {"rank": 2}}) == (2, 2e-3)
    assert settled(model={"lora": None}) == (None, 5e-5)
    assert settled(model="hf:org/name") == (None, 5e-5)
    assert settled(model={"name": "pretrained", "source": "org/name"}) == (None, 5e-5)


def test_a_model_of_ones_own_takes_a_named_tokenizer(tiny_model, tmp_path):
    dataset = {"name": FRAME, "tokenizer": tiny_model(), "target": "label"}
    config = FederationConfig(
        dataset=dataset, model=tiny_transformer(classes=2), clients=8, rounds=1
    )
    assert scenarios.federate(config, tmp_path).rounds()[-1]["accuracy"] is not None
    data = config.dataset.load(Path())
    victims, public = data.draw_victims(2, 3, seed=0)
    assert len({key for victim in victims for key in victim.fingerprints()}) == 6
    assert public["pool"].equal(data.test.batch()[0])
    assert public["class_shares"].tolist() == [0.5, 0.5]
