"""The check and the fall-back. gloo stands in for NCCL, and a shared list for the GPUs' memory."""

import threading
from unittest import mock

import pytest
import torch

from fourstroke.worker.distributed import symmetric_memory
from fourstroke.worker.distributed.symmetric_memory import MOST_BYTES, SymmetricBuffer, try_symmetric_memory
from tests.worker.distributed.ranks import on_ranks

RANKS, FAULTY = 3, 1
CPU = torch.device("cpu")


class SharedList(SymmetricBuffer):
    def __init__(self, everyone, peers, meeting, fault):
        super().__init__(everyone.collectives.group, torch.bfloat16, CPU)
        self.rank, self.peers, self.meeting, self.sums = everyone.rank_in_group, peers, meeting, 0
        self.fault = fault if self.rank == FAULTY else None

    def allocate(self):
        if self.fault == "no memory":
            raise torch.OutOfMemoryError("out of memory")

    def share(self):
        self.meeting.wait()
        if self.fault == "no peer access":
            raise RuntimeError("peer access is not supported\nand a long trace")

    def all_reduce(self, flat):
        self.peers[self.rank] = flat.clone()
        self.meeting.wait()
        parts = list(self.peers)
        self.meeting.wait()
        if self.fault == "another order":
            parts.reverse()
        if self.fault == "misses a peer of large sums" and flat.nbytes == MOST_BYTES:
            parts.pop()
        flat.copy_(sum(parts))
        self.sums += 1


def sum_after_the_check(fault, tensors):
    """For each rank, whether each tensor went through symmetric memory."""
    peers, meeting = [None] * RANKS, threading.Barrier(RANKS, timeout=60)

    def live(network):
        everyone, used = network.everyone(), []
        buffer = SharedList(everyone, peers, meeting, fault)
        group = try_symmetric_memory(everyone, everyone, buffer)
        for x in tensors():
            before = buffer.sums
            assert group.all_reduce(x.fill_(network.rank + 1)) is x and (x == 6).all()
            used.append(buffer.sums > before)
        return used

    return on_ranks(RANKS, live)


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def test_only_small_aligned_sums_of_activations_use_it():
    def tensors():
        most = MOST_BYTES // 2
        return halves(2, 8), halves(most), halves(most + 8), halves(9), halves(9)[1:], torch.empty(8)

    assert sum_after_the_check(None, tensors) == [[True, True, False, False, False, False]] * RANKS


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no memory", "rank 1: out of memory"),
        ("no peer access", "rank 1: peer access is not supported"),
        ("misses a peer of large sums", f"rank 0: the ranks round a sum of {MOST_BYTES} bytes differently"),
        ("another order", "rank 0: the ranks round a sum of"),
    ],
)
def test_one_ranks_fault_leaves_all_on_nccl(fault, said, caplog):
    assert sum_after_the_check(fault, lambda: [halves(8)]) == [[False]] * RANKS
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert said in warning and "trace" not in warning


def test_a_sum_that_is_wrong_alike_on_all_ranks(monkeypatch, caplog):
    monkeypatch.setattr(SharedList, "all_reduce", lambda _, flat: flat.zero_())
    assert sum_after_the_check(None, lambda: [halves(8)]) == [[False]] * RANKS
    assert "a sum of 16 bytes differs from NCCL's" in caplog.text


def test_torchs_own_buffer_falls_back_without_a_gpu(caplog):
    def live(network):
        everyone = network.everyone()
        buffer = SymmetricBuffer(everyone.collectives.group, torch.bfloat16, CPU)
        return try_symmetric_memory(everyone, everyone, buffer) is everyone

    assert on_ranks(2, live) == [True, True]
    assert "All-reduces stay on NCCL" in caplog.text


def test_the_buffer_that_was_shared_is_the_one_that_is_summed(monkeypatch):
    share, reduce = mock.create_autospec(symmetric_memory._symmetric_memory.rendezvous), mock.Mock()
    monkeypatch.setattr(symmetric_memory._symmetric_memory, "empty", torch.empty)
    monkeypatch.setattr(symmetric_memory._symmetric_memory, "rendezvous", share)
    monkeypatch.setattr(torch.ops.symm_mem, "one_shot_all_reduce_out", reduce, raising=False)
    buffer, x = SymmetricBuffer(mock.Mock(group_name="7"), torch.float32, CPU), torch.arange(4.0)
    buffer.allocate()
    buffer.share()
    buffer.all_reduce(x)
    shared, (own, operation, name, out) = share.call_args.args[0], reduce.call_args.args
    assert (shared.nbytes, shared.data_ptr()) == (MOST_BYTES, own.data_ptr())
    assert torch.equal(own, x) and (operation, name) == ("sum", "7") and out is x
