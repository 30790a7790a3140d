"""A group's ranks as threads of this process, on real gloo. To its driver it looks like one runner."""

import threading
from collections import defaultdict, deque
from queue import SimpleQueue
from types import SimpleNamespace

import torch
import torch.distributed as dist

from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.distributed.network import FOR_EVER, Network
from fourstroke.worker.runner.startup import start_runner
from fourstroke.worker.runner.step import Step

SIZES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
}


def settings_of(layout):
    """`layout` is written like "tp4 dcp2 ep"."""
    sizes = {SIZES[word[:-1]]: int(word[-1]) for word in layout.split() if word != "ep"}
    return sizes | {"enable_expert_parallel": "ep" in layout.split()}


def flags_of(layout):
    return [
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        for name, value in settings_of(layout).items()
        if value
    ]


class ThreadNetwork(Network):
    """torch's public API gives a process one rank, so these groups are put together from its parts."""

    def __init__(self, store, rank, ranks):
        super().__init__(rank, ranks)
        self._store, self._made = store, 0

    def new_group(self, members, on_gpu=False):
        self._made += 1
        place = (
            dist.PrefixStore(f"{self._made} {members}", self._store),
            members.index(self.rank),
            len(members),
        )
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._threads, options._timeout = 1, FOR_EVER
        group, gloo = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(gloo)
        group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(*place, options))
        return group


def on_ranks(count, work):
    """Gives what `work` returns for each rank's network. A failure is raised while the others still wait."""
    store, ended = dist.HashStore(), SimpleQueue()
    networks, results = [ThreadNetwork(store, rank, count) for rank in range(count)], [None] * count

    def live(network):
        try:
            results[network.rank] = work(network)
            ended.put(None)
        except BaseException as error:
            ended.put(error)

    for network in networks:
        threading.Thread(target=live, args=(network,), daemon=True).start()
    for _ in networks:
        if error := ended.get():
            raise error
    return results


class Ranks:
    """Slot s runs on DP rank s % pools, so requests must share no blocks."""

    def __init__(self):
        self.runners, self._steps, self._threads = {}, [], []
        self._heard = SimpleQueue()
        self._early = defaultdict(deque)  # what ranks have reported, of steps that are still to be heard

    def start(self, checkpoint, settings):
        self.parallel, store = ParallelConfig.of(settings), dist.HashStore()
        for rank in range(self.parallel.ranks):
            self._steps.append(SimpleQueue())
            arguments = rank, store, checkpoint, settings
            self._threads.append(threading.Thread(target=self._live, args=arguments, daemon=True))
            self._threads[-1].start()
        descriptions = [self._hear() for _ in self._threads]
        assert all(description == descriptions[0] for description in descriptions)
        descriptions[0].pools = 1
        return self, descriptions[0]

    def execute(self, batch):
        self.send(batch)
        return self.report(self.hear_step())

    def overlapped(self, queued):
        """As a worker that is sent each of the `queued` batches before it has answered the one before."""
        sent = deque()

        def execute(batch):
            sent.extend(self.send(each) for each in [batch, *queued][len(sent) :])
            sent.popleft()
            return self.report(self.hear_step())

        return SimpleNamespace(execute=execute)

    def send(self, batch):
        for rank, steps in enumerate(self._steps):
            own = _part(batch, self.parallel.place(rank).dp_rank, self.parallel.data)
            steps.put(Step(own, lambda report, rank=rank: self._reply(rank, report)))

    def hear_step(self):
        """What the last stage reports, by DP rank."""
        reports = {}
        while sum(map(bool, self._early.values())) < self.parallel.stage_ranks:
            rank, report = self._hear()
            self._early[rank].append(report)
        for rank, own in sorted(self._early.items()):
            dp_rank, report = self.parallel.place(rank).dp_rank, own.popleft()
            if dp_rank in reports and (experts := reports[dp_rank].result.routed_experts):
                report.result.MergeFrom(
                    BatchResult(routed_experts=experts)
                )  # only the first TP rank has them
            assert reports.setdefault(dp_rank, report) == report, "the TP ranks have drawn differently"
        return reports

    def report(self, reports):
        """Passes them on to the earlier stages."""
        for rank, runner in self.runners.items():
            runner.reports.put(reports[self.parallel.place(rank).dp_rank])
        result = BatchResult()
        for report in reports.values():
            accepted = result.speculation.accepted_tokens + report.result.speculation.accepted_tokens
            result.MergeFrom(report.result)
            result.speculation.accepted_tokens = accepted
        return result

    def stop(self):
        for steps in self._steps:
            steps.put(None)
        for thread in self._threads:
            thread.join(1)

    def _live(self, rank, store, checkpoint, settings):
        try:
            network = ThreadNetwork(store, rank, self.parallel.ranks)
            self.runners[rank], description = start_runner(checkpoint, settings, network)
            self._heard.put(description)
            self.runners[rank].run(self._steps[rank])
        except Exception as error:
            self._heard.put(error)

    def _reply(self, rank, report):
        self._heard.put((rank, report))

    def _hear(self):
        if isinstance(heard := self._heard.get(), Exception):
            raise heard
        return heard


def _part(batch, dp_rank, pools):
    def own(slots, values):
        return [value for slot, value in zip(slots, values, strict=True) if slot % pools == dp_rank]

    return Batch(
        vacated_slots=own(batch.vacated_slots, batch.vacated_slots),
        arrivals=[arrival for arrival in batch.arrivals if arrival.slot % pools == dp_rank],
        growing_slots=own(batch.growing_slots, batch.growing_slots),
        new_blocks=own(batch.growing_slots, batch.new_blocks),
        copy_sources=batch.copy_sources,
        copy_targets=batch.copy_targets,
        transfers=batch.transfers,
        slots=own(batch.slots, batch.slots),
        counts=own(batch.slots, batch.counts),
    )
