"""Runs the operations of records.lua, and brings in responses of format v1 when one is needed."""

import asyncio
import logging
import time
from importlib.resources import files
from typing import Any, Literal

from redis import exceptions
from redis.asyncio import Redis

from fourstroke.common.redis_client import leave_if_replica
from fourstroke.gateway.owners import current_owner
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.response_store import format_v1

log = logging.getLogger(__name__)

Operation = Literal["save", "read", "turn", "history", "delete", "convert"]

PATIENCE_SECONDS = 5
_RETRY_SECONDS = 0.1
_PREFIXES = [format_v1.PREFIX, *(f"fourstroke:v2:{kind}:" for kind in ("response", "turn", "children"))]


class Records:
    def __init__(self, ttl: int, redis: Redis, former: Redis | None = None) -> None:
        """`former` is the scheduler's Redis, if responses now have another."""
        self._redis = redis
        self._former = former
        self._ttl = ttl
        self._script = redis.register_script(files(__package__).joinpath("records.lua").read_text())
        self._upgrading = asyncio.Lock()

    async def run(self, operation: Operation, response_id: str, *arguments: bytes | str) -> Any:
        """On behalf of the current owner. It waits for a Redis that is restarting. Raises ApiError."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                outcome = await self._run_converting(operation, response_id, *arguments)
                is_missing = not outcome or (operation == "history" and not all(outcome))
                if not is_missing or operation == "save" or self._former is None:
                    return outcome
                if await self._former.exists(format_v1.PREFIX + response_id):
                    await self._take_over(self._former)
                return await self._run_converting(operation, response_id, *arguments)
            except exceptions.RedisError as error:
                moved = await leave_if_replica(self._redis, error)
                if (
                    not (moved or isinstance(error, exceptions.ConnectionError))
                    or time.monotonic() > deadline
                ):
                    # A refused command's text would quote the conversation.
                    log.warning("Stored responses are out of reach: %s", type(error).__name__)
                    raise ApiError("Stored responses are out of reach; try again.", status=503) from None
                await asyncio.sleep(_RETRY_SECONDS)

    async def _run_converting(self, operation: Operation, response_id: str, *arguments: bytes | str) -> Any:
        while (
            outcome := await self._call(self._redis, operation, response_id, *arguments)
        ) == b"unconverted":
            async with self._upgrading:
                await self._convert_all()
        return outcome

    async def _call(self, client: Redis, operation: Operation, response_id: str, *rest: bytes | str) -> Any:
        return await self._script(
            _PREFIXES, [operation, response_id, current_owner.get(), self._ttl, *rest], client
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
        pipeline = self._redis.pipeline(transaction=False)
        for start in range(0, len(ids), format_v1.BATCH):
            for response_id in ids[start : start + format_v1.BATCH]:
                await self._call(pipeline, "convert", response_id)
            await pipeline.execute()
