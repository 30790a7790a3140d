"""The worker's gRPC side. Steps run on the main thread, which owns the kernels' thread pool."""

import logging
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import grpc

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.rpc import SERVER_OPTIONS, listen
from fourstroke.v1.worker_pb2 import (
    BatchResult,
    DescribeRequest,
    DescribeResponse,
    PrepareRequest,
    PrepareResponse,
    RunRequest,
    RunResponse,
)
from fourstroke.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from fourstroke.worker.demo import ensure_demo
from fourstroke.worker.rules import LogitRules
from fourstroke.worker.runner import Step
from fourstroke.worker.settings import WorkerSettings
from fourstroke.worker.startup import start_runner

log = logging.getLogger(__name__)


class WorkerService(WorkerServiceServicer):
    def __init__(self, description: DescribeResponse, rules: LogitRules) -> None:
        self.steps: SimpleQueue[Step | None] = SimpleQueue()  # bounded by the scheduler's steps in flight
        self._description = description
        self._rules = rules
        self._lock = threading.Lock()
        self._driver: SimpleQueue[RunResponse | None] | None = None  # the replies of the newest stream
        self._occupied: set[int] = set()

    def Describe(self, request: DescribeRequest, context: grpc.ServicerContext) -> DescribeResponse:
        return self._description

    def Prepare(self, request: PrepareRequest, context: grpc.ServicerContext) -> PrepareResponse:
        try:
            self._rules.prepare(request.grammar)
        except ValueError as error:
            return PrepareResponse(error=str(error))
        return PrepareResponse()

    def Run(
        self, request_iterator: Iterator[RunRequest], context: grpc.ServicerContext
    ) -> Iterator[RunResponse]:
        replies: SimpleQueue[RunResponse | None] = SimpleQueue()
        with self._lock:
            self._driver = replies
        threading.Thread(target=self._receive, args=(request_iterator, replies), daemon=True).start()
        yield from iter(replies.get, None)

    def _receive(self, requests: Iterator[RunRequest], replies: SimpleQueue[RunResponse | None]) -> None:
        def reply(step: int, result: BatchResult) -> None:
            replies.put(RunResponse(step=step, results=[result]))

        try:
            for number, request in enumerate(requests):
                [batch] = request.batches
                with self._lock:
                    if self._driver is not replies:
                        break
                    if number == 0:
                        batch.vacated_slots[:] = self._occupied
                    self._occupied.difference_update(batch.vacated_slots)
                    self._occupied.update(arrival.slot for arrival in batch.arrivals)
                    self.steps.put(Step(batch, partial(reply, request.step)))
        except grpc.RpcError:
            log.info("The scheduler has gone")
        finally:
            replies.put(None)


def run(settings: WorkerSettings) -> None:
    if settings.model is None:
        ensure_demo()
    runner, description = start_runner(Checkpoint.open(settings), settings)
    service = WorkerService(description, runner.rules)
    server = grpc.server(ThreadPoolExecutor(16), options=SERVER_OPTIONS)
    add_WorkerServiceServicer_to_server(service, server)
    listen(server, settings.worker_listen)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: service.steps.put(None))
    server.start()
    try:
        runner.run(service.steps)
    finally:
        server.stop(grace=None)
