import pytest

from harness import InputError, LocalTraining
from scenarios.cli.settings import gather

TOML = """Rounds = 3
dataset = "mes données/images"

[compressor]
name = "TopK"
ratio = 0.5
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, tmp_path):
    (tmp_path / "mes données" / "images").mkdir(parents=True)
    (tmp_path / "run.toml").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    assert gather(tmp_path / "run.toml", {}, None) == {
        "rounds": 3,
        "dataset": str(tmp_path / "mes données" / "images"),
        "compressor": {"name": "TopK", "ratio": 0.5},
    }


def test_flags_override_the_file_and_set_overrides_both(tmp_path):
    (tmp_path / "run.toml").write_text(TOML, encoding="utf-8")
    flags = {"rounds": 4, "compressor": "topk", "seed": None}
    settings = gather(tmp_path / "run.toml", flags, ["rounds=5", "training.epochs = 2"])
    assert (settings["rounds"], settings["training"]) == (5, {"epochs": 2})
    assert settings["compressor"]["ratio"] == 0.5
    assert "seed" not in settings
    assert gather(tmp_path / "run.toml", {"compressor": "dense"}, None)["compressor"] == "dense"


@pytest.mark.parametrize(
    ("text", "flags", "overrides"),
    [
        ("compressor.ratio = 0.5", {"compressor": "topk"}, []),
        ('compressor = { name = "topk", ratio = 0.5 }', {"compressor": "Top-K"}, []),
        ('compressor = "sign"', {}, ["compressor.ratio=0.5", "compressor=topk"]),
        ('compressor = "sign"', {}, ["compressor.ratio=0.5", "compressor.name=topk"]),
        ('compressor = "topk"', {}, ["compressor={ratio=0.5}"]),
        ('[compressor]\rname = "topk"\rratio = 0.5\r', {}, []),
    ],
)
def test_naming_a_component_never_drops_its_settings(text, flags, overrides, tmp_path):
    (tmp_path / "run.toml").write_text(text, newline="")
    settings = gather(tmp_path / "run.toml", flags, overrides)
    assert settings == {"compressor": {"name": "topk", "ratio": 0.5}}


def test_set_keeps_the_rate_that_a_flag_gave():
    flags = {"training.optimizer.learning_rate": 0.5}
    settings = gather(None, flags, ["training={epochs=2}", "training.optimizer=adam"])
    optimizer = {"optimizer": "adam", "learning_rate": 0.5}
    assert settings == {"training": {"epochs": 2, "optimizer": optimizer}}
    assert LocalTraining(optimizer="adam").optimizer.learning_rate == 0.001


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\n", "is empty"), ("rounds =\xa03", "no-break space"), ("```toml\n```", "backticks")],
)
def test_a_config_that_was_pasted_or_lost_is_refused_with_the_cause(text, cause, tmp_path):
    (tmp_path / "run.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        gather(tmp_path / "run.toml", {}, None)


def test_a_name_may_start_with_a_tilde(tmp_path):
    (tmp_path / "run.toml").write_text('data = "~old data"')
    assert gather(tmp_path / "run.toml", {}, None) == {"data": str(tmp_path / "~old data")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compressor", "topj"], "Did you mean 'topk'"),
        (["--set", "rounds"], "KEY=VALUE"),
        (["--set", "epochs=2"], "Did you mean 'training.epochs'"),
        (["--set", "rounds.x=1", "--set", "rounds=3"], "rounds: must be a valid integer"),
        (["--lr", "nan"], "training.optimizer.learning_rate"),
        (["--device", "gpu"], "device: 'gpu'"),
        (["--dataset", "no/such"], "does not exist"),
        (["--clients", "5000"], "cannot share"),
        (["--capture", "1", "--capture-client", "10"], "client 10 takes no part"),
        (["missing.toml"], "missing.toml cannot be read"),
    ],
)
def test_a_mistake_exits_with_2_before_anything_is_written(refused, arguments, message, tmp_path):
    assert message in refused("federate", *arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_set_gives_the_last_named_component_all_its_settings():
    settings = gather(None, {}, ["model.width=8", "model=mlp", "model=cnn"])
    assert settings == {"model": {"name": "cnn", "width": 8}}
