"""A connection to Redis, as the scheduler and the gateway both make it."""

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ReadOnlyError

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import read_secret

MOST_CONNECTIONS = 64  # further commands wait their turn


def open_redis(url: str, password_file: str | None = None, timeout: float | None = None) -> Redis:
    """A password in the URL wins over the file's. Nothing is retried: only the caller knows what may be."""
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=MOST_CONNECTIONS,
            timeout=timeout,
            password=read_secret(password_file) if password_file else None,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
        )
    except ValueError:  # its text could hold the password
        raise StartupError(
            "A Redis URL has a bad port or option, or a password that needs escaping."
        ) from None
    return Redis.from_pool(pool)


async def leave_if_replica(client: Redis, error: Exception) -> bool:
    """After a failover, open connections still lead to the old primary, and only new ones to its heir."""
    # Before Redis 7, a script's error only quotes the refusal.
    if is_replica := isinstance(error, ReadOnlyError) or "-READONLY " in str(error):
        await client.connection_pool.disconnect(inuse_connections=False)
    return is_replica
