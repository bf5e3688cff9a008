"""Find the files of a dataset in the TU format, such as `MUTAG_A.txt`."""

import re
from pathlib import Path

from ....core.errors import InputError

_NAME = re.compile(
    r"(?P<set>[^.].*)_(?P<part>a|graph_indicator|(graph|node|edge)_(labels|attributes))\.txt"
)


def tu_files(folder: Path) -> dict[str, list[Path]]:
    """By the part that each holds, in lower case. PyG keeps them in the sub-folder `raw`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Unpack it, and give the folder of the files.")
    found: dict[str, list[Path]] = {}
    for file in sorted((folder / "raw" if (folder / "raw").is_dir() else folder).iterdir()):
        if match := _NAME.fullmatch(file.name.lower()):
            found.setdefault(match["part"], []).append(file)
    return found
