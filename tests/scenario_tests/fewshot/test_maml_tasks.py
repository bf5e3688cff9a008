"""Sources of few-shot tasks: what they draw, and what they refuse."""

import itertools
import shutil
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness.core.errors import InputError
from harness.data.dataset import DATASETS
from harness.modalities.images.datasets.folders import class_files
from harness.modalities.images.datasets.omniglot import read_characters
from scenarios.fewshot.config import MamlConfig
from scenarios.fewshot.sources.episodes import ImageEpisodes, split_classes
from scenarios.fewshot.tasks import SPLITS, TaskShape

PARTS = ("images_background", "images_evaluation")


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def write_classes(folder, names, count=4, mode="L"):
    rng = np.random.default_rng(0)
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(256, size=(8, 8), dtype=np.uint8)
            Image.fromarray(pixels).convert(mode).save(folder / name / f"{index}.png")
    return folder


def write_omniglot(root):
    """Four characters in each part, every drawing a black bar on white."""
    page = Image.new("1", (105, 105), 1)
    page.paste(0, (0, 50, 105, 52))
    for part, character, drawer in itertools.product(PARTS, range(4), range(6)):
        folder = root / "omniglot-py" / part / f"Alphabet_{part[7]}" / f"character{character}"
        folder.mkdir(parents=True, exist_ok=True)
        page.save(folder / f"{drawer}.png")
    return root


def load(path, ways=2, **options):
    config = MamlConfig(dataset={"name": path, "size": 8, **options}, ways=ways)
    return config.dataset.load(path.parent, config.task_shape)


def class_names(tasks):
    return tasks.facts(None)["classes"]


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """Stands in for a machine with no network, and lists what was asked for."""
    asked = []

    def download_url(url, root, filename, md5):
        asked.append(url)
        if not Path(root, filename).exists():
            raise urllib.error.URLError("no route")

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download_url)
    return asked


def test_sinusoid_support_and_queries_lie_on_one_wave():
    config = MamlConfig(shots=4, queries=6)
    tasks = config.dataset.load(Path(), config.task_shape)
    (x, y), (query_x, query_y) = tasks.sample("train", 30, seeded())
    assert (x.shape, query_y.shape) == ((30, 4, 1), (30, 6, 1))
    basis, query_basis = (torch.cat([p.sin(), p.cos()], 2).double() for p in (x, query_x))
    weights = torch.linalg.lstsq(basis, y.double()).solution
    torch.testing.assert_close(query_basis @ weights, query_y.double(), atol=1e-3, rtol=0)
    amplitudes = weights.norm(dim=(1, 2))
    assert 0.1 <= amplitudes.min() < 1 < 4 < amplitudes.max() <= 5


@pytest.mark.parametrize("split", SPLITS)
def test_a_task_keeps_to_its_split_and_repeats_no_image(split):
    # An image's brightness is ten times its class plus its place, so it survives any turn or shift.
    images = {
        f"{label:02}": (10 * label + torch.arange(5 + label % 4)).byte().view(-1, 1, 1, 1)
        for label in range(15)
    }
    classes = split_classes({k: x.expand(-1, 1, 4, 4) for k, x in images.items()}, 4, 5, seed=0)
    assert [len(part) for part in classes.values()] == [6, 4, 5]
    assert sorted(name for part in classes.values() for name in part) == list(images)

    tasks = ImageEpisodes(classes, TaskShape(3, 2, 1, 3), turn=True, shift=1)
    (x, y), (query_x, query_y) = tasks.sample(split, 200, seeded())
    assert query_x.shape == (200, 3 if split == "train" else 9, 1, 4, 4)
    drawn = (torch.cat([x, query_x], 1)[:, :, 0, 0, 0] * 255).round().long()
    assert set(drawn.flatten().tolist()) == {
        int(value) for name in classes[split] for value in images[name].flatten()
    }
    for task, labels in zip(drawn, torch.cat([y, query_y], 1), strict=True):
        assert len(task.unique()) == len(task)
        pairs = set(zip(labels.tolist(), (task // 10).tolist(), strict=True))
        assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())) == 3


def test_only_training_classes_turn_and_all_images_of_one_turn_alike():
    pattern = torch.arange(9, dtype=torch.uint8).view(1, 1, 3, 3).expand(4, -1, -1, -1)
    classes = {split: {"a": pattern, "b": pattern} for split in SPLITS}
    tasks = ImageEpisodes(classes, TaskShape(2, 1, 1, 1), turn=True)
    (support, _), (query, _) = tasks.sample("train", 100, seeded())
    assert torch.equal(support, query)
    assert len(support.flatten(0, 1).unique(dim=0)) == 8
    (support, _), _ = tasks.sample("test", 100, seeded())
    assert torch.equal(support, (pattern[0] / 255).expand_as(support))


def test_shifts_reach_as_far_as_asked_in_training_alone():
    dot = torch.zeros(2, 3, 7, 9, dtype=torch.uint8)
    dot[:, :, 3, 4] = 255
    classes = {split: {"a": dot, "b": dot} for split in SPLITS}
    tasks = ImageEpisodes(classes, TaskShape(2, 1, 1, 1), shift=1)

    def places(split):
        (images, _), _ = tasks.sample(split, 100, seeded())
        return {tuple(place) for place in images.nonzero()[:, -2:].tolist()}

    assert places("train") == set(itertools.product((2, 3, 4), (3, 4, 5)))
    assert places("validation") == {(3, 4)}


def test_a_folder_is_split_by_its_own_seed_and_may_mix_grey_with_colour(tmp_path):
    write_classes(tmp_path, ["train", "bus", "car", "van", "tram"])
    write_classes(tmp_path, ["boat", "test"], mode="RGB")
    tasks = load(tmp_path)
    assert tasks.input_shape == (3, 8, 8)
    assert [len(names) for names in class_names(tasks).values()] == [3, 2, 2]
    assert class_names(load(tmp_path)) == class_names(tasks)
    assert class_names(load(tmp_path, split_seed=1)) != class_names(tasks)


def test_split_folders_with_different_classes_are_the_split(tmp_path):
    for folder, names in {"Train": "ab", "val": "cd", "test": "ef"}.items():
        write_classes(tmp_path / folder, names)
    expected = {"train": ["a", "b"], "validation": ["c", "d"], "test": ["e", "f"]}
    assert class_names(load(tmp_path)) == expected
    with pytest.raises(InputError, match=r"dataset\.test_classes: the folders .* fix the split"):
        load(tmp_path, test_classes=2)
    with pytest.raises(InputError, match="needs 3 classes, and the train split has 2"):
        load(tmp_path, ways=3)
    write_classes(tmp_path / "extra", "g")
    with pytest.raises(InputError, match="extra has no place"):
        load(tmp_path)


@pytest.mark.parametrize("second", ["testing", "val"])
def test_two_split_folders_keep_the_held_out_classes_out_of_training(tmp_path, second):
    write_classes(tmp_path / "train", "abcde")
    write_classes(tmp_path / second, "xyz")
    names = class_names(load(tmp_path, split_seed=1))
    assert names["test"] == list("xyz")
    assert len(names["validation"]) == 2
    assert sorted(names["train"] + names["validation"]) == list("abcde")
    with pytest.raises(InputError, match="fix the split"):
        load(tmp_path, test_classes=2)


def test_a_bare_name_is_a_folder_here_or_in_the_data_folder(tmp_path, monkeypatch):
    birds = write_classes(tmp_path / "birds", "a")
    assert MamlConfig(dataset="birds", data=tmp_path).dataset.path == Path("birds")
    with pytest.raises(InputError, match="Did you mean 'omniglot'"):
        MamlConfig(dataset="omniglott", data=tmp_path)
    monkeypatch.chdir(tmp_path)
    assert MamlConfig(dataset="birds").dataset.path == birds.resolve()


def test_split_folders_that_share_classes_are_pooled(tmp_path):
    for folder in ("train", "test"):
        write_classes(tmp_path / folder, "abcdef", count=2)
    names = class_names(load(tmp_path))
    assert sorted(itertools.chain(*names.values())) == list("abcdef")


def test_a_folder_too_small_for_the_tasks_is_refused(tmp_path):
    write_classes(tmp_path, "abcdef")
    with pytest.raises(InputError, match="has 6 classes, and 3-way tasks need 9"):
        load(tmp_path, ways=3)
    with pytest.raises(InputError, match=r"dataset\.shift"):
        load(tmp_path, shift=8)
    (tmp_path / "c" / "0.png").unlink()
    with pytest.raises(InputError, match="'c' has 3 images, and a task needs 4"):
        load(tmp_path)


def test_omniglot_is_read_without_its_archives_as_white_ink(tmp_path, fetched):
    characters = read_characters(write_omniglot(tmp_path), 28)
    assert fetched == []
    assert len(characters) == 8
    drawings = characters["Alphabet_e/character3"]
    assert drawings.shape == (6, 1, 28, 28)
    # A stroke thinner than a pixel keeps its ink.
    assert drawings.float().mean() / 255 == pytest.approx(2 / 105, rel=0.05)

    federated = DATASETS.build("omniglot").load(tmp_path)
    assert (len(federated.train), len(federated.test)) == (40, 8)
    assert federated.class_names == list(characters)


def test_missing_omniglot_says_where_to_put_it_and_then_finds_it_there(tmp_path, fetched):
    root = tmp_path / "data"
    with pytest.raises(InputError, match=r"no route.*images_background\.zip") as refusal:
        read_characters(root, 28)
    assert str(root / "omniglot-py") in str(refusal.value)

    source = write_omniglot(tmp_path / "elsewhere") / "omniglot-py"
    for part in PARTS:
        shutil.make_archive(root / "omniglot-py" / part, "zip", source, part)
    assert len(read_characters(root, 28)) == 8
    assert [url.rpartition("/")[2] for url in fetched[1:]] == [f"{part}.zip" for part in PARTS]


def test_real_omniglot_is_split_as_documented(public_data, monkeypatch):
    root = public_data("omniglot-py").parent

    def two_drawings(folder):
        return {name: files[:2] for name, files in class_files(folder).items()}

    monkeypatch.setattr("harness.modalities.images.datasets.omniglot.class_files", two_drawings)
    tasks = MamlConfig(dataset="omniglot").dataset.load(root, TaskShape(5, 1, 1, 1))
    names = class_names(tasks)
    assert [len(part) for part in names.values()] == [1100, 100, 423]
    assert len(set(itertools.chain(*names.values()))) == 1623
    (images, _), _ = tasks.sample("test", 20, seeded())
    assert 0.04 < images.mean() < 0.12
