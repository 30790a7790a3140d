"""The calling end of gRPC links: find every peer behind some addresses, and stay linked to each."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import grpc

from fourstroke.common.hosts import split_address
from fourstroke.common.rpc.link import IDENTITY_KEY, SECRET_KEY, link_options, read_pem, secret_proof
from fourstroke.common.settings import ServiceSettings
from fourstroke.v1.identity_pb2 import Identity

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.1
_REFUSED_RETRY_SECONDS = 1
_LOOKUP_SECONDS = 2
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)
_CHANNEL_OPTIONS = [
    *link_options(silence_ms=1500),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel must not inherit an old one's back-off
]


class Refused(Exception):
    """The two ends cannot work together until an operator changes one of them."""


class Peer(NamedTuple):
    address: str  # IP:PORT or unix:PATH
    host: str  # the name that its certificate must bear


Session = Callable[[grpc.aio.Channel, str], Awaitable[None]]  # the second argument is the address


class Dialer:
    def __init__(
        self, service: str, addresses: Sequence[str], settings: ServiceSettings, identity: Identity
    ) -> None:
        self._service = service
        self._addresses = addresses
        authorities = settings.rpc_tls_ca
        self._tls = grpc.ssl_channel_credentials(read_pem(authorities)) if authorities else None
        self._peers: set[Peer] = set()
        self._refusals: dict[Peer, str] = {}
        self.metadata = ((SECRET_KEY, secret_proof(settings)), (IDENTITY_KEY, identity.SerializeToString()))

    @property
    def refusal(self) -> str | None:
        """Why a peer that is in reach cannot be used."""
        return next(iter(self._refusals.values()), None)

    async def find_peers(self) -> set[Peer]:
        """A name with several addresses, such as a scaled service's, stands for a peer at each."""
        return set().union(*await asyncio.gather(*map(_look_up, self._addresses)))

    def open(self, peer: Peer) -> grpc.aio.Channel:
        if self._tls is None:
            return grpc.aio.insecure_channel(peer.address, _CHANNEL_OPTIONS)
        options = [*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", peer.host)]
        return grpc.aio.secure_channel(peer.address, self._tls, options)

    async def stay_linked(self, session: Session) -> None:
        """Run `session` with each peer, again and again: whenever it ends or its peer is lost."""
        links: dict[Peer, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._peers = await self.find_peers()
                links = {peer: task for peer, task in links.items() if not task.done()}
                for peer in self._peers - links.keys():
                    links[peer] = tasks.create_task(self._link(peer, session))
                await asyncio.sleep(_LOOKUP_SECONDS if self._peers else 4 * RETRY_SECONDS)

    async def _link(self, peer: Peer, session: Session) -> None:
        while peer in self._peers:
            refusal = await self._attempt(peer, session)
            if refusal is None:
                self._refusals.pop(peer, None)
            elif refusal != self._refusals.get(peer):
                self._refusals[peer] = refusal
                log.error("No link to the %s at %s: %s", self._service, peer.address, refusal)
            await asyncio.sleep(_REFUSED_RETRY_SECONDS if refusal else RETRY_SECONDS)
        self._refusals.pop(peer, None)

    async def _attempt(self, peer: Peer, session: Session) -> str | None:
        channel = self.open(peer)
        try:
            await session(channel, peer.address)
        except Refused as error:
            return str(error)
        except grpc.aio.AioRpcError as error:
            details = error.details() or ""
            if error.code() in _REFUSALS or "ssl" in details.lower() or "tls" in details.lower():
                return details
            log.debug("No link to the %s at %s: %s", self._service, peer.address, details)
        finally:
            await channel.close()
        return None


async def _look_up(address: str) -> set[Peer]:
    if address.startswith("unix:"):
        return {Peer(address, "localhost")}
    host, port = split_address(address)
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()  # a container's name exists only while it runs
    # One family only, or a host with both would count as two peers.
    four = {Peer(f"{place[0]}:{port}", host) for family, *_, place in found if family == socket.AF_INET}
    return four or {Peer(f"[{place[0]}]:{port}", host) for *_, place in found}
