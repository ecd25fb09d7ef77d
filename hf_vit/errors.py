"""The error that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class HfVitError(ValueError):
    """Bad input or options. The message names the cause and the way out, in a line or two."""


class Diverged(HfVitError):
    """The loss stopped being a finite number."""


class Cancelled(Exception):
    """The caller set `cancel`. Training again with the same options resumes."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise HfVitError(
            f"{purpose} needs {error.name}. In hf-vit's folder, run: pip install '.[{extra}]'"
        ) from None
