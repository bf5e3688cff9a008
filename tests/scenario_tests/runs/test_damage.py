"""A damaged file is refused by name, with the way on, before anything changes."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from federations import TOP_K_WITH_FEEDBACK, tiny

import scenarios
from harness import InputError
from harness.core.storage import append, write_files

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1" / "run"
MAML = {"iterations": 4, "meta_batch": 2, "validation_tasks": 2, "test_tasks": 2, "curve_steps": 0}
STUDY = """
[federation]
clients = 2
rounds = 2
max_examples = 1
model = { width = 2 }
capture = { rounds = [1], count = 1 }
[attack]
seconds = 0.05
"""


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def rewriting(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


HARM = {
    "emptied": rewriting(lambda data: b""),
    "halved": rewriting(lambda data: data[: len(data) // 2]),
    "flipped early": rewriting(lambda data: flipped(data, 12)),
    "flipped late": rewriting(lambda data: flipped(data, len(data) - 3)),
    "missing": Path.unlink,
}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    scenarios.federate(tiny(**TOP_K_WITH_FEEDBACK), root / "federate")
    scenarios.meta_train(scenarios.MamlConfig(**MAML), root / "maml")
    (root / "study.toml").write_text(STUDY)
    scenarios.study(root / "study.toml", root / "study")
    shutil.copytree(FORMAT_1, root / "format-1")
    return root


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: shutil.copytree(originals / name, tmp_path / name)


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("federate", "checkpoint/clients/1-2.safetensors"),
        ("federate", "checkpoint/server.safetensors"),
        ("federate", "rounds.jsonl"),
        ("maml", "checkpoint/training.safetensors"),
        ("maml", "rounds.jsonl"),
    ],
)
def test_a_resume_names_the_damaged_file(kind, file, harm, copy_of, refused):
    run = copy_of(kind)
    HARM[harm](run / file)
    before = contents(run)
    more = ["--rounds", 3] if kind == "federate" else []
    message = refused(kind, "--resume", *more, "--out", run)
    assert str(run / file) in message
    assert "--overwrite" in message
    assert contents(run) == before


def test_two_clients_files_that_were_swapped(copy_of, refused):
    clients = copy_of("federate") / "checkpoint" / "clients"
    first, second = clients / "0-2.safetensors", clients / "1-2.safetensors"
    held = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(held)
    assert str(first) in refused("federate", "--resume", "--out", clients.parents[1])


def test_another_runs_checkpoint(copy_of, refused, tmp_path):
    run = copy_of("federate")
    other = scenarios.federate(tiny(seed=1, **TOP_K_WITH_FEEDBACK), tmp_path / "other")
    shutil.copytree(other.path / "checkpoint", run / "checkpoint", dirs_exist_ok=True)
    assert "server.safetensors" in refused("federate", "--resume", "--out", run)


@pytest.mark.parametrize("harm", HARM)
def test_a_format_1_client_file_is_checked_too(harm, copy_of, refused):
    run = copy_of("format-1")
    HARM[harm](run / "checkpoint" / "clients" / "1-2.safetensors")
    before = contents(run)
    message = refused("federate", "--resume", "--rounds", 3, "--out", run)
    assert f"1-{'*' if harm == 'missing' else 2}.safetensors is damaged" in message
    assert contents(run) == before


@pytest.mark.parametrize("content", ["", '{"format_ver', "[]", "{}", '{"format_version": 1}'])
@pytest.mark.parametrize(
    "file", ["config.json", "provenance.json", "rounds.jsonl", "attacks/*/result.json"]
)
def test_a_report_and_an_attack_name_the_damaged_file(file, content, copy_of, refused):
    run = copy_of("format-1")
    (path,) = run.glob(file)
    path.write_text(content)
    for name in ("report", "invert"):
        message = refused(name, run)
        assert f"{path} is damaged" in message
        assert "delete it" in message.lower()


@pytest.mark.parametrize("kind", ["maml", "study"])
def test_a_report_names_empty_results(kind, copy_of, refused):
    run = copy_of(kind)
    (run / "results.json").write_text("")
    assert "results.json is damaged: it is empty" in refused("report", run)


@pytest.mark.parametrize("harm", ["emptied", "halved"])
@pytest.mark.parametrize("file", ["rounds.jsonl", "config.json", "attacks/*/result.json"])
def test_a_study_names_the_damaged_file_of_a_run(file, harm, originals, copy_of):
    study = copy_of("study")
    path = min(study.glob(f"runs/*/{file}"))
    HARM[harm](path)
    (row,) = scenarios.study(originals / "study.toml", study)
    assert f"{path} is damaged" in row["failures"]["0"]
    assert row["figures"] is None


def test_a_study_goes_on_once_its_damaged_config_is_deleted(originals, copy_of):
    study = copy_of("study")
    expected = json.loads((study / "results.json").read_text())["cells"]
    (study / "config.json").write_text("")
    with pytest.raises(InputError, match=r"config\.json is damaged.*Delete it"):
        scenarios.study(originals / "study.toml", study)
    (study / "config.json").unlink()
    assert scenarios.study(originals / "study.toml", study) == expected


@pytest.mark.parametrize("harm", HARM)
def test_overwrite_replaces_a_damaged_run_and_nothing_else(harm, copy_of, tmp_path):
    run = copy_of("format-1")
    HARM[harm](run / "config.json")
    mine = ["results.json", "attacks/notes.txt", "checkpoint/best.pt", ".draft.partial"]
    for name in mine:
        (run / name).write_text("mine")
    scenarios.federate(tiny(), run, overwrite=True)
    fresh = scenarios.federate(tiny(), tmp_path / "fresh").path
    assert contents(run) == contents(fresh) | {Path(name): b"mine" for name in mine}


@pytest.mark.parametrize("config", ["", "{", '{"hidden_size": 8}', '{"kind": "bert"}'])
def test_overwrite_leaves_another_programs_folder_alone(config, refused, tmp_path):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").write_text("theirs")
    before = contents(tmp_path)
    assert "config.json" in refused("federate", "--overwrite", "--out", tmp_path)
    assert contents(tmp_path) == before


def test_a_full_disk_names_the_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*/first'"):
        write_files({first: b"new", second: b"new"})
    assert contents(tmp_path) == {Path("first"): b"old"}
    with pytest.raises(OSError, match=r"No space left.*/first'"):
        append(first, "new")
