"""Ends a worker whose start has stopped making progress, after printing every thread's stack."""

import faulthandler
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from fourstroke.common.watchdog import PET_SECONDS, Watchdog
from fourstroke.worker.kernels.weights import Weight, Weights


class StartupWatchdog:
    def __init__(self, timeout: float | None) -> None:
        """A process has only one such timer, so a runner that is a guest in its process passes None."""
        self._watchdog = Watchdog(timeout) if timeout else None
        self._petted_at: float | None = None  # None while it is not watching

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._arm()
        try:
            yield
        finally:
            self._disarm()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a download, or a wait for ranks that their own watchdogs watch."""
        self._disarm()
        yield
        self._arm()

    def pet(self) -> None:
        """Setting the timer starts a thread, which would cost too much for each of 60,000 tensors."""
        if self._petted_at is not None and time.monotonic() - self._petted_at > PET_SECONDS:
            self._arm()

    def _arm(self) -> None:
        if self._watchdog:
            self._watchdog.pet()
            self._petted_at = time.monotonic()

    def _disarm(self) -> None:
        if self._watchdog:
            faulthandler.cancel_dump_traceback_later()
            self._petted_at = None


UNWATCHED = StartupWatchdog(None)


class WatchedWeights:
    """Pets the watchdog for each tensor."""

    def __init__(self, weights: Weights, watchdog: StartupWatchdog) -> None:
        self._weights = weights
        self._watchdog = watchdog

    def vector(self, name: str) -> Tensor:
        self._watchdog.pet()
        return self._weights.vector(name)

    def matrix(self, module: str) -> Weight:
        self._watchdog.pet()
        return self._weights.matrix(module)
