"""The keys that open this gateway: those of --api-key, and those that --api-keys-file holds now."""

import asyncio
import logging
import os
from pathlib import Path

from prometheus_client import Gauge

from fourstroke.common.errors import StartupError
from fourstroke.common.metrics import REGISTRY
from fourstroke.gateway.owners import Tenant, owner_of_key
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tenants.keys_file import BadKeysFile, key_digest, read_keys
from fourstroke.gateway.tenants.usage import show_zeros

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_FILE_OK = Gauge(
    "fourstroke_api_keys_file_ok",
    "0 while --api-keys-file is refused, and older keys hold.",
    registry=REGISTRY,
)


class Keyring:
    def __init__(self, settings: GatewaySettings, has_redis: bool) -> None:
        self.is_needed = bool(settings.api_key or settings.api_keys_file)
        self._path = Path(settings.api_keys_file).expanduser() if settings.api_keys_file else None
        self._has_redis = has_redis
        digests = (key_digest(os.fsencode(key)) for key in settings.api_key)
        self._unnamed = {digest: Tenant(owner=owner_of_key(digest)) for digest in digests}
        self._tenants = self._unnamed
        self._content = self._read()
        if problem := self._adopt():
            raise StartupError(f"{problem}.")

    def find(self, key: bytes) -> Tenant | None:
        """By digest, so the time that this takes tells nothing of any key."""
        return self._tenants.get(key_digest(key))

    async def follow_file(self) -> None:
        """Compares contents: an editor or Kubernetes may swap in a file of any age."""
        previous = self._content
        while self._path:
            await asyncio.sleep(_POLL_SECONDS)
            content = await asyncio.to_thread(self._read)
            if content == previous != self._content:  # seen twice, so it is not half written
                self._content = content
                if problem := self._adopt():
                    log.error("%s. The keys from before stay", problem)
                else:
                    log.info("Read %s again: there are %d keys", self._path, len(self._tenants))
            previous = content

    def _read(self) -> bytes | str:
        """The file's content, or why there is none."""
        try:
            return self._path.read_bytes() if self._path else b"keys = []"
        except OSError as error:
            return f"Cannot read {self._path} (--api-keys-file): {error.strerror}"

    def _adopt(self) -> str | None:
        _FILE_OK.set(0)
        if isinstance(self._content, str):
            return self._content
        try:
            self._tenants = self._unnamed | read_keys(self._content, self._has_redis)
        except BadKeysFile as error:
            return f"{self._path} (--api-keys-file) is refused at {error}"
        _FILE_OK.set(1)
        for tenant in self._tenants.values() if self.is_needed else [Tenant()]:
            show_zeros(tenant.name)
        return None
