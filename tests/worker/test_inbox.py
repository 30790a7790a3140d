import struct
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.worker_pb2 import Batch, DescribeResponse, RunRequest, Transfer, TransferResult
from fourstroke.worker import inbox as module


def test_a_step_s_seconds_leave_out_both_queueing_and_idling(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    inbox, requests = module.Inbox(DescribeResponse(num_blocks=1, block_size=4)), SimpleQueue()
    requests.put(RunRequest(fence=1))
    responses = inbox.serve(iter(requests.get, None))
    next(responses)

    def send(at, rows=1):
        clock.now = at
        requests.put(RunRequest(batches=[Batch(slots=[0] * rows, counts=[1] * rows)]))
        return inbox.steps.get(timeout=30)

    def answer(step, at):
        clock.now = at
        step.reply(Report())
        return next(responses).seconds

    first, second = send(at=10), send(at=11)
    assert [answer(first, at=13), answer(second, at=15)] == [3, 2]
    assert answer(send(at=20), at=24) == 4
    assert answer(send(at=30, rows=0), at=31) == 0
    requests.put(None)


def test_a_new_scheduler_waits_out_the_old_one_s_transfers_and_hears_of_none():
    inbox, old, new = module.Inbox(DescribeResponse(num_blocks=3, block_size=4)), SimpleQueue(), SimpleQueue()
    transfers = [Transfer(is_load=True, blocks=[1]), Transfer(blocks=[2])]
    inbox._queue([Batch(transfers=transfers)], 7, old)
    inbox._take_over(1, new)
    assert [inbox.steps.get_nowait().batch.await_transfers for _ in range(2)] == [False, True]
    assert struct.unpack("<3Q", new.get_nowait().assigned_at[0]) == (0, 7, 0)
    inbox.end_transfer(TransferResult(whole=1))
    assert old.get_nowait().transfer.whole == 1 and new.empty()


def test_a_transfer_that_hangs_starves_the_watchdog_though_steps_go_on(monkeypatch):
    inbox, pets, naps = module.Inbox(DescribeResponse(num_blocks=1, block_size=4)), [], []
    inbox._queue([Batch(transfers=[Transfer(blocks=[0])])], 1, SimpleQueue())
    inbox.steps.get().reply(Report())

    def sleep(_):
        naps.append(len(pets))
        if len(naps) == 3:
            inbox.end_transfer(TransferResult())
        if len(naps) == 5:
            raise InterruptedError

    monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(module, "Watchdog", lambda _: SimpleNamespace(pet=lambda: pets.append(1)))
    with pytest.raises(InterruptedError):
        inbox.watch(1)
    assert naps == [1, 1, 1, 2, 3]
