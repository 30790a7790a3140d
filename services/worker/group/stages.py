"""Only a pipeline's last stage samples. The earlier ones learn their requests' tokens from its reports."""

from array import array
from collections import deque
from queue import SimpleQueue
from typing import Any

from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.runner.input_batch import PENDING, RequestState
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.step import Step


def run_stage(
    runner: ModelRunner[Any], steps: SimpleQueue[Step | None], reports: SimpleQueue[Report]
) -> None:
    """Until None arrives. Only the last stage replies to steps, and only the others read `reports`."""
    if runner.model.shard.is_last:
        runner.run(steps)
    else:
        EarlyStage(runner, reports).run(steps)


def report_on(runner: ModelRunner[Any], result: BatchResult) -> Report:
    """To be made as the last stage replies to a step."""
    report = Report(result=result)
    if not runner.model.shard.is_first:
        for slot in set(result.slots):
            if drafts := runner.input_batch.requests[slot].drafts:
                report.drafts.add(slot=slot, tokens=drafts)
    return report


class EarlyStage:
    def __init__(self, runner: ModelRunner[Any], reports: SimpleQueue[Report]) -> None:
        self._runner = runner
        self._requests = runner.input_batch.requests
        self._reports = reports  # one for each step, in order
        self._unreported: deque[dict[int, RequestState]] = deque()  # who samples in each of those steps

    def run(self, steps: SimpleQueue[Step | None]) -> None:
        """Runs ahead of the last stage, unless a step needs a token that is still being drawn."""
        while step := steps.get():
            while self._unreported and (not self._reports.empty() or self._awaiting(step.batch, before=True)):
                _take_in(self._reports.get(), self._unreported.popleft())
            self._runner.execute(step.batch)
            self._unreported.append(self._awaiting(step.batch, before=False))

    def _awaiting(self, batch: Batch, before: bool) -> dict[int, RequestState]:
        newcomers = {arrival.slot for arrival in batch.arrivals} if before else ()
        requests = {slot: self._requests[slot] for slot in batch.slots if slot not in newcomers}
        return {
            slot: request_state
            for slot, request_state in requests.items()
            if request_state.tokens[-1] == PENDING
        }


def _take_in(report: Report, requests: dict[int, RequestState]) -> None:
    drawn = {slot: array("i") for slot in requests}
    for slot, token in zip(report.result.slots, report.result.tokens, strict=True):
        drawn[slot].append(token)
    for failure in report.result.failures:
        if failure.slot in drawn:  # its token is dropped, but a step that is already planned needs a row
            drawn[failure.slot].append(0)
    drafts = {each.slot: each.tokens for each in report.drafts}
    for slot, request_state in requests.items():
        request_state.tokens[-1:] = drawn[slot]
        request_state.computed = len(request_state.tokens) - 1
        request_state.drafts = list(drafts.get(slot, ()))
