"""Runs the operations of records.lua, and brings in responses of format v1 when one is needed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, Literal

from redis import exceptions
from redis.asyncio import Redis

from fourstroke.common.redis_client import leave_if_replica
from fourstroke.gateway.owners import current_tenant
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.response_store import format_v1

log = logging.getLogger(__name__)

Operation = Literal["make_room", "save", "read", "turn", "history", "delete", "count_old", "convert"]
Argument = bytes | str | int

FULL, TOO_LARGE = b"full", b"too large"  # outcomes
PATIENCE_SECONDS = 5
_RETRY_SECONDS = 0.1
_RECOUNT_SECONDS = 60
_KEYS = [
    format_v1.PREFIX,
    *(f"fourstroke:v2:{name}" for name in ("response:", "turn:", "children:", "sizes", "deadlines")),
]


class Records:
    def __init__(self, ttl: int, redis: Redis, former: Redis | None = None) -> None:
        """`former` is the scheduler's Redis, if responses now have another."""
        self._redis = redis
        self._former = former
        self._ttl = ttl
        parts = (files(__package__).joinpath(name).read_text() for name in ("budget.lua", "records.lua"))
        self._script = redis.register_script("".join(parts))
        self._upgrading = asyncio.Lock()
        self._has_counted = False

    async def run(self, operation: Operation, response_id: str, *arguments: Argument) -> Any:
        """On behalf of the current owner. It waits for a Redis that is restarting. Raises ApiError."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                if operation == "make_room" and not self._has_counted:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await self._count_old(again=False)
                outcome = await self._run_to_the_end(operation, response_id, *arguments)
                is_missing = not outcome or (operation == "history" and not all(outcome))
                if not is_missing or operation == "save" or self._former is None:
                    return outcome
                if await self._former.exists(format_v1.PREFIX + response_id):
                    await self._take_over(self._former)
                return await self._run_to_the_end(operation, response_id, *arguments)
            except (exceptions.RedisError, TimeoutError) as error:
                moved = await leave_if_replica(self._redis, error)
                if (
                    not (moved or isinstance(error, exceptions.ConnectionError))
                    or time.monotonic() > deadline
                ):
                    # A refused command's text would quote the conversation.
                    log.warning("Stored responses are out of reach: %s", type(error).__name__)
                    raise ApiError("Stored responses are out of reach; try again.", status=503) from None
                await asyncio.sleep(_RETRY_SECONDS)

    async def follow_old(self) -> None:
        """Counts responses of format v1 for as long as there are any: old gateways may still add some."""
        while True:
            with contextlib.suppress(exceptions.RedisError):
                if not await self._count_old(again=True):
                    return
            await asyncio.sleep(_RECOUNT_SECONDS)

    async def _count_old(self, again: bool) -> int:
        found = 0
        async with self._upgrading:
            if again or not self._has_counted:
                async for ids in format_v1.id_batches(self._redis):
                    await self._call_for_each("count_old", ids)
                    found += len(ids)
                self._has_counted = True
        return found

    async def _run_to_the_end(self, operation: Operation, response_id: str, *arguments: Argument) -> Any:
        while True:
            outcome = await self._call(self._redis, operation, response_id, *arguments)
            if outcome == b"unconverted":
                async with self._upgrading:
                    await self._convert_all()
            elif outcome != b"again":
                return outcome

    async def _call_for_each(self, operation: Operation, ids: Iterable[str]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for response_id in ids:
            await self._call(pipeline, operation, response_id)
        await pipeline.execute()

    async def _call(self, client: Redis, operation: Operation, response_id: str, *rest: Argument) -> Any:
        return await self._script(
            _KEYS, [operation, response_id, current_tenant.get().owner, self._ttl, *rest], client
        )

    async def _take_over(self, former: Redis) -> None:
        """Nothing leaves `former` until all is converted, so a move that is cut short is made again."""
        async with self._upgrading:
            keys = await format_v1.copy_all(former, self._redis)
            await self._convert_all()
            if keys:
                await former.delete(*keys)

    async def _convert_all(self) -> None:
        """Format v1 does not say who continues a response, so one cannot be converted alone.

        Children go first. Thus no response can be deleted before they are known.
        """
        ids = await format_v1.ids_by_lineage(self._redis)
        for start in range(0, len(ids), format_v1.BATCH):
            await self._call_for_each("convert", ids[start : start + format_v1.BATCH])
