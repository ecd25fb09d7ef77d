"""Decoding on several threads, a bounded distance ahead of whoever consumes the results."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def core_count() -> int:
    """This process's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def map_ahead(function: Callable[[T], R], items: Iterable[T], chunk: int = 8) -> Iterator[R]:
    """`map`, in order. Each thread takes `chunk` items at a time."""
    threads = min(16, core_count())
    pending: deque[Future[list[R]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in batched(items, chunk):
            pending.append(pool.submit(list, map(function, batch)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


class Budget:
    """An amount that threads share. Each waits until there is enough for it."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._reset()
        if hasattr(os, "register_at_fork"):  # A forked worker has none of the threads that took it.
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._free, self._changed = self.total, threading.Condition()

    @contextmanager
    def share(self, amount: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()
