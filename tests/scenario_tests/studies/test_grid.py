"""How a study's file becomes cells, and how its mistakes are named."""

import pytest
from small_study import NASTY

import scenarios
from harness import InputError
from scenarios.studies.cells import expand


def test_every_setup_has_one_control_without_any_defence():
    config = scenarios.StudyConfig(
        federation={"compressor": "topk", "error_feedback": True},
        grid={
            "algorithm": ["fedavg", "FedProx"],
            "defence": ["clip", "dp-sgd"],
            "optimizer": "adam",
        },
    )
    cells = expand(config)
    assert [cell.title.removeprefix("digits, cnn, ") for cell in cells[3:]] == [
        "fedprox, adam 0.001, dense, none",
        "fedprox, adam 0.001, topk with feedback, clip",
        "fedprox, adam 0.001, topk with feedback, dp-sgd",
    ]
    assert [cell.control for cell in cells] == [None, cells[0], cells[0], None, cells[3], cells[3]]


def test_compressors_and_defences_can_vary_apart():
    grid = {"compressor": ["sign", "cast"], "defence": ["none", "clip"], "cross": False}
    titles = [cell.title.split(", ", 4)[-1] for cell in expand(scenarios.StudyConfig(grid=grid))]
    assert titles == ["dense, none", "sign, none", "cast, none", "dense, clip"]


def test_a_dry_run_lists_the_cells_and_writes_nothing(copied, command):
    printed = command("study", copied / "study.toml", "--dry-run", "--out", copied / "new")
    assert "3 cells, 6 runs" in printed
    assert NASTY in printed
    assert not (copied / "new").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[grid]\ncompresor = ["topk"]',
            "grid.compresor: no such setting. Did you mean 'compressor'",
        ),
        ('[grid]\nalgorithm = ["fedavgg"]', "grid.algorithm: There is no strategy named 'fedavgg'"),
        ('[grid]\ncompressor = [{name = "topk", ratio = 2}]', "grid.compressor.ratio: must be"),
        ('[grid]\ndefence = [{name = "noise", sd = 2}]', "grid.defence.0.sd: no such setting"),
        ('[grid]\ndataset = ["digits", "digts"]', "Did you mean 'digits'"),
        ('[grid]\nmodel = "convnet"\ndefence = "dp-sgd"', "Use GroupNorm"),
        ('[grid]\ncompressor = ["topk", "TopK"]', "two cells are both called"),
        ('[grid]\ncompressor = ["topk", {name = "topk", ratio = 0.01}]', "repeats"),
        ("[grid]\nseed = [1, 1]", "grid.seed: a seed is given twice"),
        (f"[grid]\nseed = {list(range(1001))}", "the limit is 1,000"),
        ('[federation]\nmodel = "mlp"\n[grid]\nmodel = "cnn"', "sets this too"),
        ("[federation]\nround = 3", "federation.round: no such setting"),
        ('[federation]\nengine = "ray"', "federation.engine"),
        ("[attack]\nseconds = 0", "attack.seconds"),
        ('[attack]\nmethod = "graph-recovery"', "attack.method: This attack rebuilds a graph"),
        ('[attack]\nmethod = "closed-form"', "attack.method: No linear layer"),
        (
            'grid.dataset = "generated-graph"\nattack.method = "dlg"',
            "attack.method: Gradient matching rebuilds images",
        ),
        ('[grid]\ndefence = {name = "none", std = 1}', '"none" takes no settings'),
        ('[grid]\ndefence = {name = "dp-sgd", clip = 0}', "grid.defence.clip: must be"),
        ('[grid]\noptimizer = {name = "sgd", optimizer = "adam"}', "either name or optimizer"),
        (
            '[grid]\ncompressor = {name = "quantize", bits = 1, error_feedback = true}',
            "grid.compressor.error_feedback: the residual",
        ),
        ('federation.compressor = "topk"\ngrid = {defence = "clip", cross = false}', "grid.cross"),
        ("[grid]\nbatch_size = [1, 2]", "Did you mean 'training.batch_size'"),
        ("[grid]\ntraining.batch_size = [0]", "grid.training.batch_size: must be"),
        ("[grid]\npartition.alpha = [0.1]", "grid.partition.alpha: no such setting"),
        ("[grid]\nclients = []", "grid.clients: an axis needs at least one value"),
        ("[grid]\nengine = ['ray']", "grid.engine: a study runs each cell embedded"),
        ("[grid]\ndefence.std = [1, 2]", "list the defences whole"),
        ("grid.attack.seconds = [1, 0]", "grid.attack.seconds: must be"),
        ("grid.attack.seed = [1, 2]\nattack.seed = 1", "[attack] sets this too"),
        ("grid.attack.seconds = [1, 1.0]", "repeats"),
        ("grid.rounds = [1]\ngrid.own = [{label = 'a', rounds = 2}]", "grid.rounds sets rounds"),
        ("grid.seed = [1]\ngrid.own = [{label = 'a', seed = 2}]", "grid.own.seed: grid.seed sets"),
        ("grid.own = [{label = 'a', round = 2}]", "grid.own.round: no such setting"),
        ("audit = false\nattack.seconds = 1", "attack.seconds: nothing is attacked"),
        ("attack = {seconds = 'none', clock = 'cpu'}", "attack.clock: a fixed amount"),
        ('plugins = ["gone.py"]', "gone.py does not exist"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_its_key_before_any_compute(text, message, refused, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    assert message in refused("study", tmp_path / "study.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_jobs_must_be_positive(tmp_path):
    with pytest.raises(InputError, match="jobs"):
        scenarios.study(scenarios.StudyConfig(), tmp_path, jobs=0)


def test_capture_settings_join_the_default_rounds():
    (cell,) = expand(scenarios.StudyConfig(federation={"capture": {"grants": ["labels"]}}))
    assert cell.settings["capture"] == {"rounds": [1, 10], "count": 2, "grants": ["labels"]}


def test_an_optimizer_shows_the_settings_that_a_graph_brings():
    grid = {"dataset": "generated-graph", "optimizer": ["SGD", {"name": "sgd", "weight_decay": 0}]}
    labels = [cell.labels["optimizer"] for cell in expand(scenarios.StudyConfig(grid=grid))]
    assert labels == ["sgd 2 weight_decay=0.001", "sgd 2"]
