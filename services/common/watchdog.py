"""Ends a process that has stopped making progress, since supervisors only restart one that exits."""

import asyncio
import faulthandler

PET_SECONDS = 1


class Watchdog:
    """Its timer runs outside the interpreter, so it also fires while native code holds the GIL."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def pet(self, extra: float = 0) -> None:
        """Unless petted again in time, print every thread's stack and exit with status 1."""
        faulthandler.dump_traceback_later(self._timeout + 2 * PET_SECONDS + extra, exit=True)

    async def watch_loop(self) -> None:
        try:
            while True:
                self.pet()
                await asyncio.sleep(PET_SECONDS)
        finally:
            faulthandler.cancel_dump_traceback_later()
