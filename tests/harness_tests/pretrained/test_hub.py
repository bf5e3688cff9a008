"""Downloads, from a stand-in for the hub that fills a real cache and opens no socket."""

import pytest

from harness import MODELS, InputError
from harness.pretrained.snapshot import locate

FIRST, SECOND = "a" * 40, "b" * 40


class NoSuchFileError(Exception):
    pass


class Hub:
    def __init__(self, cache):
        self.cache, self.main, self.commits, self.asked = cache, FIRST, {}, []

    def download(self, repository, name, revision=None):
        self.asked.append(name)
        commit, folder = revision or self.main, self.cache / "models--some--model"
        if name not in self.commits[commit]:
            raise NoSuchFileError(name)
        files = {f"snapshots/{commit}/{name}": self.commits[commit][name]}
        for path, content in (files | ({} if revision else {"refs/main": commit.encode()})).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return str(folder / "snapshots" / commit / name)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    import huggingface_hub as client

    hub = Hub(tmp_path)
    monkeypatch.setattr(client, "hf_hub_download", hub.download)
    monkeypatch.setattr(client.errors, "RemoteEntryNotFoundError", NoSuchFileError)
    monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path))
    return hub


def test_a_run_keeps_its_commit_when_the_branch_moves(hub):
    hub.commits = {
        commit: {"config.json": b"{}", "model.safetensors": commit.encode(), "own.py": b""}
        for commit in (FIRST, SECOND)
    }
    model = MODELS.resolve("hf:some/model")
    first = model.pinned()
    assert (first.revision, set(hub.asked)) == (FIRST, {"config.json", "model.safetensors"})

    hub.main = SECOND
    hub.download("some/model", "config.json")
    assert model.pinned().revision == SECOND
    hub.asked.clear()
    assert model.pinned(first.model_dump()) == first
    assert not hub.asked


def test_shards_are_fetched(hub):
    index = b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}'
    files = {"1.safetensors": b"1", "2.safetensors": b"2", "model.safetensors.index.json": index}
    hub.commits = {FIRST: {"config.json": b"{}", **files}}
    assert [file.read_bytes() for file in locate("some/model").files] == [b"1", b"2"]


def test_a_pickle_is_never_fetched(hub):
    hub.commits = {FIRST: {"config.json": b"{}", "pytorch_model.bin": b"pickle"}}
    with pytest.raises(InputError, match="Only safetensors are read"):
        locate("some/model")
    assert "pytorch_model.bin" not in hub.asked
