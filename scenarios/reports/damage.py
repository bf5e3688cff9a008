"""Turn a fault in a stored result into a message that names its file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jinja2 import UndefinedError

from harness.core.errors import InputError
from harness.core.storage import damaged


@contextmanager
def drawing_on(file: Path, remedy: str) -> Iterator[None]:
    """Name `file` if a value deep within it turns out to be missing, or of the wrong kind."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise damaged(file, f"it lacks {error}", remedy) from error
    except (IndexError, TypeError, ValueError, AttributeError, UndefinedError) as error:
        raise damaged(file, f"one of its values cannot be shown ({error})", remedy) from error
