"""Progress and notes, on stderr and from the first process only."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_first_process():
        (tqdm.write if sys.stderr.isatty() else print)(text, file=sys.stderr)


def progress(
    what: str, items: Iterable[Any] | None = None, total: int | None = None, unit: str = "image"
) -> tqdm:
    """On a terminal, a bar that goes when the work is done. A log gets a few updates."""
    pace = {"leave": False} if sys.stderr.isatty() else {"delay": 2, "mininterval": 5}
    return tqdm(items, what, total, unit=unit, disable=not is_first_process(), **pace)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Without transformers' notes and bars, which speak of things that our users never see."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)
