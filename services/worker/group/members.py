"""A rank's life. Rank 0 hands out steps and gathers reports; whatever goes wrong ends the whole group."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.v1.group_pb2 import RankMessage, Report
from fourstroke.v1.worker_pb2 import Batch, BatchResult, DescribeResponse, TransferResult
from fourstroke.worker.checkpoint import identify_with_weights, open_checkpoint
from fourstroke.worker.config import probe
from fourstroke.worker.config.engine import make_engine_config
from fourstroke.worker.config.machines import NodeConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.distributed.agreement import check_same_files
from fourstroke.worker.distributed.launch import READY_VARIABLE, STORE_VARIABLE, Children, Seat
from fourstroke.worker.distributed.links import Links
from fourstroke.worker.distributed.meeting import Attendance, Meeting
from fourstroke.worker.distributed.network import TCP, Network, host_store
from fourstroke.worker.distributed.step_broadcast import StepBroadcast
from fourstroke.worker.inbox import Answer
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.startup import start_runner
from fourstroke.worker.runner.startup_watchdog import StartupWatchdog
from fourstroke.worker.runner.step import Step
from fourstroke.worker.tools.precompile import precompile

log = logging.getLogger(__name__)

BLAME_SECONDS = 1.0


class Member:
    """What all ranks do alike."""

    runner: ModelRunner[Any]
    _links: Links
    _broadcast: StepBroadcast

    def __init__(self, seat: Seat, settings: WorkerSettings) -> None:
        self._seat = seat
        self._parallel = seat.parallel
        self._settings = settings
        self._children: Children | None = None
        self._ending = threading.Lock()

    @contextlib.contextmanager
    def to_the_end(self) -> Iterator[None]:
        """Never returns: the interpreter's own exit would wait for threads that sit in gloo."""
        try:
            yield
        except StartupError as error:
            self._refuse(str(error))
        except KeyboardInterrupt:
            self._end(130)
        except Exception:
            time.sleep(BLAME_SECONDS)  # if another rank's death caused this, that ends the process first
            log.exception("Rank %d has failed", self._seat.rank)
            self._end(1)
        self._end(0)

    def _start(self, others: range, patience: float) -> tuple[Checkpoint, DescribeResponse]:
        seat, ranks = self._seat, range(self._parallel.ranks)
        store = os.environ.get(STORE_VARIABLE) if seat.given else self._launch()
        watchdog = StartupWatchdog(self._settings.startup_stall_timeout)
        network = Network.join(store, seat.rank, len(ranks), self._parallel.local_ranks == len(ranks))
        with watchdog.watching():
            self._links = Links(network.new_group(ranks), others, self._lose)
            self._links.listen(self._receive, patience)
            self._broadcast, everyone = StepBroadcast(network.new_group(ranks)), network.everyone()
        if self._settings.attention_backend in ("auto", "triton"):
            probe.select_gpu(seat.local_rank)
        if seat.local_rank == 0:  # one download for each machine
            checkpoint = self._check_model()
            if self._settings.load_format != "dummy":
                checkpoint.weight_files()
        everyone.barrier()  # the others wait for it
        checkpoint = Checkpoint.open(self._settings)
        if self._parallel.local_ranks < len(ranks):
            check_same_files(identify_with_weights(checkpoint, self._settings), everyone)
        compiler = precompile if seat.local_rank == 0 else None  # a machine's ranks share Triton's cache
        self.runner, description = start_runner(checkpoint, self._settings, network, watchdog, compiler)
        if self.runner.offloader:
            self.runner.offloader.report = lambda result: self._tell_leader(RankMessage(transfer=result))
        return checkpoint, description

    def _launch(self) -> str:
        """Starts this machine's other ranks, and gives the place of the group's store."""
        self._check_model()  # a refusal should cost no processes
        machine = self._parallel.machine
        store = f"{TCP}{machine.host}:{self._meet(machine)}" if machine else None
        self._children = children = Children(self._seat, store)
        for rank in children.processes:
            threading.Thread(target=self._outlive, args=(children, rank), daemon=True).start()
        return children.store

    def _outlive(self, children: Children, rank: int) -> None:
        self._lose(rank, children.fate(rank))

    def _check_model(self) -> Checkpoint:
        checkpoint = open_checkpoint(self._settings)
        make_engine_config(checkpoint, self._settings)
        return checkpoint

    def _report(self, report: Report) -> None:
        """All TP ranks of a last stage come to the same result, and the first tells it."""
        if self._parallel.place(self._seat.rank).tp_rank == 0:
            self._tell_leader(RankMessage(report=report))

    def _end(self, status: int, say: Callable[[], None] = lambda: None) -> NoReturn:
        with self._ending:  # never released, so that only the first cause is named
            say()
            if self._children:
                self._children.kill()
            sys.stderr.flush()
            os._exit(status)

    def _meet(self, machine: NodeConfig) -> int:
        """Waits for the other machines, and gives the port of the group's store."""
        raise NotImplementedError

    def _tell_leader(self, message: RankMessage) -> None:
        raise NotImplementedError

    def _receive(self, rank: int, message: RankMessage) -> None:
        raise NotImplementedError

    def _lose(self, rank: int, fate: str) -> None:
        self._end(1, lambda: log.error("Rank %d %s, which ends the worker group", rank, fate))

    def _refuse(self, error: str) -> None:
        self._end(StartupError.EXIT_STATUS, lambda: self._say_refusal(error))

    def _say_refusal(self, error: str) -> None:
        print(f"fourstroke worker: {error}", file=sys.stderr)


class Leader(Member):
    def __init__(self, seat: Seat, settings: WorkerSettings) -> None:
        super().__init__(seat, settings)
        self._places = {rank: self._parallel.place(rank) for rank in range(1, self._parallel.ranks)}
        self._answers: deque[Answer] = deque()  # of the steps in flight
        self._results: list[deque[BatchResult]] = [deque() for _ in range(self._parallel.data)]
        self._transfers: list[deque[TransferResult]] = [deque() for _ in range(self._parallel.ranks)]
        self._gathering = threading.Lock()
        self._meeting: Meeting | None = None
        self.end_transfer: Callable[[TransferResult], None] = lambda _: None

    def start(self) -> tuple[Checkpoint, DescribeResponse]:
        return self._start(range(1, self._parallel.ranks), self._settings.hang_timeout)

    def hand_out(self, batches: Sequence[Batch], answer: Answer) -> Step:
        """Sends the other ranks the step, and returns this one's part of it."""
        self._answers.append(answer)
        self._broadcast.write(batches)
        return Step(batches[0], self._report)

    def prepare(self, grammar: str) -> None:
        last = self._parallel.pipeline - 1
        samplers = [rank for rank, place in self._places.items() if place.stage == last]
        self._links.send(samplers, RankMessage(grammar=grammar))
        self.runner.logits_processors.prepare(grammar)

    def _ranks(self, dp_rank: int, stages: range) -> list[int]:
        return [
            rank for rank, place in self._places.items() if place.dp_rank == dp_rank and place.stage in stages
        ]

    def _tell_leader(self, message: RankMessage) -> None:
        self._receive(0, message)

    def _receive(self, rank: int, message: RankMessage) -> None:
        if message.HasField("refusal"):
            self._refuse(f"{message.refusal} (on rank {rank})")
        if message.HasField("transfer"):
            self._gather_transfer(rank, message.transfer)
        if not message.HasField("report"):
            return
        dp_rank = self._parallel.place(rank).dp_rank
        if early_stages := range(self._parallel.pipeline - 1):
            self._links.send(self._ranks(dp_rank, early_stages), message)
            if dp_rank == 0:
                self.runner.reports.put(message.report)
        with self._gathering:
            self._results[dp_rank].append(message.report.result)
            if all(self._results):
                self._answers.popleft()([results.popleft() for results in self._results])

    def _gather_transfer(self, rank: int, result: TransferResult) -> None:
        """A block has arrived only if it has on every rank of its pool."""
        place = self._parallel.place
        pool = place(rank).dp_rank
        queues = [queue for other, queue in enumerate(self._transfers) if place(other).dp_rank == pool]
        with self._gathering:
            self._transfers[rank].append(result)
            if all(queues):
                parts = [queue.popleft() for queue in queues]
                whole, moved = min(part.whole for part in parts), sum(part.bytes for part in parts)
                seconds = max(part.seconds for part in parts)
                self.end_transfer(TransferResult(pool=pool, whole=whole, bytes=moved, seconds=seconds))

    def _meet(self, machine: NodeConfig) -> int:
        meeting = Meeting(machine, self._parallel.ranks, self._settings, self._lose)
        self._store = host_store(meeting.open())
        self._meeting = meeting
        meeting.gather(port := int(self._store.port))
        return port

    def _say_refusal(self, error: str) -> None:
        super()._say_refusal(error)
        if self._meeting:
            self._meeting.refuse(error)


class Follower(Member):
    def __init__(self, seat: Seat, settings: WorkerSettings) -> None:
        super().__init__(seat, settings)
        self._steps: SimpleQueue[Step | None] = SimpleQueue()
        self._compilers = ThreadPoolExecutor(4)
        self._has_met = seat.given

    def follow(self) -> None:
        """Never returns."""
        if self._seat.given and self._settings.log_level != "debug":  # one rank speaks for each machine
            logging.disable(logging.INFO)
        with self.to_the_end():
            # More patient than rank 0, whose pulse stops while it waits for a frozen rank.
            self._start(range(1), 2 * self._settings.hang_timeout)
            if not self._seat.given and (ready := os.environ.get(READY_VARIABLE)):
                Path(ready).touch()
            threading.Thread(target=self._read_steps, daemon=True).start()
            self.runner.run(self._steps)

    def _read_steps(self) -> None:
        with self.to_the_end():
            for batch in self._broadcast.read(self._parallel.place(self._seat.rank).dp_rank):
                self._steps.put(Step(batch, self._report))
            raise ConnectionError("The broadcast of steps has broken off.")

    def _meet(self, machine: NodeConfig) -> int:
        attendance = Attendance(machine, self._settings)
        port, self._has_met = attendance.join(), True
        threading.Thread(target=self._attend, args=(attendance,), daemon=True).start()
        return port

    def _attend(self, attendance: Attendance) -> None:
        if refusal := attendance.await_end():
            super()._refuse(refusal)
        self._lose(0, "has ended, or its machine is out of reach")

    def _tell_leader(self, message: RankMessage) -> None:
        self._links.send([0], message)

    def _receive(self, rank: int, message: RankMessage) -> None:
        match message.WhichOneof("kind"):
            case "report":
                self.runner.reports.put(message.report)
            case "grammar":  # rank 0 compiles it too, and tells of any error
                self._compilers.submit(lambda: self.runner.logits_processors.prepare(message.grammar))

    def _lose(self, rank: int, fate: str) -> None:
        if self._seat.given:  # another rank has said why, or whatever started it will
            self._end(1, lambda: log.debug("Rank 0 %s", fate))
        time.sleep(BLAME_SECONDS / 2)  # a refusal that is on its way from rank 0 says more
        super()._lose(rank, fate)

    def _refuse(self, error: str) -> None:
        if not self._has_met:
            super()._refuse(error)
        self._tell_leader(RankMessage(refusal=error))
        threading.Event().wait()  # until rank 0 has passed it on, and ends the group
