"""Finished responses in Redis, so that any gateway can continue one by its id.

Each holds only what it added to its conversation, and is found only by its owner. records.lua has the keys,
and budget.lua limits what they take.
"""

import asyncio
import contextlib
import logging
import re
import sys
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from prometheus_client import Counter

from fourstroke.common.metrics import REGISTRY
from fourstroke.common.redis_client import open_redis
from fourstroke.gateway.memory import hold, workspace
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json, dump_json
from fourstroke.gateway.response_store.allowance import TURN_BYTES, LoadAllowance
from fourstroke.gateway.response_store.purge import Purger
from fourstroke.gateway.response_store.records import (
    FULL,
    PATIENCE_SECONDS,
    TOO_LARGE,
    Argument,
    Operation,
    Records,
)
from fourstroke.gateway.response_store.turns import StoredTurn, TurnRecord, read_turns, write_turns
from fourstroke.gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

NOT_STORED = Counter(
    "fourstroke_responses_not_stored",
    "Responses that said store: false because Redis had no room for them, or was out of reach.",
    registry=REGISTRY,
)

_ID = re.compile(r"resp_[0-9a-f]{32}")
_BULK_BYTES = 1 << 18
_WARNING_SECONDS = 60


@dataclass(frozen=True)
class History:
    """A conversation, up to and including one response."""

    response_id: str
    turns: Sequence[StoredTurn]


class ResponseStore:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        urls = dict.fromkeys(url for url in (settings.response_redis_url, settings.redis_url) if url)
        self._clients = [open_redis(url, settings.redis_password_file, PATIENCE_SECONDS) for url in urls]
        self._purge_interval = settings.response_purge_interval
        # Redis's buffers count towards its maxmemory, so large transfers take turns.
        self._bulk = asyncio.Lock()
        self._quiet_until = 0.0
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
            if self._records:
                stack.callback(asyncio.create_task(self._records.follow_old()).cancel)
            yield

    async def save(self, response: Json, earlier: History | None, turn: StoredTurn) -> bool:
        """False if there is no room for it, or Redis is out of reach."""
        outcome = None
        with contextlib.suppress(ApiError):
            if earlier:
                outcome = await self._save(response, [turn], earlier.response_id)
            if not outcome:
                # If what it continues was deleted or expired meanwhile, it takes that history with it.
                outcome = await self._save(response, [*(earlier.turns if earlier else ()), turn])
        if outcome and outcome != FULL:
            return True
        NOT_STORED.inc()
        if outcome == FULL and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            log.warning("No room to store a response: see --max-response-store-bytes and Redis's maxmemory")
        return False

    async def turn(self, response_id: str, with_inputs: bool, allowance: LoadAllowance) -> TurnRecord | None:
        """For a request that refers to its items, which renews it as continuing it would."""
        fields = ("messages", "outputs") if with_inputs else ("outputs",)
        found = await self._load("turn", response_id, allowance.bytes_left, TURN_BYTES, *fields)
        if found == TOO_LARGE:
            raise allowance.refusal("input")
        if not found:
            return None
        record = TurnRecord(found[0] if with_inputs else b"", found[-1] or b"")
        allowance.take_bytes(sum(map(len, record)), 1, "input")
        return record

    async def history(
        self, response_id: str, allowance: LoadAllowance | None = None, renew: bool = True
    ) -> History:
        """Raises ApiError if it cannot be continued."""
        allowance = allowance or LoadAllowance(self._settings)
        renewal = ["renew"] if renew else []
        found = await self._load("history", response_id, allowance.bytes_left, TURN_BYTES, *renewal)
        if found == TOO_LARGE:
            raise allowance.refusal("previous_response_id")
        if found and all(found):
            records = [TurnRecord(messages, outputs or b"") for messages, outputs in reversed(found)]
            allowance.take_bytes(sum(map(len, chain(*records))), len(records), "previous_response_id")
            async with workspace():
                return History(response_id, await asyncio.to_thread(_read_history, records, allowance))
        broken = f"The response with id {quote(response_id)} continues one that is no longer stored."
        message = broken if found else self.not_found(response_id)
        raise ApiError(message, "previous_response_id", code="previous_response_not_found")

    async def response(self, response_id: str) -> bytes | None:
        """As the JSON that it was answered in."""
        found: bytes | None = await self._load("read", response_id, sys.maxsize)
        hold(len(found or b""))
        return found

    async def delete(self, response_id: str) -> bool:
        return bool(await self._run("delete", response_id))

    @property
    def cause_of_absence(self) -> str:
        return "it is unknown, deleted or expired" if self.enabled else "this server stores none"

    def not_found(self, response_id: str) -> str:
        return f"The response with id {quote(response_id)} was not found: {self.cause_of_absence}."

    async def _save(self, response: Json, turns: Sequence[StoredTurn], *parent: str) -> Any:
        fields = await asyncio.to_thread(lambda: (dump_json(response), *write_turns(turns)))
        budget, lengths = self._settings.max_response_store_bytes or "", list(map(len, fields))
        if await self._run("make_room", response["id"], budget, *lengths) == FULL:
            return FULL
        async with self._bulk if sum(lengths) > _BULK_BYTES else contextlib.nullcontext():
            return await self._run("save", response["id"], budget, *fields, *parent)

    async def _load(self, operation: Operation, response_id: str, most: int, *rest: Argument) -> Any:
        found = await self._run(operation, response_id, min(most, _BULK_BYTES), *rest)
        if found != TOO_LARGE:
            return found
        async with self._bulk:
            return await self._run(operation, response_id, most, *rest)

    async def _run(self, operation: Operation, response_id: str, *arguments: Argument) -> Any:
        if self._records is None or not _ID.fullmatch(response_id):
            return None
        return await self._records.run(operation, response_id, *arguments)


def _read_history(records: Sequence[TurnRecord], allowance: LoadAllowance) -> list[StoredTurn]:
    allowance.take_values(chain(*records), "previous_response_id")
    return [turn for record in records for turn in read_turns(record)]
