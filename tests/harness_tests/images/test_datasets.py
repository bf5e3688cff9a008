import gzip
import hashlib
import pickle
import socket
import struct
import tarfile
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

from harness import InputError
from harness.data.dataset import DATASETS

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 3, 5, 4), dtype=np.uint8)
LABELS = np.arange(10) % 2
PIXELS = torch.from_numpy(IMAGES) / 255
NHWC = IMAGES.transpose(0, 2, 3, 1)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*arguments, **options):
        raise URLError("no network")

    monkeypatch.setattr(socket, "create_connection", refuse)


def write_idx(root, name, suffix=".gz"):
    folder = root / name / "raw"
    folder.mkdir(parents=True)
    for part, rows in (("train", slice(6)), ("t10k", slice(6, None))):
        for kind, array in (("images-idx3", IMAGES[rows, 0]), ("labels-idx1", LABELS[rows])):
            content = struct.pack(f">{array.ndim + 1}I", 2048 + array.ndim, *array.shape)
            content += array.astype(np.uint8).tobytes()
            packed = gzip.compress(content) if suffix else content
            (folder / f"{part}-{kind}-ubyte{suffix}").write_bytes(packed)
    return folder


@pytest.mark.parametrize("suffix", [".gz", ""])
@pytest.mark.parametrize(
    ("name", "reader"), [("MNIST", "MNIST"), ("Fashion_MNIST", "FashionMNIST")]
)
def test_idx_files_read_as_torchvision_reads_them(tmp_path, name, reader, suffix):
    write_idx(tmp_path / "ours", reader, suffix)
    write_idx(tmp_path / "theirs", reader, "")
    data = DATASETS.resolve(name).load(tmp_path / "ours")
    for part, train in ((data.train, True), (data.test, False)):
        reference = getattr(datasets, reader)(tmp_path / "theirs", train=train)
        assert torch.equal(part.images[:, 0], reference.data)
        assert torch.equal(part.labels, reference.targets)
    assert all(map(str.startswith, reference.classes, data.class_names))


def test_a_truncated_download_is_named(tmp_path):
    file = write_idx(tmp_path, "MNIST") / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte\.gz cannot be read"):
        DATASETS.resolve("mnist").load(tmp_path)


@pytest.mark.parametrize(
    ("name", "folder", "file"),
    [
        ("FashionMNIST", "FashionMNIST/raw", "t10k-labels-idx1-ubyte.gz"),
        ("CIFAR-10", "", "cifar-10-python.tar.gz"),
        ("cifar_100", "", "cifar-100-python.tar.gz"),
    ],
)
def test_offline_it_says_which_files_to_put_where(tmp_path, name, folder, file):
    with pytest.raises(InputError, match="no network") as error:
        DATASETS.resolve(name).load(tmp_path)
    assert file in str(error.value)
    assert str(tmp_path / folder) in str(error.value)


def test_a_cifar_archive_in_the_data_folder_is_enough(tmp_path, monkeypatch):
    def checksum(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    reader, rows = datasets.CIFAR100, np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    batch = tmp_path / "batch"
    content = {"data": rows, "fine_labels": [1, 0], "fine_label_names": ["apple", "bear"]}
    batch.write_bytes(pickle.dumps(content))
    with tarfile.open(tmp_path / reader.filename, "w:gz") as archive:
        for name in ("train", "test", "meta"):
            archive.add(batch, f"{reader.base_folder}/{name}")
    monkeypatch.setattr(reader, "tgz_md5", checksum(tmp_path / reader.filename))
    monkeypatch.setattr(reader, "train_list", [["train", checksum(batch)]])
    monkeypatch.setattr(reader, "test_list", [["test", checksum(batch)]])
    monkeypatch.setitem(reader.meta, "md5", checksum(batch))
    data = DATASETS.resolve("cifar100").load(tmp_path)
    assert np.array_equal(data.train.images, rows.reshape(2, 3, 32, 32))
    assert [data.class_names[label] for label in data.test.labels] == ["bear", "apple"]


def test_a_misspelt_name_gets_the_nearest_choice(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'fashion-mnist'"):
        DATASETS.resolve("fashon-mnist").load(tmp_path)


@pytest.fixture
def npz(tmp_path):
    def load(arrays, /, **settings):
        np.savez_compressed(tmp_path / "set.npz", **arrays)
        stored = DATASETS.describe(DATASETS.build("set.npz", **settings))
        return DATASETS.resolve(stored).load(tmp_path)

    return load


def assert_holds_the_images(data, pixels=PIXELS):
    torch.testing.assert_close(torch.cat([data.train.pixels(), data.test.pixels()]), pixels)
    assert torch.cat([data.train.labels, data.test.labels]).tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("images", "settings"),
    [
        (IMAGES, {}),
        (NHWC, {}),
        (np.asfortranarray(NHWC / 255), {}),
        (IMAGES.astype(">i4"), {"white": 255}),
        (IMAGES / 2, {"white": 127.5}),
        (IMAGES / 127.5 - 1, {"mean": 0.5, "std": 0.5}),
        (IMAGES.reshape(10, -1), {"shape": (3, 5, 4), "layout": "NCHW"}),
        (NHWC.reshape(10, -1), {"shape": (3, 5, 4), "layout": "nhwc"}),
    ],
)
def test_every_layout_and_scale_gives_the_same_pixels(npz, images, settings):
    assert_holds_the_images(npz({"x": images, "y": LABELS}, **settings))


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None],
        LABELS * 1.0,
        np.eye(2)[LABELS],
        np.array(["café", "tea"])[LABELS],
        np.array([b"a", b"b"])[LABELS],
    ],
)
def test_every_form_of_labels_gives_the_same_classes(npz, labels):
    data = npz({"images": IMAGES[:, 0], "labels": labels})
    assert_holds_the_images(data, PIXELS[:, :1])
    assert len(data.class_names) == 2


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels val_images val_labels",
        "X Y testX testY",
    ],
)
def test_a_file_may_hold_its_own_test_set(npz, keys):
    arrays = dict(zip(keys.split(), (IMAGES[:3], LABELS[:3], IMAGES[3:], LABELS[3:]), strict=True))
    data = npz(arrays | {"class_names": ["no", "yes"]})
    assert_holds_the_images(data)
    assert (len(data.train), data.class_names) == (3, ["no", "yes"])


def test_other_arrays_can_be_named(npz):
    assert_holds_the_images(npz({"scans": IMAGES, "grade": LABELS}, arrays=["scans", "grade"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": IMAGES[..., :3]}, "Set dataset.layout"),
        ({"x": IMAGES.reshape(-1)}, "set dataset.shape"),
        ({"x": IMAGES / 16}, "Set dataset.white"),
        ({"x": IMAGES // 255}, "Set dataset.white"),
        ({"x": IMAGES / 127.5 - 1}, "dataset.mean and dataset.std"),
        ({"x": IMAGES * np.nan}, "NaN"),
        ({"x": IMAGES[:0]}, "holds no pixels"),
        ({"y": LABELS[:9]}, "10 images, but"),
        ({"y": LABELS - 1}, "Example 0 has the label -1"),
        ({"y": LABELS / 2}, "Example 1 has the label 0.5"),
        ({"y": LABELS.astype(object)}, "'y' holds Python objects"),
        ({"images": IMAGES}, "Set dataset.arrays"),
        ({"x_test": IMAGES}, "Set dataset.arrays"),
        ({"x_test": IMAGES / 255, "y_test": LABELS}, "but the test images"),
        ({"classes": ["one"]}, "only 1 class names"),
    ],
)
def test_an_unclear_file_is_refused_by_name(npz, changes, message):
    with pytest.raises(InputError, match=rf"set\.npz: .*{message}"):
        npz({"x": IMAGES, "y": LABELS} | changes)


def test_a_damaged_file_is_refused_or_read_right(tmp_path):
    file = tmp_path / "set.npz"
    np.savez_compressed(file, x=IMAGES, y=LABELS)
    content, refusals = file.read_bytes(), 0
    for position in range(0, len(content), 7):
        file.write_bytes(content[:position] + b"\xff" + content[position + 1 :])
        try:
            assert_holds_the_images(DATASETS.resolve(file).load(tmp_path))
        except InputError:
            refusals += 1
    assert refusals > 50


class Pictures(torch.utils.data.Dataset):
    classes = ("no", "yes")

    def __init__(self, transform=lambda image: image):
        self.transform = transform

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(NHWC[index])), int(LABELS[index])


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": image, "label": label} for image, label in zip(NHWC, LABELS, strict=True))


def loaded(dataset, **settings):
    return DATASETS.resolve({"name": dataset, **settings}).load(None)


@pytest.mark.parametrize(
    "dataset", [Pictures(), Stream(), TensorDataset(PIXELS, torch.from_numpy(LABELS))]
)
def test_any_torch_dataset_is_read(dataset):
    assert_holds_the_images(loaded(dataset))


def test_a_pair_of_subsets_keeps_its_split_and_class_names():
    data = loaded((Subset(Pictures(), range(3)), Subset(Pictures(), range(3, 10))))
    assert_holds_the_images(data)
    assert (len(data.train), data.class_names) == (3, ["no", "yes"])


def test_normalised_tensors_reach_the_model_unchanged():
    statistics = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.25)}
    steps = [transforms.ToTensor(), transforms.Normalize(**statistics)]
    dataset = Pictures(transforms.Compose(steps))
    data = loaded(dataset, **statistics)
    assert_holds_the_images(data)
    torch.testing.assert_close(data.train.batch()[0][3], dataset[3][0])
    with pytest.raises(InputError, match="scale is unclear"):
        loaded(dataset)
    with pytest.raises(InputError, match=r"outside \[0, 1\]"):
        loaded(dataset, mean=0.5, std=0.5)
    with pytest.raises(InputError, match="not normalised yet"):
        loaded(Pictures(steps[0]), **statistics)
    assert_holds_the_images(loaded(Pictures(steps[0]), white=1, **statistics))


def test_random_transforms_repeat_and_leave_the_generator_alone():
    dataset = Pictures(transforms.RandomCrop(2))
    first = loaded(dataset).digest()
    state = torch.manual_seed(1).get_state()
    assert loaded(dataset).digest() == first
    assert torch.equal(torch.get_rng_state(), state)


def test_unusable_objects_are_refused():
    with pytest.raises(InputError, match="Example 0 is neither"):
        loaded(TensorDataset(PIXELS))
    with pytest.raises(InputError, match=r"Example 10 is .* Add a transform"):
        loaded(Pictures() + Pictures(transforms.CenterCrop(2)))
    with pytest.raises(InputError, match="Pass one from Python"):
        DATASETS.resolve(DATASETS.describe(DATASETS.resolve(Pictures())))
