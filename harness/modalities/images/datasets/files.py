"""Read image files as a viewer shows them."""

import io
import struct
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from ....core.errors import InputError
from .bit_depth import WhiteLevel, is_deep_colour, is_deep_grey, white_is_zero

MAX_FILE_PIXELS = 100_000_000
MAX_SET_BYTES = 8 * 2**30
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".jfif", ".pgm", ".png", ".ppm", ".tif", ".tiff"}
_SUFFIXES |= {".webp", ".avif", ".heic", ".heif", ".jp2", ".jpe", ".pbm", ".pnm", ".tga"}
_GREY_MODES = {"1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "I;16N", "F"}
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in {"__MACOSX", "@eaDir", "__pycache__"}


def plain_text(name: str) -> str:
    """The same name whichever system wrote it: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def entries(folder: Path) -> list[Path]:
    """What `folder` holds, in the same order on any system, without what file managers leave."""
    try:
        paths = [path for path in folder.iterdir() if not is_hidden(path)]
    except NotADirectoryError:
        raise InputError(f"{folder} is not a folder.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    return sorted(paths, key=lambda path: plain_text(path.name))


def image_files(folder: Path) -> list[Path]:
    """The images in and below `folder`, in a fixed order."""
    files = []
    for path in entries(folder):
        if is_image(path):
            files.append(path)
        elif path.is_dir():
            if path.is_symlink() and any(map(path.samefile, path.parents)):
                raise InputError(f"{path} is a link to a folder that holds it. Remove the link.")
            files += image_files(path)
    return files


def open_image(path: Path, scale: WhiteLevel | None = None) -> Image.Image:
    """An upright 8-bit grey or RGB image, with any transparency laid over white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as file:
                if file.width * file.height > MAX_FILE_PIXELS:
                    raise ValueError(f"it has more than {MAX_FILE_PIXELS:,} pixels")
                scale = scale or WhiteLevel()
                if is_deep_colour(file):
                    scale.note_colour(file)
                return as_shown(ImageOps.exif_transpose(file), scale, white_is_zero(file))
    except _DAMAGE as error:
        raise InputError(f"The image {path} cannot be read: {error}") from None


def as_shown(image: Image.Image, scale: WhiteLevel, inverted: bool) -> Image.Image:
    """8-bit grey or RGB, with any transparency laid over white.

    `inverted` is `white_is_zero` of the file, which a copy of the image no longer knows.
    """
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if is_deep_grey(image):  # Pillow's own conversion clips these at 255 instead of scaling them.
        return Image.fromarray((scale.levels(image, inverted) * 255).round().astype(np.uint8))
    if image.mode in ("CMYK", "RGB", "RGBA") and (profile := image.info.get("icc_profile")):
        image = _to_srgb(image, profile)
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert(mode)


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image.convert("RGBA") if mode == "RGBA" else image
        return ImageCms.profileToProfile(image, source, srgb, outputMode=mode) or image
    except (OSError, ImageCms.PyCMSError):
        return image  # Viewers, too, pass over a profile that they cannot use.


def to_tensor(image: Image.Image) -> Tensor:
    """Bytes of shape (channels, height, width)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def read_images(
    files: Sequence[Path],
    size: tuple[int, int] | None = None,
    channels: int | None = None,
    white: float | None = None,
) -> Tensor:
    """Bytes of shape (files, channels, height, width).

    Args:
        files: The images.
        size: (height, width). Each image is scaled to cover it, and cropped about its centre.
            By default, the commonest size among a sample of the files.
        channels: 1 or 3. By default 1 if every image is grey.
        white: The value of a white pixel, in files of more than 8 bits.
    """
    if not files:
        raise InputError("There are no images to read.")
    scale = WhiteLevel(white)
    if size is None:
        sample = files[:: max(1, len(files) // 32)]
        width, height = Counter(open_image(file, scale).size for file in sample).most_common(1)[0][
            0
        ]
    else:
        height, width = size
    if len(files) * height * width * (channels or 3) > MAX_SET_BYTES:
        raise InputError(
            f"{len(files):,} images of {width}x{height} pixels would take more than "
            f"{MAX_SET_BYTES // 2**30} GiB. Set a smaller size."
        )
    images = []
    for file in files:
        image = open_image(file, scale)
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height))
        images.append(to_tensor(image.convert("L") if channels == 1 else image))
    scale.check()
    channels = channels or max(len(image) for image in images)
    return torch.stack([image.expand(channels, -1, -1) for image in images])
