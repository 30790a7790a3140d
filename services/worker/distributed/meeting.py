"""Where the machines of a group meet, each time that it starts. Needs no torch.

torch's own rendezvous admits anyone, and hangs on flags that differ or on a machine that leaves halfway. So
it begins only after this meeting, on a new port, and a machine keeps its call open for as long as it lives.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import grpc

from fourstroke.common.errors import StartupError
from fourstroke.common.hosts import is_loopback
from fourstroke.common.rpc.identity import PROTOCOL
from fourstroke.common.rpc.link import IDENTITY_KEY, SECRET_KEY, link_options, read_pem, secret_proof
from fourstroke.common.rpc.server import RpcServer
from fourstroke.common.settings import ModelSettings, flag_name
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.meeting_pb2 import JoinRequest, JoinResponse
from fourstroke.v1.meeting_pb2_grpc import (
    MeetingServiceServicer,
    MeetingServiceStub,
    add_MeetingServiceServicer_to_server,
)
from fourstroke.worker.config.machines import NodeConfig
from fourstroke.worker.config.settings import StepSettings, WorkerSettings
from fourstroke.worker.distributed.interfaces import own_address, use_interface_of

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
REMINDER_SECONDS = 60
PARTING_SECONDS = 1
_SHARED_FLAGS = (
    *(field.name for field in fields(StepSettings) if not hasattr(ModelSettings, field.name)),
    *("nnodes", "hf_overrides", "allreduce_use_symm_mem"),
)
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)


class Meeting(MeetingServiceServicer):
    """The first machine's end. `lose` hears of a rank whose machine has left after the start."""

    def __init__(
        self, machine: NodeConfig, ranks: int, settings: WorkerSettings, lose: Callable[[int, str], None]
    ) -> None:
        self._machine = machine
        self._settings = settings
        self._lose = lose
        self._ranks = range(ranks)
        self._missing = set(self._ranks) - set(machine.ranks)
        self._changed = threading.Condition()
        self._store_port = 0
        self._refusal = ""
        self._rpc = RpcServer("first machine", settings)
        options = [*_link_options(settings), ("grpc.so_reuseport", 0)]
        self._server = grpc.server(ThreadPoolExecutor(ranks + 1), options=options)
        add_MeetingServiceServicer_to_server(self, self._server)

    def open(self) -> str:
        """Gives the address that it listens on."""
        _require_secret(self._machine, self._settings)
        try:
            address = own_address(self._machine.host, self._machine.port)
        except OSError as error:
            raise StartupError(
                f"Cannot find {self._machine.host} (--master-addr): {error.strerror}."
            ) from None
        self._rpc.open(self._server, self._machine.address)
        use_interface_of(address)
        self._server.start()
        return address

    def gather(self, store_port: int) -> None:
        """Waits for all machines, and sends them on to the store."""
        log.info("Waiting at %s for the other machines", self._machine.address)
        with self._changed:
            if not self._changed.wait_for(lambda: not self._missing, self._settings.startup_stall_timeout):
                raise StartupError(
                    f"No machine has brought rank {min(self._missing)} to {self._machine.address} within "
                    f"{self._settings.startup_stall_timeout:g} s (--startup-stall-timeout)."
                )
            self._store_port = store_port
            self._changed.notify_all()

    def refuse(self, error: str) -> None:
        """Tells the other machines why the group cannot start."""
        with self._changed:
            self._refusal = error
            self._changed.notify_all()
        self._server.stop(PARTING_SECONDS).wait()

    def Join(self, request: JoinRequest, context: grpc.ServicerContext) -> Iterator[JoinResponse]:
        ranks = range(request.first_rank, request.first_rank + request.ranks)
        if refusal := self._rpc.refusal(context) or self._objection(request.flags, ranks):
            log.warning("Refusing the machine at %s. %s", context.peer(), refusal[1])
            context.abort(*refusal)
        with self._changed:
            if not self._missing.issuperset(ranks):
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "")
            self._missing.difference_update(ranks)
            self._changed.notify_all()
        log.info("The machine with ranks %d to %d has joined", ranks[0], ranks[-1])
        try:
            context.add_callback(self._wake)
            if self._await(context, lambda: self._store_port):
                yield JoinResponse(store_port=self._store_port)
                self._await(context, lambda: False)
        finally:
            self._part_with(ranks)

    def _objection(self, theirs: Mapping[str, str], ranks: range) -> tuple[grpc.StatusCode, str] | None:
        for flag, ours in _shared_flags(self._settings).items():
            if (other := theirs.get(flag)) != ours:
                problem = f"{flag} is {ours} on the first machine, but {other} on the one that joins."
                return grpc.StatusCode.FAILED_PRECONDITION, problem
        if not self._machine.ranks.stop <= ranks.start < ranks.stop <= len(self._ranks):
            problem = "--data-parallel-start-rank is below the first machine's --data-parallel-size-local."
            return grpc.StatusCode.FAILED_PRECONDITION, problem
        return None

    def _await(self, context: grpc.ServicerContext, condition: Callable[[], object]) -> bool:
        """False once the caller has gone."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._refusal or not context.is_active())
        if self._refusal:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._refusal)
        return context.is_active()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _part_with(self, ranks: range) -> None:
        with self._changed:
            if not self._store_port or self._refusal:
                self._missing.update(ranks)
                return
        self._lose(ranks[0], "has ended, or its machine is out of reach")


class Attendance:
    """Another machine's end."""

    def __init__(self, machine: NodeConfig, settings: WorkerSettings) -> None:
        self._machine = machine
        self._settings = settings

    def join(self) -> int:
        """Waits for as long as the first machine takes, and gives the port of its store."""
        machine, settings = self._machine, self._settings
        _require_secret(machine, settings)
        log.info("Joining the first machine at %s", machine.address)
        reminded_at = free_at = time.monotonic()
        while True:
            try:
                return self._call()
            except grpc.RpcError as error:
                code, cause = error.code(), error.details()
            except OSError as error:  # a name may appear only once its machine is up
                code, cause = grpc.StatusCode.UNAVAILABLE, error.strerror
            if code in _REFUSALS:
                raise StartupError(cause)
            now = time.monotonic()
            if code != grpc.StatusCode.ALREADY_EXISTS:
                free_at = now
            elif now - free_at > 2 * settings.hang_timeout:  # so it is not this machine's earlier life
                raise StartupError(f"Another machine has ranks that {machine.place} gives this one.")
            if now - reminded_at > REMINDER_SECONDS:
                log.warning("Still waiting for the first machine at %s: %s", machine.address, cause)
                reminded_at = now
            time.sleep(RETRY_SECONDS)

    def await_end(self) -> str | None:
        """Gives the first machine's refusal, if that has ended the group."""
        try:
            next(self._replies, None)
        except grpc.RpcError as error:
            return error.details() if error.code() in _REFUSALS else None
        return None

    def _call(self) -> int:
        machine, settings = self._machine, self._settings
        address = own_address(machine.host, machine.port)
        options = [*_link_options(settings), ("grpc.enable_http_proxy", 0)]
        if settings.rpc_tls_ca:
            credentials = grpc.ssl_channel_credentials(read_pem(settings.rpc_tls_ca))
            self._channel = grpc.secure_channel(machine.address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(machine.address, options)
        identity = Identity(protocol=PROTOCOL).SerializeToString()
        self._replies = MeetingServiceStub(self._channel).Join(
            JoinRequest(first_rank=machine.ranks[0], ranks=len(machine.ranks), flags=_shared_flags(settings)),
            metadata=((SECRET_KEY, secret_proof(settings)), (IDENTITY_KEY, identity)),
        )
        try:
            port: int = next(self._replies).store_port
        except grpc.RpcError:
            self._channel.close()  # or its pauses between tries would grow to minutes
            raise
        use_interface_of(address)
        return port


def _require_secret(machine: NodeConfig, settings: WorkerSettings) -> None:
    if not is_loopback(machine.host) and not secret_proof(settings):
        raise StartupError(
            f"Other hosts could join at {machine.address}: give every machine the same --rpc-secret."
        )


def _link_options(settings: WorkerSettings) -> list[tuple[str, int]]:
    return link_options(silence_ms=min(int(1000 * settings.hang_timeout), 2**31 - 1))


def _shared_flags(settings: WorkerSettings) -> dict[str, str]:
    return {
        flag_name(name): "absent" if value is None else json.dumps(value, sort_keys=True, default=vars)
        for name in _SHARED_FLAGS
        for value in [getattr(settings, name)]
    }
