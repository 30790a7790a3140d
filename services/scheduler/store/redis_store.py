"""The connection to Redis: the lease, atomic commits, and reading the record back."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any

import msgpack
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError, ResponseError

from fourstroke.common.errors import StartupError
from fourstroke.common.redis_client import leave_if_replica, open_redis
from fourstroke.scheduler.policy.journal import BlockNote
from fourstroke.scheduler.store import layout
from fourstroke.scheduler.store.recorder import Commit
from fourstroke.scheduler.store.stored import Stored, read_identity, read_request

log = logging.getLogger(__name__)

LEASE_MS = 1500
_PATIENCE_SECONDS = 1.0
_SLOWEST_BYTES_PER_SECOND = 10 << 20
_READ_SECONDS = 60
_SCANNED = 1000  # keys at a time
_FULL = 0.8  # of maxmemory: the rest is for the output of admitted requests
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class Unreachable(Exception):
    """Redis did not answer. A commit may or may not have been made."""


class Stale(Exception):
    """Redis lacks earlier commits."""


class Deposed(Exception):
    """A scheduler with a higher fence has taken over."""


class RedisStore:
    def __init__(self, url: str, password_file: str | None = None) -> None:
        self._redis: Any = open_redis(url, password_file)
        shared, *scripts = (
            files(__package__).joinpath(name).read_text()
            for name in ("keys.lua", "commit.lua", "acquire.lua")
        )
        self._commit, self._acquire = (self._redis.register_script(shared + script) for script in scripts)

    async def close(self) -> None:
        await self._redis.aclose()

    async def look(self) -> tuple[bool, bool]:
        """Whether the lease is held, and whether Redis has a record at all."""
        async with self._reaching():
            asked = self._redis.pipeline().pttl(layout.LEASE).hget(layout.META, "layout")
            lease_ms, version = await _read(asked, 0, b"")
        if version.isdigit() and len(version) < 6 and int(version) > layout.VERSION:
            raise StartupError(
                f"Redis holds records in layout {version.decode()}, and this fourstroke "
                f"knows layout {layout.VERSION}: upgrade it, or give it another database."
            )
        return 0 <= lease_ms <= layout.LIFE_MS, bool(version)

    async def acquire(self, fence_seen: int) -> int:
        """The fence of a new term, or 0 if another scheduler holds the lease."""
        async with self._reaching():
            keys = [layout.META, layout.LEASE]
            return int(await self._acquire(keys, [fence_seen, LEASE_MS, layout.LIFE_MS]))

    async def release(self, fence: int) -> None:
        async with self._reaching():
            await self._redis.eval(_RELEASE, 1, layout.LEASE, fence)

    async def commit(self, commit: Commit, fence: int, number: int, renew: bool) -> None:
        packed = msgpack.packb(commit.commands, use_bin_type=False)  # Redis reads only the older format
        keys = [layout.META, layout.LEASE, layout.QUEUE, layout.RUNNING, layout.REQUEST, layout.BLOCKS]
        arguments = [fence, number, int(commit.whole), LEASE_MS, layout.LIFE_MS, int(renew), packed]
        async with self._reaching(len(packed) / _SLOWEST_BYTES_PER_SECOND):
            outcome = await self._commit(keys, arguments)
        if outcome != b"ok":
            # Nothing can have overtaken a whole commit that was waited for, so only a new term helps.
            raise Deposed if outcome == b"deposed" or commit.whole else Stale

    async def load(self) -> Stored:
        async with self._reaching(_READ_SECONDS):
            head = self._redis.pipeline().hget(layout.META, "identity").hgetall(layout.RUNNING)
            head.zrange(layout.CULPRITS, 0, -1, withscores=True).zrange(layout.QUEUE, 0, -1)
            identity, lanes, culprits, queue = await _read(head, b"", {}, [], [])
            body = self._redis.pipeline()
            for name in queue:
                body.mget(layout.REQUEST.encode() + name, layout.BLOCKS.encode() + name)
            contents = await body.execute()
        requests = [
            request
            for name, (fragments, table) in zip(queue, contents, strict=True)
            if (request := read_request(name, fragments or b"", lanes.get(name), table or b""))
        ]
        if lost := len(queue) - len(requests):
            log.warning("%d requests in Redis are damaged or gone; their gateways will bring them back", lost)
        return Stored(read_identity(identity), requests, dict(culprits))

    async def notes(self, lane: str) -> list[BlockNote]:
        async with self._reaching(_READ_SECONDS):
            [notes] = await _read(self._redis.pipeline().hgetall(layout.CACHED + lane), {})
        return layout.unpack_notes(notes)

    async def tier_record(self, tier: str) -> bytes:
        async with self._reaching(_READ_SECONDS):
            [record] = await _read(self._redis.pipeline().get(layout.TIER + tier), b"")
        return bytes(record)

    async def cache_keys(self) -> list[bytes]:
        """All that say what a worker's caches hold, also of workers that are away."""
        async with self._reaching(_READ_SECONDS):
            scans = (self._redis.scan_iter(start + "*", _SCANNED) for start in (layout.CACHED, layout.TIER))
            return [key for scan in scans async for key in scan]

    async def room(self) -> float:
        """Bytes that new requests may take."""
        async with self._reaching():
            with contextlib.suppress(ResponseError, KeyError):  # a managed Redis may not say
                memory = await self._redis.info("memory")
                if memory["maxmemory"]:
                    return float(_FULL * memory["maxmemory"] - memory["used_memory"])
        return float("inf")

    @contextlib.asynccontextmanager
    async def _reaching(self, extra_seconds: float = 0) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS + extra_seconds):
                yield
        except (AuthenticationError, NoPermissionError) as error:
            raise StartupError(f"Redis refused the user or password: {error}") from None
        except (RedisError, OSError) as error:
            await leave_if_replica(self._redis, error)
            raise Unreachable(str(error) or "It does not answer.") from None


async def _read(pipeline: Any, *empty: object) -> list[Any]:
    """A key that is missing or of a foreign type reads as empty."""
    answers = await pipeline.execute(raise_on_error=False)
    for answer in answers:
        if isinstance(answer, Exception) and "WRONGTYPE" not in str(answer):
            raise answer
    pairs = zip(answers, empty, strict=True)
    return [blank if answer is None or isinstance(answer, Exception) else answer for answer, blank in pairs]
