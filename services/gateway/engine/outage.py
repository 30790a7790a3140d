"""Requests wait for the other services to recover, but only for --recovery-timeout."""

import asyncio
import math
from collections.abc import Callable

_TICK_SECONDS = 0.25


class OutageTimer:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._seconds = math.inf  # nobody is kept waiting for a first start

    @property
    def expired(self) -> bool:
        return self._seconds >= self._timeout

    def reset(self) -> None:
        self._seconds = 0

    async def run(
        self, obstacle: Callable[[], str | None], paused: Callable[[], bool], give_up: Callable[[str], None]
    ) -> None:
        """Count the time for which there is an obstacle, and `give_up` at each tick past the timeout."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if (cause := obstacle()) is None:
                self.reset()
            elif not paused():
                self._seconds += _TICK_SECONDS
                if self.expired:
                    give_up(f"The server did not recover in {self._timeout:g} seconds. {cause}")
