"""Import bitsandbytes without letting it contact another host."""

import logging
import sys
from types import ModuleType
from typing import Any

from ...core.errors import import_extra


def import_bitsandbytes(purpose: str) -> ModuleType:
    """Hides the `kernels` package meanwhile.

    Through it, bitsandbytes asks the Hugging Face Hub for a 4-bit kernel that no optimizer uses.
    """
    modules: dict[str, Any] = sys.modules
    if modules.get("bitsandbytes"):
        return modules["bitsandbytes"]
    hidden = {name: modules[name] for name in modules.keys() & {"kernels"}}
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"] = None
    logger.addFilter(_is_not_about_the_hub)
    try:
        return import_extra("bitsandbytes", "optim", purpose)
    finally:
        logger.removeFilter(_is_not_about_the_hub)
        modules.pop("kernels", None)
        modules.update(hidden)


def _is_not_about_the_hub(record: logging.LogRecord) -> bool:
    return "kernels-community" not in record.getMessage()
