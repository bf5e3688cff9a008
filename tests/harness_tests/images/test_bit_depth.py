import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from harness import InputError
from harness.data.dataset import DATASETS
from harness.modalities.images.datasets.files import read_images
from scenarios.fewshot.sources.folders import FolderTasks
from scenarios.fewshot.tasks import TaskShape
from scenarios.victims.own_images import read_own_images

SHADES = np.array([[0, 51], [204, 255]])


def write_classes(root, white, names="ab"):
    for name in names:
        (root / name).mkdir(parents=True)
        for index in range(5):
            values = (SHADES * white / 255).round().astype(np.uint16)
            Image.fromarray(values).save(root / name / f"{index}.png")
    return root


@pytest.mark.parametrize("white", [255, 1023, 4095, 16383])
@pytest.mark.parametrize("as_source", [str, lambda root: ImageFolder(root, loader=Image.open)])
def test_few_bits_in_a_16_bit_file_need_white(tmp_path, white, as_source):
    source = as_source(write_classes(tmp_path, white))
    with pytest.raises(InputError, match=rf"reach only {white}.*dataset\.white"):
        DATASETS.build(source).load(tmp_path)
    image = DATASETS.build(source, white=white).load(tmp_path).train.images[0, 0].numpy()
    np.testing.assert_allclose(image / image.max(), SHADES / 255, atol=1e-3)
    assert image.max() == (255 if image.dtype == np.uint8 else 1)


def test_few_shot_folders_take_white(tmp_path):
    write_classes(tmp_path, 4095, "abcdef")
    shape = TaskShape(ways=2, shots=1, queries=1, test_queries=1)
    with pytest.raises(InputError, match=r"dataset\.white"):
        FolderTasks(path=tmp_path).load(tmp_path, shape)
    with pytest.raises(InputError, match="outside 0 to 1023"):
        FolderTasks(path=tmp_path, white=1023).load(tmp_path, shape)
    FolderTasks(path=tmp_path, white=4095).load(tmp_path, shape)


def test_white_is_stored_only_if_it_is_given(tmp_path):
    stored = {"name": "folder", "path": str(tmp_path), "size": None}
    for settings in (stored, stored | {"white": 4095}):
        assert DATASETS.describe(DATASETS.resolve(settings)) == settings
    assert "white" not in FolderTasks(path=tmp_path).model_dump()


def test_one_dark_image_among_bright_ones_is_dark(tmp_path):
    files = [tmp_path / "dark.png", tmp_path / "bright.png"]
    for file, value in zip(files, (300, 60000), strict=True):
        Image.fromarray(np.full((1, 1), value, np.uint16)).save(file)
    assert read_images(files).flatten().tolist() == [1, 233]


def test_white_is_not_ignored_on_8_bit_files(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="there are none"):
        read_images([tmp_path / "a.png"], white=4095)


@pytest.mark.parametrize("values", [(SHADES * 257).astype(np.uint16), np.float32(SHADES / 255)])
def test_a_tiff_in_which_zero_is_white(tmp_path, values):
    path = tmp_path / "a.tif"
    Image.fromarray(values).save(path)
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    assert read_images([path])[0, 0].tolist() == (255 - SHADES).tolist()


def colour_png(path, *pixel):
    """Pillow writes no colour of 16 bits."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(">B3H", 0, *pixel)),
        b"IEND",
    ]
    framed = [struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return [path]


def test_colour_of_16_bits_must_use_them(tmp_path):
    assert read_images(colour_png(tmp_path / "a.png", 65535, 0, 0)).sum() == 255
    dark = colour_png(tmp_path / "b.png", 4095, 0, 0)
    for white in (None, 4095):
        with pytest.raises(InputError, match="upper 8"):
            read_images(dark, white=white)
    assert read_images(dark, white=65535).sum() == 15


def test_a_latin_1_name_is_refused_only_where_it_would_be_stored(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    root = write_classes(tmp_path / "images", 65535)
    (root / "a" / "0.png").rename(root / "a" / f"{name}.png")
    assert len(DATASETS.build(root).load(tmp_path).train) == 8
    (root / "a").rename(root / name)
    with pytest.raises(InputError, match=r"'caf\\xe9' is not in UTF-8"):
        DATASETS.build(root).load(tmp_path)
    with pytest.raises(InputError, match="not in UTF-8"):
        DATASETS.build(root.rename(tmp_path / name))
    with pytest.raises(InputError, match="not in UTF-8"):
        read_own_images(tmp_path / name / "b", 1, None, None, torch.Generator())
