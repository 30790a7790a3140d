"""A connection to Redis, as the scheduler and the gateway both make it."""

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import read_secret


def open_redis(url: str, password_file: str | None = None, timeout: float | None = None) -> Redis:
    """A password in the URL wins over the file's. Nothing is retried: only the caller knows what may be."""
    try:
        client: Redis = Redis.from_url(
            url,
            password=read_secret(password_file) if password_file else None,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
        )
    except ValueError:  # its text could hold the password
        raise StartupError(
            "A Redis URL has a bad port or option, or a password that needs escaping."
        ) from None
    return client
