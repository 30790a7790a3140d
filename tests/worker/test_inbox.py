from queue import SimpleQueue
from types import SimpleNamespace

from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.worker_pb2 import Batch, DescribeResponse, RunRequest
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
