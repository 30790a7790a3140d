"""The bound on all requests' memory."""

import asyncio
import contextlib
import contextvars

import pytest

from fourstroke.gateway.memory import SMALL_BYTES, WORKSPACE_BYTES, MemoryBudget, hold
from fourstroke.gateway.protocol.errors import ApiError

MIB = 1 << 20


def admitted(budget, requests, owner, amount):
    """How many requests of this size get in, which then stay until `requests` closes."""
    for count in range(1000):
        context, request = contextvars.Context(), contextlib.ExitStack()
        context.run(request.enter_context, budget.charging(owner))
        requests.push(request)
        try:
            context.run(hold, amount)
        except ApiError as error:
            assert error.status == 503 and "--max-held-bytes" in error.message
            return count
    pytest.fail("Nothing was refused.")


def test_large_requests_leave_a_reserve_to_small_ones_and_all_is_given_back():
    budget = MemoryBudget(80 * MIB, is_shared=False)
    for _ in range(2):
        with contextlib.ExitStack() as requests:
            assert admitted(budget, requests, "", 10 * MIB) == 7
            assert admitted(budget, requests, "", SMALL_BYTES) == 40
    with contextlib.ExitStack() as requests:
        assert admitted(budget, requests, "", 100 * MIB) == 1


def test_one_tenant_cannot_take_it_all():
    budget = MemoryBudget(80 * MIB, is_shared=True)
    with contextlib.ExitStack() as requests:
        assert admitted(budget, requests, "batch", SMALL_BYTES) * SMALL_BYTES < 54 * MIB
        assert admitted(budget, requests, "agent", MIB) >= 10


def test_huge_jobs_take_turns_and_an_ordinary_one_does_not_wait_for_them():
    budget, running, seen = MemoryBudget(MIB, is_shared=False), set(), []

    async def work(name, amount):
        async with budget.workspace(amount):
            running.add(name)
            seen.append(set(running))
            await asyncio.sleep(0.01)
            running.remove(name)

    async def main():
        await asyncio.gather(work("a", 10 * WORKSPACE_BYTES), work("b", WORKSPACE_BYTES), work("c", 64 * MIB))

    asyncio.run(main())
    assert seen[:2] == [{"a"}, {"a", "c"}] and seen[2] - {"c"} == {"b"}
