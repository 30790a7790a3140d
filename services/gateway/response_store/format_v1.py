"""Responses as release 0.1.0 stored them: one hash each, in the Redis that the scheduler uses too."""

from collections.abc import AsyncIterator

from redis.asyncio import Redis

PREFIX = "fourstroke:v1:response:"
BATCH = 256


async def ids_by_lineage(redis: Redis) -> list[str]:
    """The longest lineages come first, so each response comes before the one that it continues."""
    lengths: dict[str, int] = {}
    async for ids in id_batches(redis):
        pipeline = redis.pipeline(transaction=False)
        for response_id in ids:
            pipeline.hstrlen(PREFIX + response_id, "lineage")
        lengths.update(zip(ids, await pipeline.execute(), strict=True))
    return sorted(lengths, key=lengths.__getitem__, reverse=True)


async def copy_all(source: Redis, target: Redis) -> list[str]:
    """Returns their keys."""
    copied: list[str] = []
    async for ids in id_batches(source):
        keys = [PREFIX + response_id for response_id in ids]
        reading, writing = source.pipeline(), target.pipeline()
        for key in keys:
            reading.hgetall(key)
            reading.pexpiretime(key)
        found = await reading.execute()
        for key, fields, deadline in zip(keys, found[::2], found[1::2], strict=True):
            if fields:
                writing.hset(key, mapping=fields)
            if deadline > 0:
                writing.pexpireat(key, deadline)
        await writing.execute()
        copied += keys
    return copied


async def id_batches(redis: Redis) -> AsyncIterator[list[str]]:
    cursor = None
    while cursor != 0:
        cursor, keys = await redis.scan(cursor or 0, f"{PREFIX}*", BATCH)
        yield [(key.decode() if isinstance(key, bytes) else key).removeprefix(PREFIX) for key in keys]
