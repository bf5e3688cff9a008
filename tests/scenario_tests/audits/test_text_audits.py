"""Texts from their file to the report of what their clients leaked."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
import torch
from language_models import sentences

import attacks
import scenarios
from attacks.text import scoring
from harness import TextInput
from scenarios.cli.output import print_table
from scenarios.reports.latex import latex_table
from scenarios.reports.pages import render
from scenarios.views.spelling import spelled
from scenarios.views.view import Comparison

LIMIT = "no sign that the text is private"
NASTY = '<script>x()</script> & [bold]=1+1 {{7*7}} \x1b[2J\u202e\x00 "猫が好き" 🙈 $\\input{y}'


class Page(HTMLParser):
    """The rows of its tables of text. A cell is a list of (text, mark)."""

    def __init__(self, text):
        super().__init__()
        self.rows, self.tags, self._is_inside, self._mark = [], set(), False, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        kind = dict(attributes).get("class")
        self.tags.add(tag)
        if tag == "table":
            self._is_inside = kind == "passages"
        elif self._is_inside and tag == "tr":
            self.rows.append([])
        elif self._is_inside and tag == "td":
            self.rows[-1].append([])
        elif self._is_inside and tag in ("mark", "span"):
            self._mark = kind or ""

    def handle_endtag(self, tag):
        self._mark = None

    def handle_data(self, data):
        if self._mark is not None:
            self.rows[-1][-1].append((data, self._mark))


def rows_of(report):
    return [row for row in Page(report.read_text(encoding="utf-8")).rows if row]


def text_of(cell):
    return "".join(text for text, _ in cell)


@pytest.fixture(autouse=True)
def _few_draws(monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_DRAWS", 20)


@pytest.fixture
def texts(tmp_path):
    rows = [{"text": own, "label": "ab"[at % 2]} for at, own in enumerate(sentences(200, 0, 4, 6))]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "texts.jsonl"


@pytest.fixture(scope="module")
def byte_tokenizer(tmp_path_factory):
    """A token for each byte, so that most characters of NASTY take several."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("bytes")
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return TextInput(tokenizer=str(folder))


@pytest.mark.parametrize("task", ["next-token", "classification"])
def test_victims_of_a_file_are_shown_and_shown_again_without_the_model(
    task, texts, tiny_model, command, tmp_path
):
    model, run = shutil.copytree(tiny_model("llama"), tmp_path / "model"), tmp_path / "run"
    given = "--dataset", texts, "--model", f"hf:{model}", "--task", task, "--examples", 3
    printed = command("invert", *given, "--out", run)
    assert re.search(r"victim-0000 +100\.0% \(0\.0%\) +1\.00 \(0\.\d\d\) +1\.00", printed)
    assert re.search("content .* leaks", printed)
    assert ("counts classes" in printed) == (task == "next-token")

    rows, in_file = rows_of(run / "report.html"), texts.read_text()
    assert len(rows) == 3
    for private, rebuilt in rows:
        assert private == rebuilt
        assert {mark for _, mark in rebuilt} == {"in-place"}
        assert f'"{text_of(private).removesuffix(" <end>")}"' in in_file
    shutil.rmtree(model)
    assert rows_of(scenarios.write_report(run)) == rows


def test_a_federation_with_lora_and_adam_leaks_its_members(texts, tiny_model, command, tmp_path):
    run, model = tmp_path / "run", f"hf:{tiny_model('gpt2', dropout=0.1)}"
    given = "--dataset", texts, "--model", model, "--set", "model.lora=8", "--clients", 4
    given += "--task", "next-token", "--set", "model.dtype=bfloat16"
    command("federate", *given, "--rounds", 2, "--capture", 2, "--out", run)
    printed = command("audit", run, "--seconds", 1)
    assert re.search("membership .* leaks", printed)
    assert re.search("content .* inconclusive", printed)
    assert LIMIT in printed
    assert LIMIT in (run / "report.html").read_text(encoding="utf-8")
    results = scenarios.audit(run, seconds=1, portfolio=True)
    assert [result["labels_granted"] for result in results] == [False]
    assert "truth_advantage" in results[0]["explanation"]


def test_a_study_never_says_that_text_resisted(texts, tiny_model, command, tmp_path):
    (tmp_path / "study.toml").write_text(f"""
        [federation]
        dataset = {{ name = "text", path = '{texts}', target = "label" }}
        model = {{ source = '{tiny_model("gpt2")}', freeze_embeddings = true }}
        training = {{ optimizer = {{ optimizer = "sgd", learning_rate = 0.01 }} }}
        clients = 2
        rounds = 1
        max_examples = 8
        [grid]
        defence = ["none", {{ name = "noise", std = 10.0 }}]
        [attack]
        seconds = 30
    """)
    printed = command("study", tmp_path / "study.toml", "--out", tmp_path / "out")
    with (tmp_path / "out" / "results.csv").open() as file:
        control, noised = csv.DictReader(file)
    assert control["verdict"] == control["membership_verdict"] == "leaks"
    for audit in ("", "labels_", "membership_"):
        assert noised[f"{audit}verdict"] == "inconclusive"
        assert LIMIT in noised[f"{audit}caveats"]
    for said in (
        printed,
        *((tmp_path / "out" / f).read_text() for f in ("table.tex", "report.html")),
    ):
        assert LIMIT in said
    assert rows_of(tmp_path / "out" / "report.html")


def drawn(described, guess, truth, **details):
    view, labels = scenarios.VIEWS.build("text"), torch.zeros(len(truth)).long()
    found = attacks.Reconstruction(guess, labels, "", 1.0, None, details, described)
    scores = attacks.score_text(found, truth, labels, pool=truth[:, :1])
    known = found, {"inputs": truth, "labels": labels}, scores, ()
    cards = view.cards(Comparison(*known, view.wording(Comparison(*known))))
    cell = {"cell": 1, "title": "", "verdict": "", "control": 1, "notes": [], "threat_model": []}
    empty = scenarios.Table("", [], [])
    study = dict.fromkeys(("table", "membership", "audits"), empty) | {"caption": "", "charts": {}}
    study |= {"scores": "", "cells": [cell | {"examples": {"": cards}}]}
    run = {"settings": {}, "provenance": dict}
    return render("study.html", title="", study=study, run=run)


def test_text_stays_text_on_the_page_whatever_it_holds(byte_tokenizer):
    truth, guess = (byte_tokenizer.encode([own]) for own in (NASTY, NASTY.replace("猫", "犬")))
    page = drawn(byte_tokenizer, guess, truth)
    ((private, rebuilt),) = filter(None, Page(page).rows)
    escaped = NASTY.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e").replace("\0", r"\x00")
    assert text_of(private) == escaped
    assert "script" not in Page(page).tags
    assert [text for text, mark in rebuilt if mark != "in-place"] == ["犬"]


def test_tokens_without_order_are_shown_as_a_list(byte_tokenizer):
    truth, guess = byte_tokenizer.encode(["ba", "cd"]), byte_tokenizer.encode(["zb", "a"])
    page = drawn(byte_tokenizer, guess, truth, ordered=False)
    (first, found), (second,) = filter(None, Page(page).rows)
    assert found == [("a", "elsewhere"), ("b", "elsewhere"), ("z", "")]
    assert first == [("b", "elsewhere"), ("a", "elsewhere")]
    assert second == [("c", ""), ("d", "")]
    assert "no order" in page


def test_half_a_character_and_tokens_without_a_tokenizer_are_shown_by_number(byte_tokenizer):
    tokenizer = byte_tokenizer.load_tokenizer()
    first, *rest = tokenizer.encode("猫")
    tokens = [first, *tokenizer.encode("a"), first, *rest, 999]
    assert spelled(tokenizer, tokens) == [f"⟨{first}⟩", "a", "", "", "猫", "⟨999⟩"]
    page = drawn(TextInput(), torch.tensor([[7, 8]]), torch.tensor([[7, 9]]))
    assert [text_of(cell) for cell in Page(page).rows[1]] == [" #7 #9", " #7 #8"]


def test_text_stays_text_in_the_terminal_and_in_latex(capsys):
    table = scenarios.Table(NASTY, ["Class"], [[NASTY]], [NASTY])
    print_table(table)
    printed, latex = capsys.readouterr().out, latex_table(table, NASTY, "l")
    assert "[bold]=1+1" in printed
    assert r"\input{" not in latex
    assert not set("\x1b\u202e\0") & set(printed + latex)
