"""Requests that have crashed a worker on their own are remembered, so that a retry crashes no more."""

import hashlib
import time
from collections.abc import Mapping

from fourstroke.v1.request_pb2 import Request

MEMORY_SECONDS = 600
MOST_CULPRITS = 1000  # one Redis command must hold them all


class Culprits:
    def __init__(self) -> None:
        self.until: dict[bytes, float] = {}  # by digest, in Unix time, which another scheduler can read
        self.unrecorded = False

    def remember(self, request: Request) -> None:
        self.restore(self.until | {retry_digest(request): time.time() + MEMORY_SECONDS})
        self.unrecorded = True

    def restore(self, until: Mapping[bytes, float]) -> None:
        latest = sorted(until, key=until.__getitem__)[-MOST_CULPRITS:]
        now = time.time()
        self.until = {each: min(until[each], now + MEMORY_SECONDS) for each in latest if until[each] > now}

    def forget_old(self) -> None:
        self.restore(self.until)

    def seconds_left(self, request: Request) -> float:
        """For how long the request is still refused."""
        return max(self.until.get(retry_digest(request), 0) - time.time(), 0) if self.until else 0


def retry_digest(request: Request) -> bytes:
    """It covers all that a retry repeats. An unseeded retry gets a new seed, so seeds are left out."""
    same = Request.FromString(request.SerializeToString())
    same.cache_salt = same.cache_salt.removesuffix(same.id)  # which is added if prefixes are not shared
    same.id = same.trace_id = same.tenant = ""  # the salt already tells tenants apart
    same.weight = same.priority = same.sampling.seed = same.sampling.choice = 0
    return hashlib.blake2b(same.SerializeToString(deterministic=True), digest_size=16).digest()
