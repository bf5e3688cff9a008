import numpy as np
import pytest
import torch
from PIL import Image

from harness import InputError
from harness.data.dataset import DATASETS
from harness.modalities.images.datasets.files import read_images


def pixel(image, path, **options):
    image.save(path, **options)
    return read_images([path])[0, :, 0, 0].tolist()


def test_files_read_as_a_viewer_shows_them(tmp_path):
    assert pixel(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), tmp_path / "a.tif") == [255, 0, 0]
    assert pixel(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), tmp_path / "b.png") == [255] * 3
    assert pixel(Image.new("LA", (4, 4), (0, 128)), tmp_path / "c.png") == [127]
    deep = Image.fromarray(np.full((4, 4), 257 * 100, np.uint16))
    assert pixel(deep, tmp_path / "d.png") == [100]


def test_a_rotated_photo_stands_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    assert read_images([tmp_path / "a.png"])[0, 0].tolist() == [[0], [255]]


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "mes données"
    for name, shade in (("cat", 10), ("dog", 200)):
        (root / name).mkdir(parents=True)
        for index in range(5):
            size = (8, 6) if index else (20, 20)
            Image.new("RGB" if index else "L", size, f"rgb({shade},{shade},{shade})").save(
                root / name / f"{index}.PNG"
            )
        (root / name / "Thumbs.db").write_text("x")
        (root / name / "._0.PNG").write_text("x")
    (root / ".DS_Store").write_text("x")
    return root


def test_a_folder_may_hold_junk_and_mixed_sizes(folder):
    data = DATASETS.resolve(str(folder)).load(folder)
    assert data.class_names == ["cat", "dog"]
    assert data.train.images.shape == (8, 3, 6, 8)
    assert torch.equal(data.train.images[:, 0, 0, 0] == 200, data.train.labels == 1)
    assert data.test.labels.tolist() == [0, 1]


def test_an_unreadable_image_is_named(folder):
    (folder / "dog" / "broken.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"broken\.jpg cannot be read"):
        DATASETS.resolve(folder).load(folder)


def write_tree(root, *folders, count=5):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.new("L", (4, 4), index).save(root / folder / f"{index}.png")
    return DATASETS.resolve(root)


@pytest.mark.parametrize(
    ("folders", "classes", "sizes"),
    [
        (["car", "train"], ["car", "train"], (8, 2)),
        (["car", "train", "train/more"], ["car", "train"], (12, 3)),
        (["Train/car", "Train/train", "TEST/train"], ["car", "train"], (10, 5)),
        (["training/a", "training/b", "validation/b"], ["a", "b"], (10, 5)),
        (["train/a", "train/b", "val/a", "val/b", "test/a"], ["a", "b"], (10, 5)),
        (["train/a", "train/b"], ["a", "b"], (8, 2)),
        (["train/caf\u00e9", "train/tea", "test/cafe\u0301"], ["caf\u00e9", "tea"], (10, 5)),
    ],
)
def test_split_folders_are_told_from_class_folders(tmp_path, folders, classes, sizes):
    data = write_tree(tmp_path, *folders).load(tmp_path)
    assert data.class_names == classes
    assert (len(data.train), len(data.test)) == sizes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["a", "b", "."], r"0\.png has no class"),
        (["train/a", "train", "test/a"], r"0\.png has no class"),
        (["train/a", "test/a", "extra"], "extra has no place"),
        (["train", "test"], "holds no class folders"),
        (["val/a", "test/a"], "none called train"),
        (["train/a", "test/b"], "'b' is in .* no training images"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, folders, message):
    with pytest.raises(InputError, match=message):
        write_tree(tmp_path, *folders).load(tmp_path)


def test_a_link_back_to_a_parent_is_refused(folder):
    (folder / "cat" / "loop").symlink_to(folder)
    with pytest.raises(InputError, match="loop is a link"):
        DATASETS.resolve(folder).load(folder)


def test_a_float_image_of_unknown_scale_is_refused(tmp_path):
    assert pixel(Image.new("F", (4, 4), 0.2), tmp_path / "a.tif") == [51]
    with pytest.raises(InputError, match=r"b\.tif cannot be read: its values lie outside 0 to 1"):
        pixel(Image.new("F", (4, 4), 51.0), tmp_path / "b.tif")


def test_a_bare_name_is_found_in_the_data_folder(tmp_path):
    write_tree(tmp_path / "kmnist", "a", "b")
    assert DATASETS.resolve("kmnist").load(tmp_path).class_names == ["a", "b"]


def test_a_stored_path_holds_in_another_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    stored = DATASETS.describe(DATASETS.resolve(folder.name))
    monkeypatch.chdir(folder / "cat")
    assert DATASETS.resolve(stored).load(tmp_path / "elsewhere").class_names == ["cat", "dog"]
