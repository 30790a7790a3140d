"""Where a tenant stands against its quota, in the headers and the refusal that the SDKs know."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fourstroke.gateway.owners import Tenant
from fourstroke.gateway.protocol.errors import ApiError


@dataclass(frozen=True)
class Standing:
    tenant: Tenant
    obstacle: str  # the limit that keeps a request out, or "unread"; empty if it is admitted
    requests: float  # used, and not yet forgiven
    tokens: float

    @property
    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for kind, (used, limit) in self._meters.items():
            if limit:
                remaining, seconds = max(math.floor(limit - used), 0), 60 * used / limit
                full_at = datetime.now(UTC) + timedelta(seconds=math.ceil(seconds))
                headers |= {
                    f"x-ratelimit-limit-{kind}": str(limit),
                    f"x-ratelimit-remaining-{kind}": str(remaining),
                    f"x-ratelimit-reset-{kind}": f"{seconds:.3f}s",
                    f"anthropic-ratelimit-{kind}-limit": str(limit),
                    f"anthropic-ratelimit-{kind}-remaining": str(remaining),
                    f"anthropic-ratelimit-{kind}-reset": f"{full_at:%Y-%m-%dT%H:%M:%SZ}",
                }
        if self.obstacle:
            headers["retry-after"] = str(math.ceil(self._wait))
            headers["retry-after-ms"] = str(math.ceil(1000 * self._wait))
        return headers

    @property
    def refusal(self) -> ApiError:
        """Codex takes its delay from the words "try again in"."""
        limit = "tokens_per_minute" if self.obstacle == "unread" else self.obstacle
        reached = f"{self.tenant.name} has reached its {limit} of {getattr(self.tenant, limit)}"
        message = f"Rate limit reached: {reached}. Please try again in {self._wait:.3f}s."
        return ApiError(message, status=429, code="rate_limit_exceeded")

    @property
    def _meters(self) -> dict[str, tuple[float, int]]:
        return {
            "requests": (self.requests, self.tenant.requests_per_minute),
            "tokens": (self.tokens, self.tenant.tokens_per_minute),
        }

    @property
    def _wait(self) -> float:
        """Nobody knows when a running request will end, so that gets a second."""
        seconds = max(
            (60 * (used + 1 - limit) / limit for used, limit in self._meters.values() if limit), default=0
        )
        return seconds + 0.001 if seconds > 0 else 1
