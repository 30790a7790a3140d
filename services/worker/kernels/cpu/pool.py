"""How many threads the kernels use. No result's bits depend on it.

A kernel ends when its last thread does. If other programs keep that thread off its core, hundreds of
such waits a step make all threads many times slower than one, so the pool shrinks for a while.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import torch  # before Numba starts threads, so that both share torch's OpenMP library

T = TypeVar("T")

# Timing a call takes two system calls, so it is rare until something looks wrong.
TIMED_EVERY, CALMLY_TIMED_EVERY = 7, 37
WINDOW_SECONDS = 0.01  # of timed calls, for one verdict
LEAST_BUSY_SHARE = 0.5  # the calling thread works for nearly all of a kernel's time on a quiet machine
CALM_BUSY_SHARE = 0.9
RETRY_SECONDS = 2.0
GIVE_WAY_SECONDS = 0.003  # about what the other services need to pass one step's tokens on


class Pool:
    def __init__(self, size: int, resize: Callable[[int], None]) -> None:
        self.size = self.active = size
        self._resize = resize
        self._calls_left = TIMED_EVERY
        self._elapsed = self._busy = self._retry_at = self._giving_way_until = 0.0

    def give_way(self) -> None:
        """Leave a core to others for a moment. They would take one anyway, and stall all threads."""
        if self.active > 1:
            self._resize(self.active - 1)
            self._giving_way_until = time.perf_counter() + GIVE_WAY_SECONDS

    def run(self, kernel: Callable[..., T], *arguments: Any) -> T:
        if self._giving_way_until and time.perf_counter() >= self._giving_way_until:
            self._giving_way_until = 0.0
            self._resize(self.active)
        self._calls_left -= 1
        if self._calls_left > 0:
            return kernel(*arguments)
        started, busy_before = time.perf_counter(), time.thread_time()
        result = kernel(*arguments)
        busy, now = time.thread_time() - busy_before, time.perf_counter()
        self.observe(now, now - started, busy)
        return result

    def observe(self, now: float, elapsed: float, busy: float) -> None:
        # Capped, so that one long interruption is not a verdict by itself.
        weight = min(WINDOW_SECONDS / 4 / max(elapsed, 1e-9), 1)
        self._elapsed += elapsed * weight
        self._busy += busy * weight
        calm = self._busy >= CALM_BUSY_SHARE * self._elapsed
        if self._elapsed >= WINDOW_SECONDS:
            self._judge(now)
        settled = self.active == self.size and now >= self._retry_at
        self._calls_left = CALMLY_TIMED_EVERY if calm and settled else TIMED_EVERY

    def _judge(self, now: float) -> None:
        if self.active > 1 and self._busy < LEAST_BUSY_SHARE * self._elapsed:
            self._activate(self.active // 2, now)
        elif self.active < self.size and now >= self._retry_at:
            self._activate(min(2 * self.active, self.size), now)
        self._elapsed = self._busy = 0.0

    def _activate(self, threads: int, now: float) -> None:
        self.active, self._retry_at = threads, now + RETRY_SECONDS
        self._resize(threads)


@functools.cache
def start_pool() -> Pool:
    """The pool's size follows torch's, and so OMP_NUM_THREADS."""
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    size = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    _set_threads(size)
    return Pool(size, _set_threads)


def has_openmp() -> bool:
    return bool(numba.threading_layer() == "omp")


def _set_threads(threads: int) -> None:
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # second: Numba's start resets the shared pool to its own default
