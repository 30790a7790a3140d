"""Finished responses in Redis, so that any gateway can continue one by its id.

Each holds only what it added to its conversation, and is found only by its owner. records.lua has the keys.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from fourstroke.common.redis_client import open_redis
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json, dump_json, parse_json
from fourstroke.gateway.response_store.purge import Purger
from fourstroke.gateway.response_store.records import PATIENCE_SECONDS, Operation, Records
from fourstroke.gateway.response_store.turns import StoredTurn, read_turns, write_turns
from fourstroke.gateway.settings import GatewaySettings

_ID = re.compile(r"resp_[0-9a-f]{32}")


@dataclass(frozen=True)
class History:
    """A conversation, up to and including one response."""

    response_id: str
    turns: Sequence[StoredTurn]


class ResponseStore:
    def __init__(self, settings: GatewaySettings) -> None:
        urls = dict.fromkeys(url for url in (settings.response_redis_url, settings.redis_url) if url)
        self._clients = [open_redis(url, settings.redis_password_file, PATIENCE_SECONDS) for url in urls]
        self._purge_interval = settings.response_purge_interval
        self._records = None
        if self._clients and settings.store_responses:
            self._records = Records(settings.response_ttl, *self._clients)

    @property
    def enabled(self) -> bool:
        return self._records is not None

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """It purges even if it stores nothing now, because the disk may hold what was stored before."""
        async with contextlib.AsyncExitStack() as stack:
            for client in self._clients:
                stack.push_async_callback(client.aclose)
            if self._clients and self._purge_interval:
                stack.callback(asyncio.create_task(Purger(self._clients[0]).run(self._purge_interval)).cancel)
            yield

    async def save(self, response: Json, earlier: History | None, turn: StoredTurn) -> None:
        answer = dump_json(response)
        if earlier and await self._run(
            "save", response["id"], answer, write_turns([turn]), earlier.response_id
        ):
            return
        # If what it continues was deleted or expired during the answer, it takes that history with it.
        await self._run(
            "save", response["id"], answer, write_turns([*(earlier.turns if earlier else ()), turn])
        )

    async def turn(self, response_id: str) -> StoredTurn | None:
        """For a request that refers to its items, which renews it as continuing it would."""
        data = await self._run("turn", response_id)
        return (await asyncio.to_thread(read_turns, data))[-1] if data else None

    async def history(self, response_id: str, renew: bool = True) -> History:
        """Raises ApiError if it cannot be continued."""
        turns = await self._run("history", response_id, *(["renew"] if renew else []))
        if turns and all(turns):
            return History(response_id, await asyncio.to_thread(_read_history, turns))
        broken = f"The response with id {quote(response_id)} continues one that is no longer stored."
        message = broken if turns else self.not_found(response_id)
        raise ApiError(message, "previous_response_id", code="previous_response_not_found")

    async def response(self, response_id: str) -> Json | None:
        data = await self._run("read", response_id)
        found: Json | None = parse_json(data) if data else None
        return found

    async def delete(self, response_id: str) -> bool:
        return bool(await self._run("delete", response_id))

    @property
    def cause_of_absence(self) -> str:
        return "it is unknown, deleted or expired" if self.enabled else "this server stores none"

    def not_found(self, response_id: str) -> str:
        return f"The response with id {quote(response_id)} was not found: {self.cause_of_absence}."

    async def _run(self, operation: Operation, response_id: str, *arguments: bytes | str) -> Any:
        if self._records is None or not _ID.fullmatch(response_id):
            return None
        return await self._records.run(operation, response_id, *arguments)


def _read_history(records: Sequence[bytes]) -> list[StoredTurn]:
    return [turn for record in reversed(records) for turn in read_turns(record)]
