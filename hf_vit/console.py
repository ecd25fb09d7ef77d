"""Progress and notes, on stderr and from the first process only."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from hf_vit.errors import Cancelled


class Progress(NamedTuple):
    stage: str  # such as "Reading features"
    done: int
    total: int | None  # None where it is not known beforehand


_listener: ContextVar[Callable[[Progress], None] | None] = ContextVar("listener", default=None)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_first_process():
        (tqdm.write if sys.stderr.isatty() else print)(text, file=sys.stderr)


@contextmanager
def reporting(
    callback: Callable[[Progress], object] | None, cancel: Event | None
) -> Iterator[None]:
    """Within this, in this thread, each step of any bar is reported and can end the work."""

    def listen(step: Progress) -> None:
        if callback:
            callback(step)
        if cancel and cancel.is_set():
            raise Cancelled

    previous = _listener.set(listen if callback or cancel else None)
    try:
        yield
    finally:
        _listener.reset(previous)


class Bar:
    """On a terminal, a bar that goes when the work is done. A log gets a few updates."""

    def __init__(
        self, stage: str, items: Iterable[Any], total: int | None, unit: str, done: int
    ) -> None:
        self.stage, self.items, self.total, self.done = stage, items, total, done
        pace = {"leave": False} if sys.stderr.isatty() else {"delay": 2, "mininterval": 5}
        hidden = not is_first_process()
        self.shown = tqdm(None, stage, total, unit=unit, initial=done, disable=hidden, **pace)

    def update(self, steps: int = 1) -> None:
        self.done += steps
        self.shown.update(steps)
        if listen := _listener.get():
            listen(Progress(self.stage, self.done, self.total))

    def __iter__(self) -> Iterator[Any]:
        with self:
            for item in self.items:
                yield item
                self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shown.close()


def progress(
    stage: str,
    items: Iterable[Any] = (),
    total: int | None = None,
    unit: str = "image",
    done: int = 0,
) -> Bar:
    """Iterate over it, or call its `update` within `with`."""
    return Bar(stage, items, len(items) if isinstance(items, list) and items else total, unit, done)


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
