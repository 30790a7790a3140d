"""Collectives and the broadcast of steps, on real gloo, and the loopback that stands in for it."""

import threading

import torch

from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.distributed.framing import FRAME_BYTES
from fourstroke.worker.distributed.parallel_groups import ParallelGroups
from fourstroke.worker.distributed.step_broadcast import StepBroadcast
from fourstroke.worker.tools.profile.loopback import lone_rank
from tests.worker.distributed.ranks import on_ranks


def test_ranks_are_numbered_within_their_group():
    """The DP groups are ranks 0 and 2, and 1 and 3."""

    def exchange(network):
        group = ParallelGroups.of(ParallelConfig(tensor=2, data=2), network.rank, network.connect).dp
        parts = torch.tensor([[0, 1], [2, 3]]).T + 10 * network.rank
        return group.all_to_all(parts).tolist()

    assert on_ranks(4, exchange) == [
        [[0, 2], [20, 22]],
        [[10, 12], [30, 32]],
        [[1, 3], [21, 23]],
        [[11, 13], [31, 33]],
    ]


def test_the_loopback_tells_the_bytes_of_each_whole_tensor():
    sizes = []
    groups = lone_rank(ParallelConfig(tensor=4, pipeline=2), sizes.append)
    row, rows = torch.ones(5), torch.ones(4, 5)
    groups.tp.all_reduce(row)
    groups.tp.all_gather(row)
    groups.tp.reduce_scatter(rows)
    assert torch.equal(groups.tp.all_to_all(rows), rows)
    groups.pp.recv(rows)
    groups.world_cpu.barrier()
    assert sizes == [20, 80, 80, 80, 80]


def test_rank_0_writes_steps_once_and_waits_for_no_reader():
    def batch(step, dp_rank):
        prompt = bytes([step]) * (step % 3 * 50 * FRAME_BYTES)
        return Batch(slots=[step, dp_rank], arrivals=[Arrival(request=Request(prompt=prompt))])

    steps = [[batch(step, dp_rank) for dp_rank in range(2)] for step in range(20)]
    written, read = threading.Event(), threading.Barrier(4, timeout=60)

    def live(network):
        broadcast, heard = StepBroadcast(network.new_group(range(4))), []
        if network.rank == 0:
            for batches in steps:
                broadcast.write(batches)
            written.set()
        else:
            assert written.wait(60)
            heard = [each for _, each in zip(steps, broadcast.read(network.rank // 2), strict=False)]
        read.wait()
        return heard

    first, second = map(list, zip(*steps, strict=True))
    assert on_ranks(4, live)[1:] == [first, second, second]
