"""Threads that load what will be asked for next, within a budget of memory."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

THREADS = 8  # they mostly wait for the disk, so there may be more of them than cores
AHEAD_BYTES = 256 << 20


class ReadAhead(Generic[T]):
    def __init__(self, load: Callable[[str], T], sizes: Mapping[str, int], budget: int = AHEAD_BYTES) -> None:
        """`sizes` has the bytes of each name, in about the order in which they will be taken."""
        self._load = load
        self._sizes = sizes
        self._room = budget
        self._upcoming = OrderedDict.fromkeys(name for name, size in sizes.items() if size <= budget)
        self._started: dict[str, Future[T]] = {}
        self._threads = ThreadPoolExecutor(THREADS, "read-ahead")

    def take(self, name: str) -> T:
        """A failure to load is raised only here, so the first error does not depend on the threads."""
        self._upcoming.pop(name, None)
        started = self._started.pop(name, None)
        self._start_more()
        if started is None:
            return self._load(name)
        self._room += self._sizes[name]
        return started.result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._started.clear()

    def _start_more(self) -> None:
        while self._upcoming and self._sizes[next(iter(self._upcoming))] <= self._room:
            name, _ = self._upcoming.popitem(last=False)
            self._room -= self._sizes[name]
            self._started[name] = self._threads.submit(self._load, name)
