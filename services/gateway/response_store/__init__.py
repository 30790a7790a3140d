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
from fourstroke.gateway.protocol.request import FunctionCall, Message
from fourstroke.gateway.response_store.purge import Purger
from fourstroke.gateway.response_store.records import PATIENCE_SECONDS, Operation, Records
from fourstroke.gateway.settings import GatewaySettings

_ID = re.compile(r"resp_[0-9a-f]{32}")


@dataclass(frozen=True)
class History:
    """A conversation, up to and including one response."""

    response_id: str
    messages: Sequence[Message]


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

    async def save(self, response: Json, earlier: History | None, messages: Sequence[Message]) -> None:
        answer = dump_json(response)
        if earlier:
            if await self._run("save", response["id"], answer, dump_json(messages), earlier.response_id):
                return
            # What it continues was deleted or expired during the answer, so it takes that history with it.
            messages = [*earlier.messages, *messages]
        await self._run("save", response["id"], answer, dump_json(messages))

    async def history(self, response_id: str) -> History:
        """Raises ApiError if it cannot be continued."""
        turns = await self._run("history", response_id)
        if turns and all(turns):
            return History(response_id, await asyncio.to_thread(_read_messages, turns[::-1]))
        broken = f"The response with id {quote(response_id)} continues one that is no longer stored."
        message = broken if turns else self.not_found(response_id)
        raise ApiError(message, "previous_response_id", code="previous_response_not_found")

    async def response(self, response_id: str) -> Json | None:
        data = await self._run("read", response_id)
        found: Json | None = parse_json(data) if data else None
        return found

    async def delete(self, response_id: str) -> bool:
        return bool(await self._run("delete", response_id))

    def not_found(self, response_id: str) -> str:
        cause = "it is unknown, deleted or expired" if self.enabled else "this server stores none"
        return f"The response with id {quote(response_id)} was not found: {cause}."

    async def _run(self, operation: Operation, response_id: str, *arguments: bytes | str) -> Any:
        if self._records is None or not _ID.fullmatch(response_id):
            return None
        return await self._records.run(operation, response_id, *arguments)


def _read_messages(turns: Sequence[bytes]) -> list[Message]:
    return [
        Message(**fields | {"calls": [FunctionCall(**call) for call in fields["calls"]]})
        for turn in turns
        for fields in parse_json(turn)
    ]
