"""Who used what, by tenant name."""

from prometheus_client import Counter

from fourstroke.common.metrics import REGISTRY

TENANT_REQUESTS = Counter(
    "fourstroke_tenant_requests", "A tenant's POST requests.", ["tenant", "status"], registry=REGISTRY
)
TENANT_TOKENS = Counter(
    "fourstroke_tenant_tokens",
    "A tenant's tokens: prompt (not cached), cached and generation.",
    ["tenant", "kind"],
    registry=REGISTRY,
)


def show_zeros(name: str) -> None:
    """A rate needs the zero before the first count."""
    for status in (200, 400, 429, 503):
        TENANT_REQUESTS.labels(name, status)
    for kind in ("prompt", "cached", "generation"):
        TENANT_TOKENS.labels(name, kind)
