import dataclasses
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
import torchvision
from torch import nn

from harness import ImageInput, InputError, Observation
from harness.core.plugins import load_file
from harness.models.architecture import MODELS, Blueprint

BUILT_IN = ["mlp", "lenet", "fedavg-cnn", "lenet-dlg", "resnet20", "vit"]


def blueprint(model, shape=(1, 8, 8), classes=10):
    return Blueprint(architecture=model, inputs=ImageInput(shape), classes=classes)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 17, 45), (2, 1, 3)])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_model_fits_any_image_size(name, shape):
    assert blueprint(name, shape, 7).build()(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("mlp", (1, 28, 28), 199_210),
        ("LeNet", (1, 28, 28), 61_706),
        ("lenet", (3, 32, 32), 62_006),
        ("fedavg-cnn", (1, 28, 28), 1_663_370),
        ("lenet_dlg", (3, 32, 32), 15_826),
        ("ResNet-20", (3, 32, 32), 269_722),
        ("resnet32", (3, 32, 32), 464_154),
        ("resnet56", (3, 32, 32), 853_018),
    ],
)
def test_sizes_are_the_published_ones(name, shape, parameters):
    assert size(blueprint(name, shape).build()) == parameters


@pytest.mark.parametrize("widths", [5, [5], "5"])
def test_an_mlp_starts_with_a_linear_layer_and_a_relu(widths):
    model, images = blueprint({"name": "mlp", "widths": widths}).build(), torch.randn(2, 1, 8, 8)
    first, first_bias, head, head_bias = model.parameters()
    hidden = (images.flatten(1) @ first.T + first_bias).relu()
    assert hidden.shape == (2, 5)
    torch.testing.assert_close(model(images), hidden @ head.T + head_bias)


def test_the_sigmoid_lenet_starts_uniform():
    weights = nn.utils.parameters_to_vector(blueprint("lenet-dlg").build().parameters()).detach()
    assert weights.abs().max() <= 0.5
    assert weights.var().item() == pytest.approx(1 / 12, rel=0.05)


@pytest.mark.parametrize(("norm", "mixes"), [("batch", True), ("group", False), ("none", False)])
def test_only_batch_norm_mixes_examples(norm, mixes):
    model, images = blueprint({"name": "resnet20", "norm": norm}).build(), torch.randn(4, 1, 8, 8)
    assert torch.allclose(model(images)[:2], model(images[:2]), atol=1e-4) != mixes


@pytest.mark.parametrize(
    "name", ["ResNet18", "mobilenet-v3-small", "googlenet", "regnet_x_400mf", "vit_b_16"]
)
def test_torchvision_models_take_grey_images_and_any_classes(name):
    with torch.device("meta"):
        model = blueprint(name, (1, 32, 32), 7).build()
        assert model(torch.rand(2, 1, 32, 32)).shape == (2, 7)


def test_a_torchvision_model_takes_torchvisions_weights():
    reference = torchvision.models.squeezenet1_1(num_classes=10).eval()
    model, images = blueprint("squeezenet1_1", (3, 32, 32)).build(), torch.rand(1, 3, 32, 32)
    model.eval().load_state_dict(reference.state_dict())
    assert torch.equal(model(images), reference(images))


@pytest.mark.parametrize("name", [*BUILT_IN, "squeezenet1_1"])
def test_an_observation_rebuilds_its_model(tmp_path, name):
    plan, images = blueprint(name, (1, 32, 32)), torch.rand(1, 1, 32, 32)
    model = plan.build(seed=5).eval()
    gradient = {name: torch.ones_like(weight) for name, weight in model.named_parameters()}
    observation = Observation.from_gradient(model, gradient, plan.inputs)
    dataclasses.replace(observation, blueprint=plan).save(tmp_path / "seen")
    assert torch.equal(Observation.load(tmp_path / "seen").model(images), model(images))


@pytest.mark.parametrize(("name", "nearest"), [("lenett", "lenet"), ("alexnt", "alexnet")])
def test_a_misspelt_name_gets_the_nearest_choice(name, nearest):
    with pytest.raises(InputError, match=f"Did you mean '{nearest}'"):
        MODELS.resolve(name)


OWN_FILE = """
from __future__ import annotations
import dataclasses, math, torch
from torch import nn
from widths import WIDTH

torch.manual_seed(torch.randint(99, ()))

@dataclasses.dataclass
class Settings:
    width: int = WIDTH

class Net(nn.Sequential):
    def __init__(self, shape, num_classes=2):
        super().__init__(nn.Flatten(), nn.Linear(math.prod(shape), WIDTH))
        self.append(nn.Linear(WIDTH, num_classes))
        self.settings = Settings()

def plain(): return nn.Linear(2, 3)
def forgetful(): nn.Linear(2, 3)
def needy(depth): pass
def broken(): return 1 / 0
"""


def write_project(folder, width=4):
    folder.mkdir()
    (folder / "widths.py").write_text(f"WIDTH = {width}")
    (folder / "unused.py").write_text("")
    (folder / "json.py").write_text(OWN_FILE)
    return folder / "json.py"


@pytest.fixture
def own_file(tmp_path):
    return write_project(tmp_path / "mes modèles")


def test_a_factory_gets_the_keywords_that_it_names(own_file):
    assert blueprint(f"{own_file}:Net", classes=7).build()(torch.rand(2, 1, 8, 8)).shape == (2, 7)
    assert size(blueprint(f"{own_file}:plain").build()) == 9


def test_a_file_runs_once_and_disturbs_nothing(own_file):
    plan, state = blueprint(f"{own_file}:Net"), torch.get_rng_state()
    first, again, other = (plan.build(seed)[1].weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)
    assert load_file(own_file) is load_file(
        own_file.parent / ".." / own_file.parent.name / "json.py"
    )
    assert hasattr(sys.modules["json"], "loads")


def test_each_file_gets_its_own_siblings(tmp_path):
    files = [write_project(tmp_path / str(width), width) for width in (3, 5)]
    assert [load_file(file).Settings().width for file in files] == [3, 5]


def test_a_stored_path_holds_in_another_folder(own_file, monkeypatch):
    monkeypatch.chdir(own_file.parent)
    stored = MODELS.describe(MODELS.resolve("json.py:Net"))
    monkeypatch.chdir(own_file.parent.parent)
    assert MODELS.resolve(stored).source_files() == [own_file, own_file.with_name("widths.py")]
    assert MODELS.resolve(stored).runs_user_code
    assert MODELS.resolve("mlp").source_files() == []


def test_a_drive_letter_is_part_of_the_path():
    model = MODELS.resolve(r"C:\models\net.py:make")
    assert str(model.path).endswith(r"C:\models\net.py")
    assert model.factory == "make"


def test_a_fresh_process_unpickles_a_model_and_imports_no_torchvision(own_file):
    code = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer).settings); "
        "import harness.data, harness.models; print('torchvision' in sys.modules)"
    )
    model = pickle.dumps(blueprint(f"{own_file}:Net").build())
    worker = subprocess.run([sys.executable, "-c", code], input=model, capture_output=True)
    assert worker.stdout.split() == [b"Settings(width=4)", b"False"], worker.stderr


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", r"json\.py:NAME"),
        (".py:Net", "does not exist"),
        (":plane", "has no 'plane'. Did you mean 'plain'"),
        (":WIDTH", "not a function or a class"),
        (":forgetful", "returned NoneType, not an nn.Module"),
        (":needy", "needs the argument 'depth'"),
        (":broken", r"ZeroDivisionError.*\(line 22\)"),
    ],
)
def test_a_wrong_factory_is_explained(own_file, ending, message):
    with pytest.raises(InputError, match=message):
        blueprint(f"{own_file}{ending}").build()


@pytest.mark.parametrize("code", ["def (", "import not_installed", "raise SystemExit(1)"])
def test_a_file_that_fails_names_the_line_and_can_be_mended(tmp_path, code):
    (tmp_path / "net.py").write_text(f"\n{code}")
    with pytest.raises(InputError, match=r"net\.py cannot be loaded: .*line 2"):
        load_file(tmp_path / "net.py")
    (tmp_path / "net.py").write_text("x = 1")
    assert load_file(tmp_path / "net.py").x == 1


def test_a_module_from_python_is_copied():
    module = nn.Linear(2, 3)
    for source in (module, lambda: module):
        built = blueprint(source).build()
        assert torch.equal(built.weight, module.weight)
        assert built.weight.data_ptr() != module.weight.data_ptr()
    with pytest.raises(InputError, match="Pass one from Python"):
        MODELS.resolve(MODELS.describe(MODELS.resolve(module)))


def test_a_partial_keeps_its_keywords():
    def make(in_channels, classes):
        return nn.Linear(in_channels, classes)

    assert blueprint(partial(make, classes=12)).build().weight.shape == (12, 1)


def test_lazy_layers_get_their_shapes_in_the_copy():
    module = nn.Sequential(nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(10))
    built = blueprint(module).build()
    assert built[2].weight.shape == (10, 64)
    assert built[0].training
    assert built[0].num_batches_tracked == 0
    assert module[0].has_uninitialized_params()
    module[1].spare = nn.LazyLinear(2)
    with pytest.raises(InputError, match=r"'1\.spare\.weight' .* is lazy"):
        blueprint(module).build()


def test_the_suffix_may_be_in_capitals(own_file):
    file = own_file.rename(own_file.with_name("NET.PY"))
    assert size(blueprint(f"{file}:plain").build()) == 9
