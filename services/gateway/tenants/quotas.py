"""Quotas hold across gateways, through Redis. quotas.lua does the counting.

Rate-limiting libraries charge a known cost on entry. Here it is known only later how much of the prompt was
cached, and how long the answer runs. So a request enters while any quota is left, and may leave a debt.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from importlib.resources import files
from time import monotonic

from redis.exceptions import RedisError

from fourstroke.common.redis_client import leave_if_replica, open_redis
from fourstroke.gateway.owners import Tenant
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tenants.standing import Standing
from fourstroke.gateway.tenants.usage import TENANT_TOKENS
from fourstroke.gateway.tracing import current_trace

log = logging.getLogger(__name__)

PREFIX = "fourstroke:quota:"
LIFE_SECONDS = 10  # for which a silent gateway's requests still count as open
UNREAD_SECONDS = 10  # that a request waits to learn whether the prompts before it were cached
_REPORT_SECONDS = 0.25
_PATIENCE_SECONDS = 2


@dataclass
class _Account:
    """This gateway's part of one tenant's use."""

    tenant: Tenant
    open: int = 0
    unread: int = 0  # tokens of admitted prompts, of which it is not yet known how many are cached
    spent: int = 0  # tokens that Redis has not been told of
    is_changed: bool = False
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # reports must arrive in order


class Lease:
    """One admitted request's hold on its tenant's quota."""

    def __init__(self, account: _Account, prompt_tokens: int) -> None:
        self.account = account
        self._unread = prompt_tokens
        self._is_open = True
        self._generated = TENANT_TOKENS.labels(account.tenant.name, "generation")
        account.open += 1
        account.unread += prompt_tokens

    def count_prompt(self, tokens: int, cached: int) -> None:
        self._unread -= tokens
        self.account.unread -= tokens
        self.account.spent += tokens - cached
        TENANT_TOKENS.labels(self.account.tenant.name, "prompt").inc(tokens - cached)
        TENANT_TOKENS.labels(self.account.tenant.name, "cached").inc(cached)

    def count_output(self, tokens: int) -> None:
        self.account.spent += tokens
        self._generated.inc(tokens)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.account.open -= 1
            self.account.unread -= self._unread
            self.account.is_changed = True


class Quotas:
    def __init__(self, settings: GatewaySettings) -> None:
        self._recovery_timeout = settings.recovery_timeout
        self._id = secrets.token_hex(8)
        self._accounts: dict[str, _Account] = {}
        self._redis = None
        if settings.redis_url and settings.api_keys_file:
            self._redis = open_redis(settings.redis_url, settings.redis_password_file, _PATIENCE_SECONDS)
            self._script = self._redis.register_script(files(__package__).joinpath("quotas.lua").read_text())

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            if self._redis:
                stack.push_async_callback(self._redis.aclose)
                stack.push_async_callback(self._report_all)
                stack.callback(asyncio.create_task(self._keep_reporting()).cancel)
            yield

    async def admit(self, tenant: Tenant, prompt_tokens: int) -> Lease:
        """Raises ApiError: 429 past a quota, and 503 if Redis does not come back. `close` the lease."""
        account = self._accounts.setdefault(tenant.owner, _Account(tenant))
        if not account.tenant.has_quota:
            account.spent = 0
        account.tenant = tenant
        if not tenant.has_quota:
            return Lease(account, prompt_tokens)
        started = monotonic()
        while True:
            async with account.turn:
                standing = await self._report(account, prompt_tokens, started + self._recovery_timeout)
                if standing:
                    current_trace().headers = standing.headers
                    if not standing.obstacle:
                        return Lease(account, prompt_tokens)
            waited = monotonic() - started
            if standing and (standing.obstacle != "unread" or waited > UNREAD_SECONDS):
                raise standing.refusal
            if not standing and waited > self._recovery_timeout:
                raise ApiError("Redis, which counts this key's quota, is out of reach.", status=503)
            await asyncio.sleep(min(0.02 + waited / 4, 1))

    async def settle(self, lease: Lease) -> None:
        """Before the client has its answer, so that its next request finds this one counted and closed."""
        lease.close()
        if lease.account.tenant.has_quota:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._report_changes(lease.account)), _PATIENCE_SECONDS)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._report_all()

    async def _report_all(self) -> None:
        for account in self._accounts.values():
            account.is_changed |= account.open > 0
        due = [each for each in self._accounts.values() if each.tenant.has_quota and each.is_changed]
        await asyncio.gather(*map(self._report_changes, due))

    async def _report_changes(self, account: _Account) -> None:
        async with account.turn:
            if account.is_changed:
                await self._report(account)

    async def _report(
        self, account: _Account, asked: int | None = None, deadline: float = float("inf")
    ) -> Standing | None:
        """None if Redis is out of reach. The caller has the account's turn."""
        assert self._redis is not None
        if monotonic() > deadline:
            return None
        tenant, spent = account.tenant, account.spent
        limits = tenant.requests_per_minute, tenant.tokens_per_minute, tenant.max_concurrent_requests
        use = account.open, account.unread, spent, "" if asked is None else asked
        account.spent, account.is_changed = 0, False
        try:
            obstacle, requests, tokens = await self._script(
                [PREFIX + tenant.owner], [self._id, LIFE_SECONDS, *limits, *use]
            )
        except (RedisError, OSError) as error:
            log.debug("Cannot count a quota: %s", error)
            account.spent, account.is_changed = account.spent + spent, True
            await leave_if_replica(self._redis, error)
            return None
        except asyncio.CancelledError:  # Redis may have let in a request whose client has left
            account.is_changed = True
            raise
        return Standing(tenant, obstacle.decode(), float(requests), float(tokens))
