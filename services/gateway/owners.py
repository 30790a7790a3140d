"""Whose request is being answered. Cached prompts and stored responses are private to their owner."""

import hashlib
from contextvars import ContextVar
from dataclasses import dataclass, replace

from fourstroke.gateway.protocol.request import GenerationRequest


@dataclass(frozen=True)
class Tenant:
    """What a key stands for. A limit of 0 is none."""

    name: str = "default"
    owner: str = ""  # a digest, the same at every gateway and after a restart
    weight: float = 1
    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    max_concurrent_requests: int = 0
    admin: bool = False  # unlike the rest, this may differ between a tenant's keys

    @property
    def has_quota(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.max_concurrent_requests)


EVERYONE = Tenant(admin=True)  # the clients of a server with no key

current_tenant: ContextVar[Tenant] = ContextVar("tenant", default=EVERYONE)


def owner_of_key(key_digest: bytes) -> str:
    """For a key that has no name. It reaches Redis, where the key must not."""
    return hashlib.blake2b(key_digest, digest_size=16, person=b"fourstroke owner").hexdigest()


def owner_of_name(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=16, person=b"fourstroke name").hexdigest()


def made_private(request: GenerationRequest) -> GenerationRequest:
    """The salt keys every cache of prompts. The owner comes first, so no client's salt can pass for one."""
    salt = f"{current_tenant.get().owner}:{request.sampling.cache_salt}"
    return replace(request, sampling=request.sampling.model_copy(update={"cache_salt": salt}))
