"""Runs the operations of records.lua, and converts responses of format v1 when one is needed."""

import asyncio
import logging
import time
from importlib.resources import files
from typing import Any, Literal

from redis import exceptions
from redis.asyncio import Redis

from fourstroke.gateway.errors import ApiError
from fourstroke.gateway.owners import current_owner

log = logging.getLogger(__name__)

Operation = Literal["save", "read", "history", "delete", "convert"]

PATIENCE_SECONDS = 5
_RETRY_SECONDS = 0.1
_OLD = "fourstroke:v1:response:"
_PREFIXES = [_OLD, *(f"fourstroke:v2:{kind}:" for kind in ("response", "turn", "children"))]
_BATCH = 256


class Records:
    def __init__(self, redis: Redis, ttl: int) -> None:
        self._redis = redis
        self._ttl = ttl
        self._script = redis.register_script(files(__package__).joinpath("records.lua").read_text())
        self._converting = asyncio.Lock()

    async def run(self, operation: Operation, response_id: str, *arguments: bytes | str) -> Any:
        """On behalf of the current owner. It waits for a Redis that is restarting. Raises ApiError."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                outcome = await self._call(self._redis, operation, response_id, *arguments)
                if outcome != b"unconverted":
                    return outcome
                async with self._converting:
                    await self._convert_all()
            except exceptions.RedisError as error:
                if not isinstance(error, exceptions.ConnectionError) or time.monotonic() > deadline:
                    # A refused command's text would quote the conversation.
                    log.warning("Stored responses are out of reach: %s", type(error).__name__)
                    raise ApiError("Stored responses are out of reach; try again.", status=503) from None
                await asyncio.sleep(_RETRY_SECONDS)

    async def _call(self, client: Redis, operation: Operation, response_id: str, *rest: bytes | str) -> Any:
        return await self._script(
            _PREFIXES, [operation, response_id, current_owner.get(), self._ttl, *rest], client
        )

    async def _convert_all(self) -> None:
        """Format v1 does not say who continues a response, so one cannot be converted alone.

        The longest lineages go first. Thus no response can be deleted before its children are known.
        """
        keys = list({key async for key in self._redis.scan_iter(f"{_OLD}*", _BATCH)})
        lengths: list[int] = []
        pipeline = self._redis.pipeline(transaction=False)
        for start in range(0, len(keys), _BATCH):
            for key in keys[start : start + _BATCH]:
                pipeline.hstrlen(key, "lineage")
            lengths += await pipeline.execute()
        for count, (_, key) in enumerate(sorted(zip(lengths, keys, strict=True), reverse=True), 1):
            await self._call(pipeline, "convert", key.decode().removeprefix(_OLD))
            if count % _BATCH == 0 or count == len(keys):
                await pipeline.execute()
