"""Options that several commands take."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Config = Annotated[Path | None, Argument(help="A TOML file of settings. Flags override it.")]
Out = Annotated[Path | None, Option(help="The run folder. By default a new one under runs/.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting, such as training.epochs=2."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that is in --out.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run that is in --out.")]
Seed = Annotated[int | None, Option(help="The source of all randomness.")]
Data = Annotated[Path | None, Option(help="The data folder. By default $METAMONKEY_DATA.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:0.")]
Dataset = Annotated[str | None, Option(help="A dataset's name, or a path.")]
Model = Annotated[str | None, Option(help="A model's name, or file.py:factory.")]
Task = Annotated[str | None, Option(help="Such as regression, binary or multilabel.")]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", help="A Python file that registers your components.")
]
Lpips = Annotated[bool, Option("--lpips", help="Add LPIPS to the scores.")]
Compressor = Annotated[str | None, Option(help="Such as dense or topk.")]


def destination(out: Path | None, command: str) -> Path:
    return out or Path("runs", f"{command}-{time.strftime('%Y%m%d-%H%M%S')}")
