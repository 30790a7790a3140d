"""Bounds the memory of all requests together. Each is charged an estimate of what it holds."""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar

from prometheus_client import Gauge

from fourstroke.common.metrics import REGISTRY
from fourstroke.gateway.protocol.errors import ApiError

SMALL_BYTES = 256 << 10  # a request that holds no more has a reserve, so that large ones cannot shut it out
WORKSPACE_BYTES = 640 << 20  # for what parsing and tokenizing need only for a moment
TEXT_BYTES = 4  # held for each byte of JSON, since one emoji makes Python keep four for every character
WORK_PER_BYTE = 64  # to parse and render JSON of the smallest values
_RESERVE = 1 / 8
_HELD = Gauge(
    "fourstroke_held_bytes", "Memory that requests are charged for, as estimated.", registry=REGISTRY
)


class MemoryBudget:
    def __init__(self, most_bytes: int, is_shared: bool) -> None:
        """If it `is_shared` by several tenants, none may take more than twice what it leaves free."""
        self._most = most_bytes
        self._is_shared = is_shared
        self._held = 0
        self._by_owner: Counter[str] = Counter()
        self._lock = threading.Lock()  # rendering threads are charged too
        self._working = 0
        self._work_ended = asyncio.Condition()

    @contextlib.contextmanager
    def charging(self, owner: str) -> Iterator[None]:
        """For as long as one request is being answered."""
        _current.set(charge := Charge(self, owner))
        try:
            yield
        finally:
            with self._lock:
                self._add(charge, -charge.bytes)
                charge.is_over = True

    def take(self, charge: "Charge", amount: int, may_refuse: bool) -> None:
        with self._lock:
            if may_refuse and not self._has_room(charge, amount):
                problem = f"Requests take all {self._most} bytes that this gateway has for them"
                raise ApiError(f"{problem} (--max-held-bytes); try again.", status=503)
            if not charge.is_over:
                self._add(charge, amount)

    @contextlib.asynccontextmanager
    async def workspace(self, amount: int) -> AsyncIterator[None]:
        """Waits its turn. The largest job leaves room for ordinary ones beside it."""
        amount = min(amount, WORKSPACE_BYTES * 3 // 5)
        async with self._work_ended:
            await self._work_ended.wait_for(lambda: self._working + amount <= WORKSPACE_BYTES)
            self._working += amount
        try:
            yield
        finally:
            self._working -= amount
            async with self._work_ended:
                self._work_ended.notify_all()

    def _has_room(self, charge: "Charge", amount: int) -> bool:
        if self._held == charge.bytes:  # the limits on one request decide, since waiting would not help
            return True
        free = self._most - self._held - amount
        if charge.bytes + amount > SMALL_BYTES:
            free -= int(self._most * _RESERVE)
        own = self._by_owner[charge.owner]
        return free >= (own / 2 if self._is_shared and own > charge.bytes else 0)

    def _add(self, charge: "Charge", amount: int) -> None:
        charge.bytes += amount
        self._held += amount
        self._by_owner[charge.owner] += amount
        _HELD.set(self._held)


class Charge:
    """What one request holds."""

    def __init__(self, budget: MemoryBudget, owner: str) -> None:
        self.budget = budget
        self.owner = owner
        self.bytes = 0
        self.work_bytes = 0  # that reading it takes for a moment
        self.is_over = False


_current: ContextVar[Charge | None] = ContextVar("charge", default=None)


def hold(amount: int, *, may_refuse: bool = True) -> None:
    """Call this before the current request takes the memory. Raises ApiError with 503."""
    if charge := _current.get():
        charge.budget.take(charge, amount, may_refuse)


def expect_work(amount: int) -> None:
    if charge := _current.get():
        charge.work_bytes += amount


def workspace() -> contextlib.AbstractAsyncContextManager[None]:
    """For the work that the current request was said to need."""
    charge = _current.get()
    if charge is None or charge.work_bytes <= 8 * SMALL_BYTES:
        return contextlib.nullcontext()
    return charge.budget.workspace(charge.work_bytes)
