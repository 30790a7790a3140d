"""Takes deleted and expired responses off the disk, where Redis's append-only file would keep them."""

import asyncio
import logging

from redis import exceptions
from redis.asyncio import Redis

log = logging.getLogger(__name__)

_SCAN_KEYS = 1000


class Purger:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._purged: tuple[object, ...] | None = None  # what Redis had removed by the last rewrite

    async def run(self, interval: float) -> None:
        reported = None
        while True:
            try:
                await self.purge()
                reported = None
            except exceptions.ConnectionError:  # it is starting or lost, and the next round finds out
                pass
            except exceptions.RedisError as error:
                if type(error) is not reported:
                    log.warning("Cannot purge deleted responses from Redis's disk: %s", error)
                reported = type(error)
            await asyncio.sleep(interval)

    async def purge(self) -> None:
        """Start a rewrite of the file, unless Redis has removed nothing since the last one."""
        if not (await self._redis.info("persistence")).get("aof_enabled"):
            return
        # Redis may keep an expired key, and write it out again, until something looks at it.
        async for _ in self._redis.scan_iter("fourstroke:*", _SCAN_KEYS):
            pass
        facts = await self._redis.info("all")
        removed = facts.get("run_id"), facts.get("expired_keys"), facts.get("cmdstat_del", {}).get("calls")
        if facts.get("aof_last_bgrewrite_status") == "err":
            log.warning("Redis failed to rewrite its append-only file, so deleted responses are still in it")
        elif removed == self._purged:
            return
        try:
            await self._redis.bgrewriteaof()
            self._purged = removed
        except exceptions.ResponseError as error:
            if "in progress" not in str(error):  # that one may be too early, so the next round tries again
                raise
