"""Finished responses in Redis, so that any gateway can continue one by its id.

Each is a hash at `fourstroke:v1:response:ID` with three JSON fields: `response` as it was answered,
`messages` for what it added to the conversation, and `lineage` for the ids of the conversation's responses,
oldest first. So a long conversation is stored once, not once per turn.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError

from fourstroke.common.errors import StartupError
from fourstroke.gateway.errors import ApiError, quote
from fourstroke.gateway.inference import Call, Message
from fourstroke.gateway.jsontext import Json, dump_json, parse_json
from fourstroke.gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_ID = re.compile(r"resp_[0-9a-f]{32}")
_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class History:
    lineage: Sequence[str] = ()
    messages: Sequence[Message] = ()


class ResponseStore:
    def __init__(self, settings: GatewaySettings) -> None:
        self._ttl = settings.response_ttl
        self._redis: Redis | None = None
        if settings.store_responses and settings.redis_url:
            try:
                self._redis = Redis.from_url(
                    settings.redis_url,
                    socket_timeout=_TIMEOUT_SECONDS,
                    socket_connect_timeout=_TIMEOUT_SECONDS,
                )
            except ValueError:  # its text could hold the password
                raise StartupError("--redis-url must be a redis://, rediss:// or unix:// URL.") from None

    @property
    def enabled(self) -> bool:
        return self._redis is not None

    async def close(self) -> None:
        if self._redis is not None:
            await self._redis.aclose()

    async def save(self, response: Json, earlier: Sequence[str], messages: Sequence[Message]) -> None:
        fields = {"response": response, "messages": messages, "lineage": [*earlier, response["id"]]}
        with self._connection() as redis:
            transaction = redis.pipeline()
            transaction.hset(_key(response["id"]), mapping={name: dump_json(v) for name, v in fields.items()})
            for response_id in (*earlier, response["id"]):
                transaction.expire(_key(response_id), self._ttl)
            await transaction.execute()

    async def history(self, response_id: str) -> History | None:
        """None if this response, or one that it continues, is not stored."""
        if (lineage := await self._read(response_id, "lineage")) is None:
            return None
        with self._connection() as redis:
            transaction = redis.pipeline()
            for ancestor in lineage:
                transaction.hget(_key(ancestor), "messages")
                transaction.expire(_key(ancestor), self._ttl)
            turns = (await transaction.execute())[::2]
        return None if None in turns else History(lineage, await asyncio.to_thread(_read_messages, turns))

    async def response(self, response_id: str) -> Json | None:
        found: Json | None = await self._read(response_id, "response")
        return found

    async def delete(self, response_id: str) -> bool:
        if not self._could_hold(response_id):
            return False
        with self._connection() as redis:
            return bool(await redis.delete(_key(response_id)))

    def not_found(self, response_id: str) -> str:
        cause = "it is unknown, deleted or expired" if self.enabled else "this server stores none"
        return f"The response with id {quote(response_id)} was not found: {cause}."

    async def _read(self, response_id: str, name: str) -> Any:
        if not self._could_hold(response_id):
            return None
        with self._connection() as redis:
            data = await redis.hget(_key(response_id), name)
        return parse_json(data) if isinstance(data, bytes) else None

    def _could_hold(self, response_id: str) -> bool:
        return self.enabled and _ID.fullmatch(response_id) is not None

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Redis]:
        assert self._redis is not None
        try:
            yield self._redis
        except RedisError as error:  # a refused command's text would quote the conversation
            log.warning("Stored responses are out of reach: %s", type(error).__name__)
            raise ApiError("Stored responses are out of reach; try again.", status=503) from None


def _key(response_id: str) -> str:
    return f"fourstroke:v1:response:{response_id}"


def _read_messages(turns: Sequence[bytes]) -> list[Message]:
    return [
        Message(**fields | {"calls": [Call(**call) for call in fields["calls"]]})
        for turn in turns
        for fields in parse_json(turn)
    ]
