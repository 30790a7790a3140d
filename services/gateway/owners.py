"""Whose request is being answered. Cached prompts and stored responses are private to their owner."""

import hashlib
from contextvars import ContextVar
from dataclasses import replace

from fourstroke.gateway.protocol.request import GenerationRequest

# Empty on a server with no key, whose clients are all one owner.
current_owner: ContextVar[str] = ContextVar("owner", default="")


def owner_of(key_digest: bytes) -> str:
    """The same at every gateway and after a restart. It reaches Redis, where the key must not."""
    return hashlib.blake2b(key_digest, digest_size=16, person=b"fourstroke owner").hexdigest()


def made_private(request: GenerationRequest) -> GenerationRequest:
    """The salt keys every cache of prompts. The owner comes first, so no client's salt can pass for one."""
    salt = f"{current_owner.get()}:{request.sampling.cache_salt}"
    return replace(request, sampling=request.sampling.model_copy(update={"cache_salt": salt}))
