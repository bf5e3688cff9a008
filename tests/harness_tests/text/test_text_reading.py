"""Texts from files, folders and objects: every row arrives as it was written, or is refused."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from language_models import sentences, tiny_tokenizer

from harness import DATASETS, TASKS, FederationConfig, InputError, TextInput
from harness.contracts import check_dataset, check_partition
from harness.data.natural_partitions import ByColumn
from harness.modalities.text.dataset import TextDataset
from harness.modalities.text.sources import read_sources

TEXTS = sentences(20)
FRAME = pd.DataFrame({"text": TEXTS, "label": ["bad", "good"] * 10, "user": [*"abcd"] * 5})
AWKWARD = ['"good" film', 'a "bad', 'dog" ; cat', "# red, blue", "NA", "007", '""', "é 猫 \u2028 x"]


@pytest.fixture
def load(tiny_model):
    def load(source, task=None, family="gpt2", **settings):
        table = {"name": source, "tokenizer": tiny_model(family), **settings}
        config = FederationConfig(dataset=table, model="mlp", **{"task": task} if task else {})
        return config.dataset.load_for(Path(), config.task)

    return load


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
        return path

    return save


def rows_of(path, **settings):
    (source,) = read_sources([path], TextDataset(path=path, **settings))
    return source.frame.to_numpy().tolist()


def test_every_form_gives_the_tokenizers_own_tokens(load, saved, tmp_path):
    datasets = pytest.importorskip("datasets")
    FRAME.to_parquet(tmp_path / "a.parquet")
    forms = [
        FRAME,
        datasets.Dataset.from_pandas(FRAME),
        tmp_path / "a.parquet",
        saved("a.csv", FRAME.to_csv(index=False)),
        saved("b.csv", FRAME.to_csv(index=False, sep=";")),
        saved("a.tsv", FRAME.to_csv(index=False, sep="\t")),
        saved("a.txt", FRAME.to_csv(index=False, sep="\t")),
        saved("a.jsonl", FRAME.to_json(orient="records", lines=True)),
    ]
    tokenizer = tiny_tokenizer()
    for form in forms:
        data = load(form, target="label")
        own = FRAME[~data.held_out]
        found = [row[row >= 0].tolist() for row in data.train.tokens]
        assert found == tokenizer(own.text.tolist())["input_ids"]
        assert [data.class_names[label] for label in data.row_labels] == own.label.tolist()
        assert data.column("user").tolist() == own.user.tolist()
        assert data.inputs.decode(data.test.tokens) == FRAME.text[data.held_out].tolist()
        assert not data.caveats


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("header", [True, False])
def test_cells_that_a_program_quoted(saved, separator, header):
    rows = [[text, str(at % 2)] for at, text in enumerate([*AWKWARD, "two\n\nlines", "a\tb"])]
    content = pd.DataFrame(rows, columns=["text", "label"]).to_csv(
        sep=separator, index=False, header=header
    )
    assert rows_of(saved("a.tsv" if separator == "\t" else "a.csv", content)) == rows


@pytest.mark.parametrize("first", range(len(AWKWARD)))
def test_a_tsv_that_quotes_nothing(saved, first):
    rows = [[text, str(at % 2)] for at, text in enumerate(AWKWARD[first:] + AWKWARD[:first])]
    assert rows_of(saved("a.tsv", "".join(f"{a}\t{b}\n" for a, b in rows))) == rows


def test_quotes_that_could_join_rows_are_asked_about(saved):
    path = saved("a.tsv", '"the cat\t0\nthe dog\t1\nthe end"\t0\nwe\t1\n')
    with pytest.raises(InputError, match="Lines 1 to 3 may be one row"):
        rows_of(path)
    assert [text for text, _ in rows_of(path, quoted=False)][:2] == ['"the cat', "the dog"]
    assert len(rows_of(path, quoted=True)) == 2


def test_a_quoted_csv_is_not_asked_about(saved):
    path = saved("a.csv", 'who,text\na,"we see\nred, blue"\nb,"it, too"\n')
    assert rows_of(path) == [["a", "we see\nred, blue"], ["b", "it, too"]]


def test_one_column_keeps_hashes_and_spaces(saved):
    assert rows_of(saved("a.csv", 'text\n#red cat\n"a, b"\nx; y\n')) == [
        ["#red cat"],
        ["a, b"],
        ["x; y"],
    ]


def test_a_first_row_that_is_not_read_is_reported(load, saved):
    rows = "".join(f"{text}\tkind{at}\n" for at, text in enumerate(TEXTS))
    assert load(saved("a.tsv", "we see the red cat\tfirst\n" + rows)).facts["texts"] == 21
    path = saved("a.tsv", "what is said\tintent\n" + rows)
    assert "taken for the columns' names" in load(path, text=0).caveats[0]
    assert load(path, text=0, header=False).facts["texts"] == 21
    titled = saved("b.csv", "Reviews\n" + FRAME.to_csv(index=False))
    assert "from row 2" in load(titled, target="label").caveats[0]


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.csv", "text,label\nwe,0\n ,1\n", {}, "Row 3, column 'text': the text is empty"),
        ("a.csv", "text,label\nwe,0\n#it,\n", {"target": "label"}, "Row 3.*target is missing"),
        ("a.csv", "text,label\nwe,0\n", {"target": "lable"}, "no column 'lable'.*'label'"),
        ("a.csv", "text,label\nwe,0\n", {"text": "body"}, r"no column 'body' \(dataset.text\)"),
        ("a.csv", "text,label\nwe,0\n", {"target": "text", "text": 0}, "both the text and"),
        ("a.csv", "text,label\nwe,0\n", {"unit": "line"}, "applies only to plain text"),
        ("a.csv", "text,label\nwe,0\n", {"target": 1, "task": "next-token"}, "the text itself"),
        ("a.csv", "text,label\nwe, it,0\n", {}, "Row 2 has more cells"),
        ("a.csv", 'text,label\n"we" it,0\n', {}, "Line 2 has a quote.*dataset.quoted"),
        ("a.csv", 'text,label\n"we,0\nit,1\n', {}, "Line 2 has a quote"),
        ("a.csv", "we see,0\nit is, red,1\nwe,0\n", {"text": 0}, "Row 2 has 3 cells"),
        ("a.csv", "q,a\nwe see,it is\n", {}, "Set dataset.text"),
        ("a.csv", "text,label\n", {}, "no texts"),
        ("a.csv", "text,y\nwe,1\nit,2\nTotal,3\n", {"target": "y"}, "looks like a summary"),
        ("a.csv", "review,body\n1,we see\n2,it is\n", {}, "Set dataset.text"),
        ("a.csv", "", {}, "no texts"),
        ("a.tsv", "we see\t0\nit is\t1\n", {"target": "label"}, "No header names"),
        ("a.tsv", "we see\tpost\nit is\tcomment\nwe\tpost\n", {}, "Row 2 could be the header"),
        ("a.tsv", "we see\tcomment\nit is\tcomment\n", {}, "Row 1 could be the header"),
        ("a.jsonl", '{"text": "we"}\n\n{"text": "it}\n', {}, "Line 3 is not JSON"),
        ("a.jsonl", '["we"]\n', {}, "Line 1 must be one object"),
        (
            "a.jsonl",
            '{"text": "we"}\n{"label": 1}\n',
            {},
            "Row 2, column 'text': the text is empty",
        ),
        ("a.jsonl", '{"text": ["we"]}\n', {}, "Row 1.*no text"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', {}, "half of a Unicode"),
        ("a.jsonl", '{"text": "we", "y": [1]}\n', {"target": "y"}, "a target is one value"),
        ("a.jsonl", '{"text": "we"}\n', {"header": True}, "applies only to CSV"),
        ("a.txt", "\n \n", {}, "is empty"),
    ],
)
def test_a_mistake_is_named(load, saved, name, content, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        load(saved(name, content), **settings)
    assert name in str(caught.value) or "dataset." in str(caught.value)


def test_a_folder_gives_classes_clients_and_splits(load, saved, tmp_path):
    for at, (text, label, user) in enumerate(FRAME.to_numpy()):
        saved(f"all/{'train' if at < 16 else 'test'}/{user}/{label}/{at:02}.txt", text + "\n")
    saved("all/train/.hidden.txt", "")
    assert isinstance(DATASETS.resolve(tmp_path / "all"), TextDataset)
    data = load(tmp_path / "all", target="subfolder")
    labels = [data.class_names[label] for label in data.row_labels]
    found = zip(data.inputs.decode(data.train.tokens), labels, data.column("folder"), strict=True)
    assert sorted(found) == sorted(map(tuple, FRAME[:16].to_numpy()))
    assert sorted(data.inputs.decode(data.test.tokens)) == sorted(TEXTS[16:])
    saved("all/train/a/photo.png", "")
    assert not isinstance(DATASETS.resolve(tmp_path / "all"), TextDataset)
    assert "left out (1)" in load(tmp_path / "all").caveats[0]


def test_clients_whose_names_differ_only_in_case_are_asked_about(load):
    frame = FRAME.assign(user=["Bo", "bo"] * 10)
    with pytest.raises(InputError, match="also spelt"):
        load(frame).column("user")
    assert set(load(frame, categorical="user").column("user")) == {"Bo", "bo"}


def test_a_text_file_is_cut_into_lines_or_paragraphs(saved):
    path = saved("a.txt", "we see\nit\n \n\nthe end\n")
    assert [row[0] for row in rows_of(path)] == ["we see", "it", "the end"]
    assert [row[0] for row in rows_of(path, unit="paragraph")] == ["we see\nit", "the end"]


def test_a_hugging_face_dataset_keeps_its_class_numbers_and_its_order(load, tiny_model):
    datasets = pytest.importorskip("datasets")
    kinds = {"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=[*"zyx"])}
    columns = {"sentence": TEXTS, "label": [2, 0] * 10}
    whole = datasets.Dataset.from_dict(columns, datasets.Features(kinds)).shuffle(seed=0)
    splits = datasets.DatasetDict(train=whole.select(range(15)), test=whole.select(range(15, 20)))
    data = load(splits, target="label")
    assert data.class_names == [*"zyx"]
    assert data.row_labels.tolist() == list(splits["train"]["label"])
    assert data.inputs.decode(data.test.tokens) == list(splits["test"]["sentence"])
    for bare in (whole, splits, (splits["train"], splits["test"])):
        assert isinstance(FederationConfig(dataset=bare, model="mlp").dataset, TextDataset)
    with pytest.raises(InputError, match="labels are hidden"):
        load((whole, whole.map(lambda _: {"label": -1})), target="label")
    with pytest.raises(InputError, match="IterableDataset"):
        load(whole.to_iterable_dataset())


def test_truncation_is_counted_and_keeps_the_special_tokens(load):
    lengths = [len(text.split()) for text in TEXTS]
    data = load(FRAME, family="distilbert", target="label", max_length=7)
    assert data.facts["truncated_texts"] == sum(length > 5 for length in lengths) > 0
    assert data.facts["truncated_tokens"] == sum(max(length - 5, 0) for length in lengths)
    assert f"{data.facts['truncated_texts']} of 20 texts were cut to 7" in data.caveats[0]
    last = data.train.tokens.gather(1, data.train.lengths[:, None] - 1)
    assert (last == tiny_tokenizer("distilbert").sep_token_id).all()


def test_only_a_whole_text_gets_the_end_token(load):
    data, tokenizer = load(FRAME, "next-token", max_length=6), tiny_tokenizer()
    for row, ids in zip(
        data.train.tokens, tokenizer(FRAME.text[~data.held_out].tolist())["input_ids"], strict=True
    ):
        assert row[row >= 0].tolist() == [*ids, tokenizer.eos_token_id][:6]
    assert data.output_size(TASKS.resolve("next-token")) == len(tokenizer)
    assert data.inputs.encode(FRAME.text[~data.held_out], with_end=True).equal(data.train.tokens)


def test_the_target_decides_the_task_and_a_stored_config_keeps_it(load, saved):
    path = saved("a.jsonl", FRAME.to_json(orient="records", lines=True))
    for given, name in (({}, "next-token"), ({"task": "classification"}, "classification")):
        config = FederationConfig(dataset=path, model="mlp", **given)
        assert TASKS.name_of(config.task) == name
        assert FederationConfig(**json.loads(config.model_dump_json())) == config
    assert "labels are not used" in load(path).caveats[0]
    assert not load(path, "next-token").caveats


def test_a_tokenizer_that_cannot_be_had_is_named(load, tiny_model, tmp_path, monkeypatch):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    for source in ("nobody/nothing", tmp_path):
        with pytest.raises(InputError, match=r"tokenizer .* cannot be loaded"):
            load(FRAME, tokenizer=source)
    with pytest.raises(InputError, match="this model brings none"):
        load(FRAME, tokenizer=None)
    with pytest.raises(InputError, match="names no tokenizer"):
        TextInput().decode(torch.zeros(1, 1))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r'pip install ".\[text\]"'):
        load(FRAME)


def test_the_contracts_hold(tiny_model):
    frame = FRAME.assign(stars=range(20), new=[0, 1] * 10, old=[0, 0, 1, 1] * 5)
    targets = {"classification": "label", "regression": "stars", "multilabel": ["new", "old"]}
    for task, target in {**targets, "next-token": ()}.items():
        check_dataset(TextDataset(train=frame, tokenizer=tiny_model(), target=target), task)
    dataset = TextDataset(train=frame, tokenizer=tiny_model())
    check_partition(ByColumn(column="user"), dataset, task="next-token")
