"""The worker as a process. Steps run on the main thread, which owns the kernels' thread pool."""

import gc
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.metrics import export_metrics
from fourstroke.common.rpc.server import SERVER_OPTIONS, RpcServer
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.worker_pb2 import (
    DescribeRequest,
    DescribeResponse,
    PrepareRequest,
    PrepareResponse,
    RunRequest,
    RunResponse,
)
from fourstroke.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from fourstroke.worker.checkpoint import identify_with_weights, open_checkpoint
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.distributed.launch import Seat
from fourstroke.worker.inbox import Fenced, HandOut, Inbox, keep_whole

_THREADS = 32  # one for each stream of steps; the others compile grammars


class WorkerService(WorkerServiceServicer):
    """Answers from the start, so that schedulers can tell loading from absence."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.rpc_server = RpcServer("worker", settings)
        self._description = DescribeResponse(loading=True)
        self._inbox: Inbox | None = None
        self._prepare: Callable[[str], None] | None = None

    def start(self, settings: WorkerSettings) -> grpc.Server:
        server = grpc.server(ThreadPoolExecutor(_THREADS), options=SERVER_OPTIONS)
        add_WorkerServiceServicer_to_server(self, server)
        self.rpc_server.open(server, settings.worker_listen)
        export_metrics("worker", lambda: self._inbox.running if self._inbox else 0, settings.metrics_listen)
        server.start()
        return server

    def ready(self, description: DescribeResponse, inbox: Inbox, prepare: Callable[[str], None]) -> None:
        gc.freeze()  # a full collection over all that was imported would pause every stream
        description.incarnation = uuid.uuid4().hex[:16]
        self._inbox, self._prepare, self._description = inbox, prepare, description
        self.rpc_server.report(serving=True)

    def Describe(self, request: DescribeRequest, context: grpc.ServicerContext) -> DescribeResponse:
        self._check(context)
        description = DescribeResponse(fence=self._inbox.fence if self._inbox else 0)
        description.MergeFrom(self._description)
        return description

    def Prepare(self, request: PrepareRequest, context: grpc.ServicerContext) -> PrepareResponse:
        self._check(context)
        if self._prepare is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "The worker is loading the model.")
        try:
            self._prepare(request.grammar)
        except ValueError as error:
            return PrepareResponse(error=str(error))
        return PrepareResponse()

    def Run(
        self, request_iterator: Iterator[RunRequest], context: grpc.ServicerContext
    ) -> Iterator[RunResponse]:
        self._check(context)
        if self._inbox is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "The worker is loading the model.")
        try:
            yield from self._inbox.serve(request_iterator)
        except Fenced:
            context.abort(grpc.StatusCode.ABORTED, "A scheduler with a higher fence drives this worker.")

    def _check(self, context: grpc.ServicerContext) -> None:
        if refusal := self.rpc_server.refusal(context):
            context.abort(*refusal)


def run(settings: WorkerSettings) -> None:
    """Torch takes a while to import, so that waits until rank 0 is listening."""
    seat = Seat.take(ParallelConfig.of(settings))
    if seat.rank > 0:
        from fourstroke.worker.group.members import Follower

        Follower(seat, settings).follow()
    service = WorkerService(settings)
    server = service.start(settings)
    try:
        if seat.parallel.ranks == 1:
            from fourstroke.worker.runner.startup import start_runner
            from fourstroke.worker.runner.startup_watchdog import StartupWatchdog
            from fourstroke.worker.tools.precompile import precompile

            checkpoint = open_checkpoint(settings)
            watchdog = StartupWatchdog(settings.startup_stall_timeout)
            runner, description = start_runner(checkpoint, settings, None, watchdog, precompile)
            inbox = _open_inbox(checkpoint, description, settings, keep_whole)
            if runner.offloader:
                runner.offloader.report = inbox.end_transfer
            service.ready(description, inbox, runner.logits_processors.prepare)
            runner.run(inbox.steps)
        else:
            from fourstroke.worker.group.members import Leader

            leader = Leader(seat, settings)
            with leader.to_the_end():
                checkpoint, description = leader.start()
                inbox = _open_inbox(checkpoint, description, settings, leader.hand_out)
                leader.end_transfer = inbox.end_transfer
                service.ready(description, inbox, leader.prepare)
                leader.runner.run(inbox.steps)
    finally:
        server.stop(grace=None)


def _open_inbox(
    checkpoint: Checkpoint, description: DescribeResponse, settings: WorkerSettings, hand_out: HandOut
) -> Inbox:
    """Opens the inbox, and completes the description."""
    description.identity.MergeFrom(_identify(checkpoint, settings))
    description.identity.block_size = description.block_size
    inbox = Inbox(description, hand_out)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: inbox.steps.put(None))
    threading.Thread(target=inbox.watch, args=(settings.step_timeout,), daemon=True).start()
    return inbox


def _identify(checkpoint: Checkpoint, settings: WorkerSettings) -> Identity:
    identity = identify_with_weights(checkpoint, settings)
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    identity.cache_layout = dtype if settings.kv_cache_dtype == "auto" else f"{dtype} with FP8 latents"
    if settings.speculative_config and settings.speculative_config.method == "mtp":
        identity.cache_layout += " and a draft layer"
    return identity
